"""Finds the loops that tracing unrolled: runs of steps that repeat, with operands that follow a rule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from burnish.core.literal import LITERAL
from burnish.core.plan import Call, Plan, Ref, Step

Operand = Ref | int

MOST_UNPACKED = 8  # in a listing, more results of one call are held as a list
_LONGEST_PERIOD = 1024
_FEWEST_TURNS, _FEWEST_SAVED = 4, 12  # less than that is easier to read as it is
_RUNS_TRIED = 8


@dataclass(frozen=True)
class Loop:
    start: int  # among the plan's steps
    period: int
    turns: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.turns

    @property
    def saved(self) -> int:
        return self.period * (self.turns - 1)

    @property
    def is_worthwhile(self) -> bool:
        return self.turns >= _FEWEST_TURNS and self.saved >= _FEWEST_SAVED

    def copies(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        """Of each step of its body, one for each turn."""
        return [steps[self.start + offset : self.end : self.period] for offset in range(self.period)]


def loops_of(plan: Plan) -> list[Loop]:
    """In order. None holds another."""
    return list(_Finder(plan).loops(0, len(plan.steps)))


def with_operands(step: Step, change: Callable[[Operand], Any]) -> Step:
    """Operands are the values that a step reads, and a call's integers."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(changed, value))
        return change(value) if type(value) in (Ref, int) else value

    if isinstance(step, Call):
        return replace(step, args=changed(step.args), kwargs={key: changed(each) for key, each in step.kwargs.items()})
    return replace(step, reads=tuple(change(Ref(name)).name for name in step.reads))


def operands(step: Step) -> list[Operand]:
    found: list[Operand] = []

    def note(operand: Operand) -> Operand:
        found.append(operand)
        return operand

    with_operands(step, note)
    return found


def columns(copies: Sequence[Step]) -> Iterator[tuple[Any, ...]]:
    """For each operand of a step, what it is in each turn."""
    return zip(*map(operands, copies), strict=True)


class _Finder:
    def __init__(self, plan: Plan) -> None:
        self._steps = plan.steps
        self._places = {name: (at, n) for at, step in enumerate(plan.steps) for n, name in enumerate(step.writes)}
        kinds: dict[Hashable, int] = {}
        self._kinds = np.array([kinds.setdefault(_kind(step, plan), len(kinds)) for step in plan.steps])

    def loops(self, start: int, end: int) -> Iterator[Loop]:
        runs = sorted(self._runs(start, end), key=lambda run: -run.saved)[:_RUNS_TRIED]
        # The first turn often differs: it starts from a constant, say, that all its state shares.
        later = (Loop(run.start + run.period, run.period, run.turns - 1) for run in runs)
        best = max(map(self._regular, (*runs, *later)), key=lambda loop: loop.saved, default=None)
        if best and best.is_worthwhile:
            yield from self.loops(start, best.start)
            yield best
            yield from self.loops(best.end, end)

    def _runs(self, start: int, end: int) -> Iterator[Loop]:
        """For each period, the longest stretch in which every step is of the kind that stood so far back."""
        kinds = self._kinds[start:end]
        for period in range(1, min(_LONGEST_PERIOD, len(kinds) // _FEWEST_TURNS) + 1):
            breaks = np.flatnonzero(np.concatenate([[True], kinds[period:] != kinds[:-period], [True]]))
            lengths = np.diff(breaks) - 1
            run = Loop(start + int(breaks[lengths.argmax()]), period, int(lengths.max()) // period + 1)
            if run.is_worthwhile:
                yield run

    def _regular(self, run: Loop) -> Loop:
        """As many of its turns as follow the rules that the first two set."""
        found = (column for copies in run.copies(self._steps) for column in columns(copies))
        lengths = (len(list(takewhile(bool, self._follows(column, run)))) for column in found)
        return replace(run, turns=min(lengths, default=run.turns))

    def _follows(self, column: Sequence[Any], run: Loop) -> list[bool]:
        """An integer grows evenly. A value comes from before the loop, or one place in this turn or in the last."""
        if isinstance(column[0], int):
            return [value == column[0] + turn * (column[1] - column[0]) for turn, value in enumerate(column)]
        first, *rest = (self._source(ref, run, turn) for turn, ref in enumerate(column))
        is_carried = rest[0] is not None and rest[0][0] < 0
        return [first == (None if is_carried else rest[0]), *(source == rest[0] for source in rest)]

    def _source(self, ref: Ref, run: Loop, turn: int) -> tuple[int, int] | None:
        """Which result of which step, counted from the start of this turn. None for a value from before the loop."""
        at, result = self._places.get(ref.name, (-1, 0))
        return (at - run.start - turn * run.period, result) if at >= run.start else None


def _kind(step: Step, plan: Plan) -> Hashable:
    """All but its operands and the names of its results."""
    specs = tuple(map(plan.specs.get, step.writes))
    if isinstance(step, Call) and len(step.writes) > MOST_UNPACKED:
        return step.writes  # like no other: a loop's lists hold tensors, not lists
    if isinstance(step, Call):
        is_literal = step.op == LITERAL  # whose numbers are data
        return repr(replace(step if is_literal else with_operands(step, type), writes=())), specs
    zeroed = tuple(name in step.zeroed for name in step.writes)
    return step.kernel, step.grid, step.sizes, step.resumed, len(step.reads), zeroed, specs
