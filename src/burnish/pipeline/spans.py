"""The stretches of a graph that an agent may replace. They overlap, and so are chosen among only once they are timed.

The compiler's regions stop at each operator that it cannot lower, which is just where an agent gains most by fusing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from burnish.compiler.spellings import has_spelling
from burnish.core.device import Device
from burnish.core.literal import LITERAL
from burnish.core.loops import loops_of
from burnish.core.plan import Call, Plan
from burnish.core.problem import Region
from burnish.core.roofline import work
from burnish.runtime import operators

Part = Call | Region

_MOST_CALLS = 100  # in a problem that an LLM can still take in. A loop reads as one turn, and may have more.
_FEWEST_TURNS = 4


@dataclass(frozen=True, eq=False)
class Span:
    region: Region
    parts: range  # those that it stands for
    is_offered: bool  # to agents. One that is not may still have a solution that the user brought.

    def overlaps(self, other: Span) -> bool:
        return self.parts.start < other.parts.stop and other.parts.start < self.parts.stop

    def contains(self, other: Span) -> bool:
        return self.parts.start <= other.parts.start and other.parts.stop <= self.parts.stop


def spans_of(plan: Plan, parts: Sequence[Part], device: Device) -> list[Span]:
    """Each part alone; what is not lowered, with its light neighbours; each loop; and the whole graph."""
    graph = _Graph(plan, parts, device)
    loops = list(graph.loops())
    found = {}
    for run in [*([index] for index in graph.pure), *graph.clusters(), *loops]:
        region = graph.region(run)
        is_one_turn = any(loop[0] <= run[0] and run[-1] <= loop[-1] and run != loop for loop in loops)
        is_loop = run in loops or (len(run) == 1 and bool(loops_of(region.reference)))  # the compiler may take it whole
        is_offered = is_loop or (len(region.reference.steps) <= _MOST_CALLS and not is_one_turn)
        found[run[0], region.reference.key] = Span(region, range(run[0], run[-1] + 1), is_offered)
    if whole := graph.whole():
        everything = range(graph.working[0], graph.working[-1] + 1)
        if len(graph.working) > 1:  # the same, but for the order of its results
            found = {key: span for key, span in found.items() if span.parts != everything}
        is_offered = len(whole.reference.steps) <= _MOST_CALLS or graph.working in loops
        found[graph.working[0], whole.reference.key] = Span(whole, range(len(parts)), is_offered)
    return [span for span in found.values() if _can_be_answered(span.region.reference, device)]


def most_gainful(gains: Sequence[tuple[Span, float]]) -> list[Span]:
    """Those that do not overlap and that together gain most."""
    best: list[tuple[int, float, list[Span]]] = [(0, 0.0, [])]  # for each end of a span, the best choice up to there
    for span, gain in sorted(gains, key=lambda entry: entry[0].parts.stop):
        _, total, chosen = next(entry for entry in reversed(best) if entry[0] <= span.parts.start)
        if total + gain > best[-1][1]:
            best.append((span.parts.stop, total + gain, [*chosen, span]))
    return best[-1][2]


def replacing(plan: Plan, parts: Sequence[Part], spans: Iterable[Span]) -> tuple[Part, ...]:
    """With each span as one region, followed by those of its views that are still needed."""
    starts = {span.parts.start: span.region for span in spans}
    covered = {index for span in spans for index in span.parts}
    made = {name for region in starts.values() for name in region.writes}
    needed, kept = set(plan.outputs), list[Part]()
    for index, part in reversed(list(enumerate(parts))):
        stays = bool((needed - made).intersection(part.writes)) if _is_view(part) else index not in covered
        for each in filter(None, [part if stays else None, starts.get(index)]):
            kept.append(each)
            needed.update(each.reads)
    return tuple(reversed(kept))


class _Graph:
    """A run is a list of the positions of consecutive parts, views left out."""

    def __init__(self, plan: Plan, parts: Sequence[Part], device: Device) -> None:
        self._plan, self._parts = plan, parts
        self.working = [index for index, part in enumerate(parts) if not _is_view(part)]
        self.pure = [index for index in self.working if _is_pure(parts[index], plan)]
        self._viewed = {name: part.reads[0] for part in parts if _is_view(part) for name in part.writes}
        self._reads = {index: self._sources(parts[index].reads) for index in self.working}
        self._last_read = {name: index for index in self.working for name in self._reads[index]}
        self._last_read |= dict.fromkeys(self._sources(plan.outputs), len(parts))
        self._heavy = {index for index in self.pure if work(self.region([index]).reference).flops}

    def region(self, run: Sequence[int]) -> Region:
        if len(run) == 1 and isinstance(only := self._parts[run[0]], Region):
            return only
        written = [name for index in run for name in self._parts[index].writes]
        return self._cut(run, tuple(name for name in written if self._last_read.get(name, -1) > run[-1]))

    def whole(self) -> Region | None:
        """It returns what the model does, so that a solution to the user's own problem fits it."""
        sources = set(self._sources(self._plan.outputs)).difference(self._plan.inputs)
        is_fit = self.pure and self.pure == self.working and len(sources) == len(self._plan.outputs)
        return self._cut(self.working, self._plan.outputs) if is_fit else None

    def clusters(self) -> Iterator[list[int]]:
        """Light parts that follow one another, without and with the heavy one before them."""
        light = set(self.pure) - self._heavy
        before: list[int] = []
        for is_light, group in groupby(self.working, light.__contains__):
            run = list(group)
            for cluster in (run, before + run) if is_light else ():
                if any(_is_whole_operator(self._parts[index]) for index in cluster):
                    yield cluster
            before = [index for index in run[-1:] if index in self._heavy]

    def loops(self) -> Iterator[list[int]]:
        """Many parts read one tensor, and unlike a stack of layers they bring few weights of their own."""
        readers: dict[str, list[int]] = defaultdict(list)
        for index in self.working:
            for name in self._reads[index]:
                readers[name].append(index)
        end = -1
        for turns in sorted(readers.values(), key=lambda turns: (turns[0], -turns[-1])):
            if len(turns) < _FEWEST_TURNS or turns[-1] <= end:
                continue
            run = self._with_light_tail([index for index in self.working if turns[0] <= index <= turns[-1]])
            weights = {name for index in run for name in self._reads[index]}.intersection(self._plan.weights)
            if len(weights) < len(turns) and set(run).issubset(self.pure):
                end = run[-1]
                yield run

    def _with_light_tail(self, run: list[int]) -> list[int]:
        """Such as the `stack` that gathers a loop's results."""
        for index in self.working[self.working.index(run[-1]) + 1 :]:
            if index in self._heavy or index not in self.pure:
                break
            run.append(index)
        return run

    def _cut(self, run: Sequence[int], writes: tuple[str, ...]) -> Region:
        written = {name for index in run for name in self._parts[index].writes}
        outer = {name for index in run for name in self._reads[index]} - written
        steps = self._plan.between(outer, writes).steps
        met = list(dict.fromkeys(name for step in steps for name in step.reads if name in outer))
        # The model's own arguments keep their order, so that its `forward` and the region's are called alike.
        arguments = [name for name in self._plan.inputs if name in met and name not in self._plan.weights]
        in_order = iter(arguments)
        reads = tuple(next(in_order) if name in arguments else name for name in met)
        return Region(self._plan.between(reads, writes).canonical(), reads, writes)

    def _sources(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(_source(name, self._viewed) for name in names))


def _source(name: str, viewed: Mapping[str, str]) -> str:
    while name in viewed:
        name = viewed[name]
    return name


def _is_view(part: Part) -> bool:
    """Not `as_strided`, which depends on the whole storage."""
    return isinstance(part, Call) and part.is_view and "as_strided" not in part.op


def _is_pure(part: Part, plan: Plan) -> bool:
    """Whether it makes fresh tensors of known shapes, and does nothing else."""
    if isinstance(part, Region):
        return True
    has_specs = bool(part.writes) and plan.specs.keys() >= {*part.reads, *part.writes}
    return has_specs and (
        part.op == LITERAL or (operators.is_builtin(part) and not (part.draws or operators.aliased(part)))
    )


def _can_be_answered(reference: Plan, device: Device) -> bool:
    """A kernel takes tensors of one device, and writes each element of a result to a place of its own."""
    specs = [reference.specs.get(name) for name in reference.inputs + reference.outputs]
    if not (reference.inputs and reference.outputs):
        return False
    if not all(spec and spec.device == str(device) and 0 not in spec.shape for spec in specs):
        return False
    results = [reference.specs[name] for name in reference.outputs]
    return all(stride or size == 1 for spec in results for size, stride in zip(spec.shape, spec.strides, strict=True))


def _is_whole_operator(part: Part) -> bool:
    """Whether the compiler fuses nothing with it."""
    if isinstance(part, Call):
        return True
    plan = part.reference
    return any(isinstance(call, Call) and has_spelling(call, plan, plan.outputs) for call in plan.steps)
