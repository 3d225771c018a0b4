"""Measurements of assembled plans: whether a CUDA graph pays, and where their time goes."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.plan import Call, Launch, Plan, op_names
from burnish.core.precision import Precision
from burnish.core.report import Floor, LeftReport
from burnish.core.roofline import Ceilings, work
from burnish.core.sizes import pinned, typical
from burnish.engines.runner import Runner, divide
from burnish.judge import interleave, released
from burnish.judge.timing import StreamClock, WallClock, rounds
from burnish.pipeline.capturing import Site
from burnish.pipeline.describing import anatomy, why_left
from burnish.pipeline.parts import as_region, visit
from burnish.pipeline.tuning import Cut, Tuning, problem_of
from burnish.runtime import build, early, graphable, hoist, operators
from burnish.runtime.graphs import rehearsed, stays_on_the_card
from burnish.runtime.recipe import Graph
from burnish.runtime.shelf import Shelf

_SECONDS = 0.02  # for one measurement
_LAUNCH_BOUND_SECONDS = 100e-6  # steps that take longer than this on average hide the cost of starting the next
_ALWAYS_TRIED_SECONDS = 2e-3  # one call, such as a recurrent layer's, may launch many kernels
_FEWEST_EARLY = 8  # launches
_BRIEF_SECONDS = 50e-6  # for a launch on average, beside which the gap before it still shows
_CLEARLY_QUICKER = 0.99


def with_best_launch(plan: Plan, site: Site, device: Device, frozen: bool, price: float | None = None) -> Graph:
    """A graph's replay saves each launch, but copies the arguments in and the results out.

    It also keeps its memory between calls, so a frugal plan has a `price`: the least gain that is worth that.
    """
    plan = _started_early_if_quicker(plan, site, device) if frozen and device.kind == "cuda" else plan
    plain, replayed = Graph(plan, False, site.variant, frugal=price is not None), Graph(plan, True, site.variant)
    if device.kind != "cuda" or not graphable(steady := pinned(hoist(plan)[1] if frozen else plan)):
        return plain
    weights, tensors = divide(plain, site.inputs) if frozen else (None, list(site.inputs))
    inputs = [*tensors, typical(plan.symbols)] if site.variant else tensors
    calls = {"plain": partial(Runner(plain, device, weights), inputs)}
    if not may_wait_for_launches(interleave(calls, device, _SECONDS)["plain"].seconds, len(steady.steps)):
        return plain
    try:
        calls["replayed"] = partial(Runner(replayed, device, weights), inputs)
        timings = interleave(calls, device, 2 * _SECONDS)
    except (BuildError, torch.OutOfMemoryError):
        return plain
    return replayed if timings["replayed"].seconds * (1 + (price or 0)) < timings["plain"].seconds else plain


class Pace(NamedTuple):
    seconds: float  # until the device is idle
    host_seconds: float  # until the call returns

    @staticmethod
    def of(call: Callable[[], object], device: Device, seconds: float) -> Pace:
        busy = []

        def timed() -> None:
            start = time.perf_counter()
            call()
            busy.append(time.perf_counter() - start)

        return Pace(interleave({"call": timed}, device, seconds)["call"].seconds, statistics.median(busy))


def may_wait_for_launches(seconds: float, steps: int) -> bool:
    return seconds <= max(_ALWAYS_TRIED_SECONDS, _LAUNCH_BOUND_SECONDS * (steps + 1))


def _started_early_if_quicker(plan: Plan, site: Site, device: Device) -> Plan:
    """Where kernels are many and short, the gaps between them count. All ways are timed as CUDA graphs."""
    steady = hoist(plan)[1]
    launches = sum(isinstance(step, Launch) for step in steady.steps)
    if device.capability < early.FIRST_CAPABILITY or launches < _FEWEST_EARLY or not stays_on_the_card(pinned(steady)):
        return plan
    clock, (weights, tensors) = StreamClock(device), divide(Graph(plan), site.inputs)
    inputs, shelf = [*tensors, typical(plan.symbols)] if site.variant else tensors, Shelf()
    runners = []  # which keep what the graphs read

    def replay(way: Plan) -> Callable[[], object]:
        runners.append(partial(Runner(Graph(way, False, site.variant), device, weights, shelf), inputs))
        return rehearsed(runners[-1], device.index)[0].replay

    try:
        if clock(in_turn := replay(plan), 3) > _BRIEF_SECONDS * launches:
            return plan
        ways = {way.key: way for way in (early.started_early(plan, choice) for choice in (False, True))}
        with released(device):
            for way in ways.values():
                build(way, device)
        before, *after = (each.seconds for each in rounds([in_turn, *map(replay, ways.values())], clock, 4 * _SECONDS))
    except (BuildError, torch.OutOfMemoryError):
        return plan
    return [*ways.values()][after.index(min(after))] if min(after) < _CLEARLY_QUICKER * before else plan


class Stopwatch:
    """Times small plans by the device's own clock, and equal ones once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._clock: Callable[..., float] = StreamClock(device) if device.kind == "cuda" else WallClock(device)
        self._known: dict[str, float] = {}

    def __call__(self, plan: Plan, operands: Sequence[Any]) -> float:
        if plan.key not in self._known:
            call = partial(Runner(Graph(plan), self._device, None), operands)
            self._known[plan.key] = rounds([call], self._clock, _SECONDS / 4)[0].seconds
        return self._known[plan.key]


def kernel_share(tuned: Iterable[tuple[Site, Plan]], device: Device, frozen: bool, whole_seconds: float) -> float:
    """Each run of launches, and each run of PyTorch's calls, is timed on its own."""
    stopwatch = Stopwatch(device)
    seconds = {True: 0.0, False: 0.0}
    for site, plan in tuned:
        plan, inputs = _steady(pinned(plan), site, device) if frozen else (pinned(plan), site.inputs)
        runs = [list(run) for _, run in groupby(plan.steps, lambda step: isinstance(step, Launch))]
        regions = []
        needed = set(plan.outputs)
        for run in reversed(runs):
            regions.append(as_region(plan, run, needed))
            needed.update(regions[-1].reads)
        for _, region, operands in visit(plan, regions[::-1], inputs, device):
            if region.reference.kernels or op_names(region.reference):
                seconds[bool(region.reference.kernels)] += site.count * stopwatch(region.reference, operands)
    return seconds[True] / max(sum(seconds.values()), whole_seconds)


def left_alone(tuning: Tuning, device: Device, frozen: bool, timed: bool) -> tuple[LeftReport, ...]:
    """The calls that stay with PyTorch, equal ones together. One that writes to an argument is not timed."""
    counts: Counter[str] = Counter()
    plans: dict[str, Plan] = {}
    times: dict[str, float] = {}
    stopwatch = cache(partial(Stopwatch, device))  # on a GPU it is costly to make
    for cut in tuning.cuts:
        places = set()
        for place, call in _steady_calls(cut, frozen):
            plan = as_region(cut.plan, [call]).reference
            counts[plan.key] += cut.site.count
            if plans.setdefault(plan.key, plan) is plan and timed and not operators.mutated(call):
                places.add(place)
        with suppress(Exception):  # a figure for a picture must not cost the result
            times.update(_times(cut, places, device, stopwatch()) if places else ())
    problems = {key: problem_of(plan, device, frozen, tuning.precision) for key, plan in plans.items()}
    return tuple(
        LeftReport(anatomy(problem), max(1, counts[key]), why_left(problem), times.get(key))
        for key, problem in problems.items()
    )


def _steady_calls(cut: Cut, frozen: bool) -> list[tuple[int, Call]]:
    """Among the parts, those that are no region and that work at each call, with their places."""
    calls = [(place, part) for place, part in enumerate(cut.parts) if isinstance(part, Call) and not part.is_view]
    prepared = hoist(cut.plan)[0].places if frozen and calls else {}
    return [(place, call) for place, call in calls if not any(name in prepared for name in call.writes)]


def _times(cut: Cut, places: Collection[int], device: Device, stopwatch: Stopwatch) -> Iterator[tuple[str, float]]:
    """Of the parts at these places, by their keys. It runs no further than it must."""
    parts = cut.parts[: max(places) + 1]
    for place, (_, region, operands) in enumerate(visit(cut.plan, parts, cut.site.inputs, device)):
        if place in places:
            yield region.reference.key, stopwatch(pinned(region.reference), operands)


def floor(sites: Iterable[Site], precision: Precision, limits: Ceilings) -> Floor:
    needs = [work(site.plan, precision) for site in sites for _ in range(site.count)]
    totals = sum(each.bytes for each in needs), sum(each.flops for each in needs)
    return Floor(sum(map(limits.floor, needs)), *totals, limits.bandwidth)


def _steady(plan: Plan, site: Site, device: Device) -> tuple[Plan, tuple[Any, ...]]:
    prepare, steady = hoist(plan)
    weights, others = divide(Graph(plan), site.inputs)
    return steady, (*others, *Runner(Graph(prepare), device, None)(weights))
