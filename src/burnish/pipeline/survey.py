"""What of a tuned model there is for agents to work on, and how much each piece could gain."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from burnish.compiler.regions import in_place_of
from burnish.core.assignment import Assignment
from burnish.core.device import Device
from burnish.core.plan import Call, op_names
from burnish.core.problem import Candidate, Problem, Region
from burnish.core.report import Listener, Progress
from burnish.core.verdict import Timing
from burnish.judge import Judge
from burnish.pipeline.parts import as_region, origin
from burnish.pipeline.spans import Span, most_gainful, spans_of
from burnish.pipeline.tuning import Cut, Tuning, as_specified, problem_of
from burnish.search import Node, Store, ceilings, least_work
from burnish.search.node import BUILT_IN
from burnish.search.tree import ranked, speedup

_SECONDS_A_PLAN = {"cpu": 0.05, "cuda": 0.02}


@dataclass(frozen=True)
class Listing:
    """Times are for one occurrence."""

    name: str
    ops: tuple[str, ...]
    origin: str
    count: int
    reference_seconds: float  # in PyTorch
    seconds: float  # of the best so far
    author: str  # of that
    floor_seconds: float
    share: float  # of the model's time
    best_speedup: float  # of the whole model, if every occurrence ran at its floor
    overlaps: tuple[str, ...]  # the model takes whichever of these gain most
    replaced_by: str = ""  # a larger region whose solution now does this one's work


@dataclass(eq=False)
class Piece:
    """Equal spans."""

    problem: Problem
    places: list[tuple[Cut, Span]] = field(default_factory=list)

    @property
    def count(self) -> int:
        return max(1, sum(cut.site.count for cut, _ in self.places))

    @property
    def name(self) -> str:
        """After what the compiler leaves to PyTorch, if anything."""
        (cut, span), reference = self.places[0], self.problem.reference
        calls = [part for index in span.parts if isinstance(part := cut.parts[index], Call)]
        ops = op_names(as_region(cut.plan, calls).reference) or op_names(reference)
        words = [re.sub(r"\W", "_", op).strip("_") for op in list(dict.fromkeys(ops))[:2]]
        return "-".join([*words, reference.key[:6]])

    def overlaps(self, other: Piece) -> bool:
        return any(cut is theirs and span.overlaps(each) for cut, span in self.places for theirs, each in other.places)


class Survey:
    def __init__(self, tuning: Tuning, device: Device, frozen: bool) -> None:
        self._tuning, self._device = tuning, device
        pieces: dict[str, Piece] = {}
        for cut in tuning.cuts:
            for span in spans_of(cut.plan, cut.parts, device):
                reference = span.region.reference
                piece = pieces.setdefault(reference.key, Piece(problem_of(reference, device, frozen, tuning.precision)))
                piece.places.append((cut, span))
        self.pieces, self.is_one_graph = list(pieces.values()), len(tuning.cuts) == 1

    def assignment(self, piece: Piece) -> Assignment:
        """Runs the model as far as the piece, for its inputs."""
        cut, span = piece.places[0]
        values, reference = cut.values(span.region.reads, self._device), piece.problem.reference
        inputs = as_specified(reference, tuple(values[name] for name in span.region.reads))
        incumbent = self._incumbent(cut, span.region)
        return Assignment(piece.name, piece.problem, inputs, piece.count, origin(reference), incumbent)

    def trees(self, store: Store) -> dict[Piece, list[Node]]:
        """All that the store has. Solutions are judged again, so threads, flags and freezing may differ."""
        pieces = {piece.problem.reference.key: piece for piece in self.pieces}
        found: dict[Piece, list[Node]] = defaultdict(list)
        for _, problem in store.problems("nodes"):
            if piece := pieces.get(problem.reference.key):
                found[piece] += store.nodes(problem)
        return found

    def solutions(self, store: Store) -> dict[Piece, list[Node]]:
        """The agents' own that passed, the quickest first."""
        return {
            piece: passed
            for piece, nodes in self.trees(store).items()
            if (passed := ranked(node for node in nodes if node.lineage.author not in BUILT_IN))
        }

    def chosen(self, saved: Mapping[Piece, float]) -> dict[Cut, dict[Span, Piece]]:
        """In each graph, the places of those pieces that together save most."""
        chosen = {}
        for cut in self._tuning.cuts:
            places = {span: piece for piece in saved for place, span in piece.places if place is cut}
            chosen[cut] = {span: places[span] for span in most_gainful([(at, saved[places[at]]) for at in places])}
        return chosen

    def listings(self, judge: Judge, store: Store, tell: Listener) -> dict[Piece, Listing]:
        """The pieces that are offered, the largest possible gain first, in the model as its solutions leave it."""
        solutions, limits = self.solutions(store), ceilings(self._device, store)
        offered = [piece for piece in self.pieces if piece.places[0][1].is_offered or piece in solutions]
        tell(Progress("agent", f"timing {len(offered)} region{'s' * (len(offered) != 1)}"))
        times = {piece: found for piece in offered if (found := self._times(piece, judge))}
        unaided = {piece: seconds for piece, (_, seconds) in times.items()}
        solved = {piece: times[piece][0] / speedup(solutions[piece][0]) for piece in times if piece in solutions}
        saved = {piece: unaided[piece] - seconds for piece, seconds in solved.items() if seconds < unaided[piece]}
        chosen = self.chosen(saved)

        def present(cut: Cut, span: Span, piece: Piece) -> float:
            inner = sum(saved[other] for place, other in chosen[cut].items() if span.contains(place))
            return max(unaided[piece] - inner, limits.launch_seconds)

        whole = sum(max(1, cut.site.count) * present(cut, span, piece) for cut, span, piece in _covering(unaided))
        listings = {}
        for piece, (reference_seconds, seconds) in times.items():
            reference, (cut, span) = piece.problem.reference, piece.places[0]
            author = "pytorch" if seconds == reference_seconds else "compiler"
            if piece in saved:
                seconds, author = solved[piece], solutions[piece][0].lineage.author
            outer = [other.name for place, other in chosen[cut].items() if place.contains(span) and other is not piece]
            floor, now = limits.floor(least_work(piece.problem)), present(cut, span, piece)
            share = 0.0 if outer else min(1.0, piece.count * now / whole)
            listings[piece] = Listing(
                name=piece.name,
                ops=op_names(reference),
                origin=origin(reference),
                count=piece.count,
                reference_seconds=reference_seconds,
                seconds=seconds,
                author=author,
                floor_seconds=floor,
                share=share,
                best_speedup=1 / (1 - share * max(0.0, 1 - floor / now)),
                overlaps=tuple(other.name for other in times if other is not piece and piece.overlaps(other)),
                replaced_by="".join(outer),
            )
        return dict(sorted(listings.items(), key=lambda entry: (bool(entry[1].replaced_by), -entry[1].best_speedup)))

    def _incumbent(self, cut: Cut, region: Region) -> Candidate | None:
        reference = region.reference
        if reference.key in self._tuning.reports:
            return self._tuning.winners.get(reference.key)
        plan = cut.assembled(self._tuning.winners).between(region.reads, region.writes)
        in_its_names = in_place_of(Region(reference, reference.inputs, reference.outputs), plan.canonical())
        return Candidate(in_its_names, "compiler") if plan.kernels else None

    def _times(self, piece: Piece, judge: Judge) -> tuple[float, float] | None:
        """Of PyTorch, and of what the compiler made. None if the judge cannot run it."""
        known = self._tuning.reports.get(piece.problem.reference.key)
        if known and known.reference_seconds and known.seconds:
            return known.reference_seconds, known.seconds
        assignment = self.assignment(piece)
        plans = [piece.problem.reference, *([assignment.incumbent.plan] if assignment.incumbent else [])]
        with judge.trial(piece.problem, assignment.inputs) as trial:
            first, *_, last = trial.time(plans, _SECONDS_A_PLAN[self._device.kind] * len(plans)) * 2
        return (first.seconds, last.seconds) if isinstance(first, Timing) and isinstance(last, Timing) else None


def _covering(pieces: Iterable[Piece]) -> list[tuple[Cut, Span, Piece]]:
    """The largest places that do not overlap. Together they stand for the model."""
    places = [(cut, span, piece) for piece in pieces for cut, span in piece.places]
    taken: list[tuple[Cut, Span, Piece]] = []
    for cut, span, piece in sorted(places, key=lambda place: -len(place[1].parts)):
        if not any(cut is other and span.overlaps(theirs) for other, theirs, _ in taken):
            taken.append((cut, span, piece))
    return taken
