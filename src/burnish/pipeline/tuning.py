"""From captured plans to tuned ones: regions, search, assembly."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler import Compiler, arranged, assemble, partition
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, op_names
from burnish.core.precision import Precision
from burnish.core.problem import Candidate, Problem, Region
from burnish.core.report import Listener, Progress, RegionReport, SearchReport
from burnish.core.sizes import Sizes, distance, is_size, pinned, typical, varies
from burnish.judge import Judge, released
from burnish.pipeline.capturing import Site
from burnish.pipeline.describing import anatomy
from burnish.pipeline.options import Options
from burnish.pipeline.parts import as_region, origin, visit
from burnish.runtime.memory import conform
from burnish.runtime.occupancy import Room, rooms
from burnish.search import Outcome, Place, Store, Task, search, spread


@dataclass(frozen=True, eq=False)
class Cut:
    """A captured plan, cut into regions and the calls that stay with PyTorch."""

    site: Site
    plan: Plan  # the site's, as it was arranged
    parts: tuple[Call | Region, ...]

    @staticmethod
    def of(site: Site, device: Device, frozen: bool = False, rewrites: bool = True) -> Cut:
        with released(device):
            plan = arranged(site.plan, device, frozen, rewrites)
            return Cut(site, plan, partition(plan, device, rewrites=rewrites, frozen=frozen))

    def assembled(self, winners: Mapping[str, Candidate]) -> Plan:
        return assemble(self.plan, self.parts, {key: winner.plan for key, winner in winners.items()})

    def values(self, names: Collection[str], device: Device) -> dict[str, Any]:
        """What those that the parts read hold in the example."""
        found: dict[str, Any] = {}
        for _, region, operands in visit(self.plan, self.parts, self.site.inputs, device):
            found |= {name: value for name, value in zip(region.reads, operands, strict=True) if name in names}
            if len(found) == len(names):
                break
        return found


@dataclass(frozen=True)
class Tuning:
    """A model's graphs, and what runs in place of each region. Both mappings are by the key of its reference."""

    cuts: tuple[Cut, ...]
    winners: Mapping[str, Candidate]
    reports: Mapping[str, RegionReport]
    precision: str = "match"
    searches: tuple[SearchReport, ...] = ()

    @property
    def plans(self) -> list[tuple[Site, Plan]]:
        return [(cut.site, cut.assembled(self.winners)) for cut in self.cuts]

    @property
    def regions(self) -> tuple[RegionReport, ...]:
        return tuple(replace(self.reports[key], count=count) for key, count in _counts(self.cuts).items())

    def around(self, sizes: Sizes) -> Tuning:
        """The graphs of one bucket, which is about the one for these sizes."""

        def gap(site: Site) -> tuple[bool, float]:
            tuned = dict.fromkeys(sizes, 1) | typical(site.plan.symbols)
            return not (site.variant and site.variant.admits(sizes)), distance(tuned, sizes)

        bucket = min((cut.site for cut in self.cuts), key=gap).bucket if self.cuts else ""
        return replace(self, cuts=tuple(cut for cut in self.cuts if cut.site.bucket == bucket))


def tune(
    sites: Iterable[Site],
    device: Device,
    options: Options,
    judge: Judge | None,
    store: Store,
    tell: Listener,
    most_bytes: int | None = None,
    helpers: Sequence[Place] = (),
) -> Tuning:
    """By the compiler alone. With no judge, nothing is searched. `most_bytes` is the peak to aim for."""
    cuts = tuple(Cut.of(site, device, options.frozen, options.rewrites) for site in sites)
    untuned = Tuning(cuts, {}, {}, options.precision)
    return _completed(untuned, device, options, judge, store, tell, most_bytes, helpers)


def without_rewrites(
    tuning: Tuning, device: Device, options: Options, judge: Judge | None, store: Store, tell: Listener
) -> Tuning | None:
    """None if they made no difference. Only the regions in which they did are searched again."""
    cuts = tuple(Cut.of(cut.site, device, options.frozen, rewrites=False) for cut in tuning.cuts)
    winners = {key: winner for key, winner in tuning.winners.items() if not _is_rewritten(winner)}
    is_cut_alike = _counts(cuts) == _counts(tuning.cuts) and left_to_pytorch(cuts) == left_to_pytorch(tuning.cuts)
    if is_cut_alike and len(winners) == len(tuning.winners):
        return None
    reports = {key: report for key, report in tuning.reports.items() if key in winners or key not in tuning.winners}
    known = Tuning(cuts, winners, reports, tuning.precision)
    return _completed(known, device, replace(options, rewrites=False), judge, store, tell)


def _is_rewritten(candidate: Candidate) -> bool:
    return bool(candidate.settings.get("rewrites"))


def _completed(
    known: Tuning,
    device: Device,
    options: Options,
    judge: Judge | None,
    store: Store,
    tell: Listener,
    most_bytes: int | None = None,
    helpers: Sequence[Place] = (),
) -> Tuning:
    scope = "" if options.rewrites else "without rewrites"
    tasks = tasks_of(known.cuts, device, options.frozen, options.precision)
    tasks = [task for task in tasks if task.problem.reference.key not in known.reports]
    places = _rooms(known.cuts, most_bytes)
    tasks = [replace(task, scope=scope, rooms=frozenset(places[task.problem.reference.key])) for task in tasks]
    tell(Progress("search", f"{len(tasks)} distinct region{'s' * (len(tasks) != 1)}", 0.0))
    if judge is None:
        found = {task.problem.key: Outcome(None, reason="No kernel can be built here.") for task in tasks}
    else:
        compiler = Compiler(rewrites=options.rewrites)
        seconds = spread(tasks, [compiler], helpers, store, options.seconds, options.force, tell)
        found = search(tasks, [compiler], judge, store, seconds, options.force, tell, rates_defaults=options.studies)
    outcomes = {task.problem.reference.key: found[task.problem.key] for task in tasks}
    winners = {key: outcome.winner for key, outcome in outcomes.items() if outcome.winner}
    reports = {task.problem.reference.key: region_report(task, found[task.problem.key]) for task in tasks}
    searches = (*known.searches, *(outcome.search for outcome in outcomes.values() if outcome.search))
    return replace(known, winners={**known.winners, **winners}, reports={**known.reports, **reports}, searches=searches)


def _rooms(cuts: Iterable[Cut], most_bytes: int | None) -> Mapping[str, set[Room]]:
    """By the key of a reference. A limit that was measured at one size says nothing of others."""
    found: dict[str, set[Room]] = defaultdict(set)
    for cut in cuts:
        for region, room in rooms(cut.plan, cut.parts, most_bytes) if most_bytes and not cut.site.variant else ():
            found[region.reference.key].add(room)
    return found


def problem_of(reference: Plan, device: Device, frozen: bool, precision: str = "match") -> Problem:
    return Problem(reference, device, frozen, Precision.permitted(precision, device.kind))


def tasks_of(cuts: Sequence[Cut], device: Device, frozen: bool, precision: str = "match") -> list[Task]:
    """One for each set of equal regions, with the values that the first of them meets."""
    tasks: dict[str, Task] = {}
    counts = _counts(cuts)
    for cut in cuts:
        site, known = cut.site, set(tasks)
        elsewhere = [(sizes, _first_operands(cut, known, inputs, device, sizes)) for sizes, inputs in site.elsewhere]
        for key, (reference, operands) in _first_operands(cut, known, site.inputs, device).items():
            others = tuple((sizes, found[key][1]) for sizes, found in elsewhere if _depends_on_sizes(reference))
            problem = problem_of(reference, device, frozen, precision)
            tasks[key] = Task(problem, operands, counts[key], bucket=site.bucket, share=site.share, elsewhere=others)
    return list(tasks.values())


def _first_operands(
    cut: Cut, known: Collection[str], inputs: Sequence[Any], device: Device, sizes: Sizes | None = None
) -> dict[str, tuple[Plan, tuple[Any, ...]]]:
    """The references that are not yet known, by key, each with its first operands. It runs no further than it must."""
    places = [(at, part.reference.key) for at, part in enumerate(cut.parts) if isinstance(part, Region)]
    firsts = {key: at for at, key in reversed(places) if key not in known}
    found = {}
    visits = visit(cut.plan, cut.parts[: max(firsts.values(), default=-1) + 1], inputs, device, sizes)
    for at, (_, region, operands) in enumerate(visits):
        if firsts.get(key := region.reference.key) == at:
            found[key] = region.reference, as_specified(pinned(region.reference, sizes), operands)
    return found


def _depends_on_sizes(plan: Plan) -> bool:
    return any(map(varies, plan.specs.values())) or any(
        is_size(name, plan) for step in plan.steps for name in step.reads
    )


def _counts(cuts: Iterable[Cut]) -> dict[str, int]:
    """How often each region occurs in a call. One that only some calls need counts as once."""
    counts: Counter[str] = Counter()
    for cut in cuts:
        for part in cut.parts:
            if isinstance(part, Region):
                counts[part.reference.key] += cut.site.count
    return {key: max(count, 1) for key, count in counts.items()}


def as_specified(plan: Plan, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's real result may have other strides, or another type, than tracing foretold."""
    specs: list[Any] = [plan.specs[name] for name in plan.inputs]
    return tuple(
        operand
        if (operand.stride(), operand.dtype) == (spec.strides, spec.dtype)
        else conform(operand, spec.shape, spec.strides, spec.dtype)
        for operand, spec in zip(operands, specs, strict=True)
    )


def region_report(task: Task, outcome: Outcome) -> RegionReport:
    return RegionReport(
        ops=op_names(task.problem.reference),
        origin=origin(task.problem.reference),
        count=task.count,
        kernels=tuple(kernel.name for kernel in outcome.winner.plan.kernels) if outcome.winner else (),
        reason=outcome.reason,
        reference_seconds=outcome.reference_seconds,
        seconds=outcome.seconds,
        tried=outcome.tried,
        rejections=outcome.rejections,
        default_seconds=outcome.default_seconds,
        sizes=task.bucket,
        anatomy=anatomy(task.problem, outcome.winner.plan if outcome.winner else None, outcome.verdict),
    )


def left_to_pytorch(cuts: Iterable[Cut]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for cut in cuts:
        calls = [part for part in cut.parts if isinstance(part, Call)]
        counts.update(op_names(as_region(cut.plan, calls).reference) * cut.site.count)
    return dict(counts.most_common())
