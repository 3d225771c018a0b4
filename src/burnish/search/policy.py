"""What to try next. A policy only suggests: the loop builds, times, checks and decides."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, zip_longest
from typing import Protocol

from burnish.core.problem import Candidate, Proposer
from burnish.search.history import History

_PATIENCE = 12  # neighbours in a row that bring nothing
LARGEST_ROUND = 8  # of one problem: a climb learns more from two small rounds than from one large one
_WORTHWHILE = 0.98  # of the best time so far


class Policy(Protocol):
    """For one problem. It draws its conclusions from the history alone, so that a search can resume at any point."""

    def __init__(self, history: History, proposers: Sequence[Proposer]) -> None: ...

    def defaults(self) -> Sequence[Candidate]:
        """Those that are tried whatever the budget."""

    def suggest(self) -> Sequence[Candidate]:
        """Untried candidates, the most promising first. Empty when it expects no more gain."""


class HillClimb:
    """Every starting point, then the neighbours of the best so far, until none is left or they stop paying."""

    def __init__(self, history: History, proposers: Sequence[Proposer]) -> None:
        self._history = history
        self._proposers = {proposer.name: proposer for proposer in proposers}
        self._neighbours: dict[str, Sequence[Candidate]] = {}

    def defaults(self) -> Sequence[Candidate]:
        """Each proposer's first offer that has not been rejected."""
        firsts = [first for offers in self._offers for first in islice(filter(self._stands, offers), 1)]
        if self._history.force and all(map(self._history.calls_pytorch, firsts)):
            firsts += [start for start in self._starts if not self._history.calls_pytorch(start)][:1]
        return firsts

    def suggest(self) -> Sequence[Candidate]:
        return self._untried(self._starts) or self._around_best()

    @cached_property
    def _offers(self) -> list[list[Candidate]]:
        problem = self._history.problem
        return [self._ask(name, partial(proposer.propose, problem)) for name, proposer in self._proposers.items()]

    @cached_property
    def _starts(self) -> list[Candidate]:
        return [start for equals in zip_longest(*self._offers) for start in equals if start]

    def _around_best(self) -> list[Candidate]:
        history = self._history
        ours = [attempt for attempt in history.standing() if attempt.candidate.proposer in self._proposers]
        if not ours or self._fruitless() >= _PATIENCE:
            return []
        best = min(ours, key=history.rank).candidate
        return self._ask(best.proposer, partial(self._next_round, best))

    def _next_round(self, best: Candidate) -> list[Candidate]:
        """A proposer may make each neighbour only when it is reached."""
        history, key = self._history, best.plan.key
        if key not in self._neighbours:
            self._neighbours[key] = self._proposers[best.proposer].neighbours(history.problem, best)
        untried = (each for each in self._neighbours[key] if history.admits(each) and each not in history)
        return [replace(each, parent=key) for each in islice(untried, LARGEST_ROUND)]

    def _fruitless(self) -> int:
        """How many neighbours were tried since the last worthwhile gain."""
        starts = {start.plan.key for start in self._starts}
        standing = {attempt.candidate.plan.key for attempt in self._history.standing()}
        count, bar = 0, (True, float("inf"))
        for attempt in self._history.attempts:
            key, (tier, seconds) = attempt.candidate.plan.key, self._history.rank(attempt)
            if key in standing and (tier, seconds) < bar:
                count, bar = 0, (tier, seconds * _WORTHWHILE)
            elif key not in starts:
                count += 1
        return count

    def _stands(self, candidate: Candidate) -> bool:
        verdict = self._history.verdict(candidate)
        return verdict is None or verdict.status != "rejected"

    def _untried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if candidate not in self._history]

    def _ask(self, name: str, question: Callable[[], Sequence[Candidate]]) -> list[Candidate]:
        """A proposer that breaks costs its offers for this problem, and not the whole model."""
        try:
            offers = question()
        except Exception as error:
            warnings.warn(f"Proposer {name!r} failed on a region: {error!r}", RuntimeWarning, stacklevel=1)
            return []
        return [offer for offer in offers if self._history.admits(offer)]
