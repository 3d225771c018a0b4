"""The compiler as a source of candidates."""

from __future__ import annotations

import warnings
from collections import UserList, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from burnish.compiler.abreast import Abreast
from burnish.compiler.compile import Compiled, Scheduled, Settings, compile_problem
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.lower import Unsupported
from burnish.compiler.pieces import pieces_of
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.rewrite import rewritten
from burnish.compiler.schedule import Schedule
from burnish.compiler.spellings import forms
from burnish.core.plan import Call, unpacks
from burnish.core.problem import Candidate, Problem

# A kernel with less than this share of the heaviest one's weight is not worth tuning.
NEGLIGIBLE = 0.01
# Multiply-adds of a matrix unit that take about as long as one point of any other kernel.
PRODUCTS_A_POINT = 64


class Compiler:
    name = "compiler"

    def __init__(self, rewrites: bool = True) -> None:
        self._rewrites = rewrites

    def propose(self, problem: Problem) -> list[Candidate]:
        """Each recipe for the likelier form of the region. The other form's first recipe comes second."""
        likely, *others = self._forms(problem)
        first, *rest = (Settings(recipe, rewrites=likely) for recipe in pieces_of(problem, likely).options[0])
        seconds = [Settings(pieces_of(problem, rules).options[0][0], rewrites=rules) for rules in others]
        return list(self._candidates(problem, [first, *seconds, *rest]))

    def neighbours(self, problem: Problem, candidate: Candidate) -> Sequence[Candidate]:
        """The heaviest kernel's moves take turns with changes of structure. A lighter kernel gets fewer turns."""
        settings = Settings.from_json(candidate.settings)
        compiled = compile_problem(problem, settings)
        queues = [*_moves(problem, settings, compiled), (1.0, list(self._structures(problem, settings, compiled)))]
        turns = [(place / weight, change) for weight, queue in queues for place, change in enumerate(queue, 1)]
        found = self._candidates(problem, (change for _, change in sorted(turns, key=lambda turn: turn[0])))
        return _OnDemand(neighbour for neighbour in found if neighbour.plan.key != candidate.plan.key)

    def _forms(self, problem: Problem) -> list[tuple[str, ...]]:
        """The sets of rules that are worth measuring, the likeliest first."""
        if self._rewrites and (spellings := forms(problem)):
            return spellings
        if not self._rewrites or not (rewriting := rewritten(problem)).rules:
            return [()]
        return [rewriting.rules, ()] if rewriting.clearly_saves else [(), rewriting.rules]

    def _structures(self, problem: Problem, settings: Settings, compiled: Compiled) -> Iterator[Settings]:
        """One choice at a time of fusion, of a recipe or of rules. Each starts from default schedules."""
        plain = replace(settings, schedules={})
        for choice in compiled.choices:
            yield replace(plain, against=tuple(sorted({*settings.against} ^ {choice})))
        pieces, (likely, *others) = pieces_of(problem, settings.rewrites), self._forms(problem)
        recipes = pieces.recipes(settings.recipe, settings.other_recipes)
        for place, options in enumerate(pieces.options):
            if len(recipes) > 1 or settings.rewrites != likely:  # else they were starting points
                for recipe in (option for option in options if option != recipes[place]):
                    new = (*recipes[:place], recipe, *recipes[place + 1 :])
                    yield Settings(new[0], rewrites=settings.rewrites, other_recipes=new[1:])
        for rules in others:
            if rules != settings.rewrites and settings.recipe in pieces_of(problem, rules).options[0][1:]:
                yield Settings(settings.recipe, rewrites=rules)

    def _candidates(self, problem: Problem, options: Iterable[Settings]) -> Iterator[Candidate]:
        seen: set[str] = set()
        for settings in options:
            try:
                plan = compile_problem(problem, settings).plan
            except Unsupported:  # no schedule fits the device
                continue
            except Exception as error:  # a fault under one recipe or schedule costs that candidate, and no other
                warnings.warn(f"Burnish failed to compile one candidate for a region: {error!r}", RuntimeWarning, 1)
                continue
            if plan.key not in seen and (plan.kernels or settings.rewrites):  # else it is the reference
                seen.add(plan.key)
                yield Candidate(plan, self.name, settings.to_json())


class _OnDemand(UserList[Candidate]):
    """A list, of which a loop compiles only the candidates that it gets to. A search seldom gets to most."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._rest = iter(candidates)
        self._made: list[Candidate] = []

    @property
    def data(self) -> list[Candidate]:  # type: ignore[override]
        self._made += self._rest
        return self._made

    def __iter__(self) -> Iterator[Candidate]:
        for place in count():
            self._made += islice(self._rest, int(place == len(self._made)))
            if place == len(self._made):
                return
            yield self._made[place]


def _moves(problem: Problem, settings: Settings, compiled: Compiled) -> Iterator[tuple[float, list[Settings]]]:
    """One knob at a time for each kernel, with its weight. Kernels that are alike, as siblings' are, move together."""
    kernels = sorted(_at_each_call(problem, compiled), key=lambda kernel: -_weight(kernel.nest))
    alike: dict[tuple[float, tuple[Schedule, ...]], list[str]] = defaultdict(list)
    for kernel in kernels:
        if (share := _weight(kernel.nest) / _weight(kernels[0].nest)) >= NEGLIGIBLE:
            alike[share, tuple(kernel.neighbours(problem.device))].append(kernel.name)
    for (share, moves), names in alike.items():
        yield share, [replace(settings, schedules={**settings.schedules, **dict.fromkeys(names, to)}) for to in moves]


def _weight(nest: Nest) -> float:
    if isinstance(nest, Abreast):
        return sum(map(_weight, nest.members))
    if isinstance(nest, Recurrence):  # its steps wait for each other, so no matrix unit makes them short
        return volume(nest.axes).typical
    if not nest.matmuls:
        return volume(nest.axes).typical
    product = nest.matmuls[0].reduce
    return volume(product.free).typical * (1 + volume(product.axes).typical / PRODUCTS_A_POINT)


def _at_each_call(problem: Problem, compiled: Compiled) -> Iterator[Scheduled]:
    """The kernels that read more than frozen weights, or unpack them."""
    fixed, kernels = set(problem.reference.weights if problem.frozen else ()), iter(compiled.kernels)
    for step in compiled.plan.steps:
        kernel = None if isinstance(step, Call) else next(kernels)
        if problem.frozen and fixed.issuperset(step.reads) and not unpacks(step, compiled.plan):
            fixed.update(step.writes)
        elif kernel:
            yield kernel
