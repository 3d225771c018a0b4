"""The agents' part in one optimisation: the user's own solution, the LLM, and whatever earlier agents left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Self

from burnish.agents.case import Case
from burnish.agents.desk import Desk
from burnish.agents.llm import Chat
from burnish.agents.loop import improve
from burnish.core.errors import BurnishError, first_line
from burnish.core.report import AgentReport, Listener, Progress, SearchReport
from burnish.exchange.recording import Original
from burnish.judge import Judge, released
from burnish.pipeline import starting
from burnish.pipeline.adopting import Win, contest, with_wins
from burnish.pipeline.capturing import Site
from burnish.pipeline.describing import dispensable
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.pipeline.survey import Listing, Piece, Survey
from burnish.pipeline.tuning import Cut, Tuning
from burnish.search import Store, account
from burnish.search.node import BUILT_IN

_MOST_CASES = 6  # each holds its inputs, and shares in the budget
_WORTH_ASKING = 1.02  # the whole model's speed-up, were a piece at its floor
_CLOSE = 0.9  # of a piece's time: one within it that takes as much is the same work, and the simpler problem


class Consultation:
    """Made before any work is done, so that a missing key is told at once."""

    def __init__(self, example: Example, options: Options, store: Store, tell: Listener) -> None:
        self.notes: list[str] = []
        self.report: AgentReport | None = None
        self.searches: tuple[SearchReport, ...] = ()
        self._example, self._options, self._store, self._tell = example, options, store, tell
        self._original: Original | None = None
        self._resources = ExitStack()
        self._chat = self._resources.enter_context(Chat(options.llm)) if options.llm else None
        self._desk = cache(lambda: self._resources.enter_context(Desk(example.device, store)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def prepare(self, sites: Iterable[Site]) -> None:
        """Raises, before the search, if the model cannot take the solution that the user gave."""
        if self._options.start_from:
            device = self._example.device
            untuned = Tuning(tuple(Cut.of(site, device, self._options.frozen) for site in sites), {}, {})
            piece = starting.whole(Survey(untuned, device, self._options.frozen))
            self._original = starting.original(piece, self._example, self._options.problem_source)

    def improve(self, tuning: Tuning, judge: Judge) -> Tuning | None:
        """None if no solution, new or stored, beats the compiler."""
        options, wins = self._options, {}
        is_asked = bool(options.llm or options.start_from)
        with self.guarded("The agents' solutions are not used"):
            may_use = options.uses_solutions and not options.varies  # a solution is for one shape
            if not may_use or not (is_asked or any(self._store.problems("nodes"))):
                return None
            survey = Survey(tuning, self._example.device, options.frozen)
            if is_asked:
                with self.guarded("The agents' work ended early"):
                    self._consult(survey, judge)
            for piece, nodes in survey.solutions(self._store).items():
                with self.guarded(unused := f"No solution for {piece.name} is used"):
                    result = contest(survey.assignment(piece), nodes, self._desk().judge, self._store, options.force)
                    if isinstance(result, str):
                        self.notes.append(f"{unused}. {result}")
                    else:
                        wins[piece] = result
            with dispensable("the agents' trees", self.notes):
                self.searches = self._searches(survey, wins)
            return with_wins(tuning, survey, wins) if wins else None
        return None

    @contextmanager
    def guarded(self, consequence: str) -> Iterator[None]:
        """Whatever goes wrong with agents must not cost the user the compiler's result."""
        try:
            yield
        except Exception as error:
            self.notes.append(f"{consequence}. {error if isinstance(error, BurnishError) else f'{first_line(error)}.'}")

    def _searches(self, survey: Survey, wins: Mapping[Piece, Win]) -> tuple[SearchReport, ...]:
        """The tree of each piece that an agent has worked on."""
        return tuple(
            account.of_nodes(piece.problem, nodes, piece.count, wins[piece].node if piece in wins else None)
            for piece, nodes in survey.trees(self._store).items()
            if any(node.lineage.author not in BUILT_IN for node in nodes)
        )

    def _consult(self, survey: Survey, judge: Judge) -> None:
        options, desk, cases = self._options, self._desk(), list[Case]()

        def tell(news: Progress) -> None:
            """The trees are read now, since the news may outlive the store."""
            trees = [(case.problem, case.tree, case.assignment.count) for case in cases]
            so_far = [account.of_nodes(problem, tree.nodes, count, tree.best) for problem, tree, count in trees]
            self._tell(replace(news, searches=lambda: tuple(so_far)))

        with ExitStack() as opened:

            def case_of(piece: Piece) -> Case:
                self._tell(Progress("agent", f"preparing {piece.name}"))
                return opened.enter_context(closing(desk.open(survey.assignment(piece))))

            if options.start_from and self._original:
                cases.append(case_of(starting.whole(survey)))
                self.notes.append(starting.enter(cases[0], options.start_from, self._original))
            if not (self._chat and options.llm):
                return
            for piece in () if cases else _promising(survey.listings(judge, self._store, self._tell)):
                with self.guarded(f"The LLM was not given {piece.name}"):
                    cases.append(case_of(piece))
            with released(desk.device):
                self.report = improve(cases, self._chat, options.llm, self._store, options.approve, tell)


def _promising(listings: Mapping[Piece, Listing]) -> list[Piece]:
    """Of nested pieces the outer is left out if it adds little, and else both are kept."""
    chosen: list[Piece] = []
    for piece in sorted(listings, key=lambda piece: len(piece.problem.reference.steps)):
        inner = [listings[other].share for other in chosen if piece.overlaps(other)]
        if listings[piece].best_speedup >= _WORTH_ASKING and max(inner, default=0.0) < _CLOSE * listings[piece].share:
            chosen.append(piece)
    return [piece for piece in listings if piece in chosen][:_MOST_CASES]
