"""Where a model's time goes, and how much of it could be won."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish.core.plan import Plan, op_names
from burnish.core.precision import Precision
from burnish.core.problem import Region
from burnish.core.roofline import Ceilings, work
from burnish.judge import interleave
from burnish.pipeline.capturing import capture
from burnish.pipeline.example import Example
from burnish.pipeline.measure import Stopwatch
from burnish.pipeline.padding import Padding, find_padding
from burnish.pipeline.parts import origin, visit
from burnish.pipeline.tuning import Cut
from burnish.search import Store, ceilings

_WHOLE_SECONDS = 0.3


@dataclass(frozen=True)
class Entry:
    """Equal regions, or equal calls of one operator that stays with PyTorch. Figures are for one occurrence."""

    ops: tuple[str, ...]  # such as ("addmm", "gelu")
    origin: str  # the user's line
    count: int
    lowered: bool  # whether Burnish's compiler takes it
    seconds: float  # in PyTorch
    bytes: int
    flops: int
    floor_seconds: float  # the least that the device's ceilings allow
    roofline_share: float  # floor_seconds over seconds, at most 1
    bound: str  # what sets the floor: "launch", "memory" or "compute"
    share: float  # of the time of all entries, with every occurrence counted
    best_speedup: float  # of the whole model, if every occurrence ran at its floor


@dataclass(frozen=True)
class Profile:
    device: str  # the card's or processor's name
    frozen: bool
    seconds: float  # one call of the whole model in eager PyTorch
    floor_seconds: float  # the sum of the entries' floors
    launch_bound: bool  # whether starting operators takes longer than their work
    entries: tuple[Entry, ...]  # the largest share first
    notes: tuple[str, ...] = ()
    precision: str = "match"
    padding: Padding | None = None


@dataclass(frozen=True)
class _Timed:
    plan: Plan
    lowered: bool
    seconds: float


def profile(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    frozen: bool = False,
    precision: str = "match",
) -> Profile:
    example = Example(model, args, kwargs)
    device = example.device
    with Store() as store, example.borrowed(precision):
        limits = ceilings(device, store)
        captured = capture(example, frozen)
        whole = interleave({"eager": partial(example.call, example.model)}, device, _WHOLE_SECONDS)["eager"].seconds
        stopwatch = Stopwatch(device)
        timed: dict[str, _Timed] = {}
        counts: Counter[str] = Counter()
        for site in (site for site in captured.sites.values() if site.count):
            cut = Cut.of(site, device, frozen)
            for part, region, operands in visit(cut.plan, cut.parts, site.inputs, device):
                if op_names(plan := region.reference):
                    timed.setdefault(plan.key, _Timed(plan, isinstance(part, Region), stopwatch(plan, operands)))
                    counts[plan.key] += site.count
        example.restore()
        padding = find_padding(example, captured)
    total = sum(timed[key].seconds * count for key, count in counts.items())
    permitted = Precision.permitted(precision, device.kind)
    entries = [_entry(timed[key], count, limits, permitted, total, max(whole, total)) for key, count in counts.items()]
    working = sum(entry.seconds * entry.count for entry in entries if entry.bound != "launch")
    return Profile(
        device=device.name,
        frozen=frozen,
        seconds=whole,
        floor_seconds=sum(entry.floor_seconds * entry.count for entry in entries),
        launch_bound=whole - working > working,
        entries=tuple(sorted(entries, key=lambda entry: -entry.share)),
        notes=tuple(captured.notes),
        precision=precision,
        padding=padding,
    )


def _entry(timed: _Timed, count: int, limits: Ceilings, precision: Precision, total: float, whole: float) -> Entry:
    needs = work(timed.plan, precision)
    floor = limits.floor(needs)
    bound = {needs.bytes / limits.bandwidth: "memory", limits.launch_seconds: "launch"}.get(floor, "compute")
    return Entry(
        ops=op_names(timed.plan),
        origin=origin(timed.plan),
        count=count,
        lowered=timed.lowered,
        seconds=timed.seconds,
        bytes=needs.bytes,
        flops=needs.flops,
        floor_seconds=floor,
        roofline_share=min(1.0, floor / timed.seconds),
        bound=bound,
        share=count * timed.seconds / total,
        best_speedup=whole / (whole - count * max(0.0, timed.seconds - floor)),
    )
