"""The compiler as a source of candidates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from burnish.compiler.compile import Compiled, Scheduled, Settings, compile_problem
from burnish.compiler.ir.nest import volume
from burnish.compiler.recipes import recipes_for
from burnish.compiler.schedule import model_of
from burnish.core.problem import Candidate, Problem

# A kernel with less than this share of the heaviest one's points is not worth tuning.
NEGLIGIBLE = 1e-3


class Compiler:
    name = "compiler"

    def __init__(self, rewrites: bool = True) -> None:
        self._rewrites = rewrites

    def propose(self, problem: Problem) -> list[Candidate]:
        return self._candidates(problem, map(Settings, recipes_for(problem)))

    def neighbours(self, problem: Problem, candidate: Candidate) -> list[Candidate]:
        settings = Settings.from_json(candidate.settings)
        return self._candidates(problem, _changes(problem, settings, compile_problem(problem, settings)))

    def _candidates(self, problem: Problem, options: Iterable[Settings]) -> list[Candidate]:
        candidates: dict[str, Candidate] = {}
        for settings in options:
            plan = compile_problem(problem, settings).plan
            if plan.kernels:
                candidates.setdefault(plan.key, Candidate(plan, self.name, settings.to_json()))
        return list(candidates.values())


def _changes(problem: Problem, settings: Settings, compiled: Compiled) -> Iterator[Settings]:
    """One choice of fusion at a time, and one knob of one kernel, the heaviest kernel first."""
    for choice in compiled.choices:
        yield Settings(settings.recipe, tuple(sorted({*settings.against} ^ {choice})))
    points = {kernel.name: volume(kernel.nest.axes).typical for kernel in _at_each_call(problem, compiled)}
    for kernel in sorted(compiled.kernels, key=lambda kernel: -points.get(kernel.name, 0)):
        if points.get(kernel.name, 0) >= NEGLIGIBLE * max(points.values(), default=1):
            for schedule in model_of(problem.device).neighbours(kernel.nest, kernel.program.schedule):
                yield replace(settings, schedules={**settings.schedules, kernel.name: schedule})


def _at_each_call(problem: Problem, compiled: Compiled) -> Iterator[Scheduled]:
    """The kernels that read more than frozen weights."""
    fixed = set(problem.reference.weights if problem.frozen else ())
    for kernel in compiled.kernels:
        if problem.frozen and all(buffer.name in fixed for buffer in kernel.program.nest.reads):
            fixed.update(buffer.name for buffer in kernel.program.nest.writes)
        else:
            yield kernel
