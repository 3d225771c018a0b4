"""The body of `forward`, with the loops that tracing unrolled written as loops again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from burnish.core.loops import Loop, columns, loops_of, operands, with_operands
from burnish.core.plan import Plan, Ref, Step
from burnish.exchange.listing import Listing


def body(listing: Listing) -> list[str]:
    loops = loops_of(listing.plan)
    return list(_lines(listing, loops if loops and _unrolls_to(listing.plan, loops) else ()))


def _lines(listing: Listing, loops: Sequence[Loop]) -> Iterator[str]:
    steps, done = listing.plan.steps, 0
    for loop in loops:
        yield from (line for step in steps[done : loop.start] for line in listing.step(step))
        yield from _Rolled(listing, loop).lines()
        done = loop.end
    yield from (line for step in steps[done:] for line in listing.step(step))
    yield f"return {', '.join(map(listing.name, listing.plan.outputs)) or '()'}"


class _Rolled:
    """Its values have the names of the first turn's. `t5_last` is t5 of the turn before, and `t5s` is every t5."""

    def __init__(self, listing: Listing, loop: Loop) -> None:
        self._listing, self._loop = listing, loop
        plan = listing.plan
        self._copies = loop.copies(plan.steps)
        writes = (zip(*(step.writes for step in copies), strict=True) for copies in self._copies)
        self._turns = {names[0]: names for each in writes for names in each}
        self._later = {name for step in plan.steps[loop.end :] for name in step.reads}.union(plan.outputs)
        self._carried: dict[tuple[str, str], str] = {}  # the variable, by what it starts as and what it takes on

    def lines(self) -> Iterator[str]:
        listing, steps = self._listing, list(map(self._generalised, self._copies))
        listing.used.update(first for first, names in self._turns.items() if not listing.used.isdisjoint(names))
        collected = [first for first, names in self._turns.items() if not self._later.isdisjoint(names[:-1])]
        yield from (f"{variable} = {listing.name(start)}" for (start, _), variable in self._carried.items())
        yield from (f"{first}s = []" for first in collected)
        yield f"for i in range({self._loop.turns}):"
        yield from (f"    {line}" for step in steps for line in listing.step(step))
        yield from (f"    {variable} = {first}" for (_, first), variable in self._carried.items())
        yield from (f"    {first}s.append({first})" for first in collected)
        for first, names in self._turns.items():
            if first in collected:
                listing.hold_in_list(names)
            else:
                listing.aliases[names[-1]] = first

    def _generalised(self, copies: Sequence[Step]) -> Step:
        """Here a `Ref` may hold any expression."""
        expressions = (
            column[0] if len(set(column)) == 1 else Ref(self._expression(column)) for column in columns(copies)
        )
        return with_operands(copies[0], lambda _: next(expressions))

    def _expression(self, column: Sequence[Any]) -> str:
        listing = self._listing
        if isinstance(column[0], int):
            return _progression(column[0], column[1] - column[0])
        names = [ref.name for ref in column]
        if names[0] in self._turns:
            return names[0]
        if names[1] in self._turns:
            others = sum(first == names[1] for _, first in self._carried)
            return self._carried.setdefault((names[0], names[1]), f"{names[1]}_last{others or ''}")
        if run := listing.as_run(names):
            return f"{run[0]}[{_progression(run[1].start, run[1].step)}]"
        return f"{listing.literal(column)}[i]"


def _progression(start: int, step: int) -> str:
    term = "i" if abs(step) == 1 else f"{abs(step)} * i"
    if step < 0:
        return f"{start} - {term}"
    return f"{start} + {term}" if start else term


class _Probe(Listing):
    """Writes each step as a call of `run` with its operands."""

    def step(self, step: Step) -> Iterator[str]:
        yield f"{self.targets(step, is_sequence=True) or '_'} = run({self.literal(operands(step))})"


def _unrolls_to(plan: Plan, loops: Sequence[Loop]) -> bool:
    """Traces the text on values that are only names, which is far quicker than on fake tensors."""
    seen: list[list[Any]] = []

    def run(given: list[Any]) -> list[Ref]:
        seen.append(given)
        return list(map(Ref, plan.steps[len(seen) - 1].writes))

    inputs = {name: Ref(name) for name in plan.inputs}
    scope: dict[str, Any] = inputs | {"self": SimpleNamespace(**inputs), "run": run}
    exec("\n    ".join(["def forward():", *_lines(_Probe(plan), loops)]), scope)
    returned = scope["forward"]()
    results = [returned] if isinstance(returned, Ref) else list(returned)
    return seen == list(map(operands, plan.steps)) and results == list(map(Ref, plan.outputs))
