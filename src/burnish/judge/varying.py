"""Trials of plans whose sizes vary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from burnish.core.plan import Plan
from burnish.core.problem import Problem
from burnish.core.sizes import Sizes, pinned
from burnish.core.verdict import Timing, Verdict
from burnish.judge.trial import Judge

Elsewhere = Sequence[tuple[Sizes, tuple[Tensor, ...]]]  # other sizes than the typical ones, each with inputs


class VaryingTrial:
    """Times at the typical sizes, and checks at the others too. At each, the same kernels are given those numbers."""

    def __init__(self, judge: Judge, problem: Problem, inputs: Sequence[Tensor], elsewhere: Elsewhere) -> None:
        self._judge, self._problem, self._elsewhere = judge, problem, elsewhere
        self._typical = judge.trial(replace(problem, reference=pinned(problem.reference)), inputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._typical.close()

    def time(self, plans: Sequence[Plan], seconds: float, drops_losers: bool = False) -> list[Timing | Verdict]:
        return self._typical.time(list(map(pinned, plans)), seconds, drops_losers)

    def check(self, plan: Plan) -> Verdict:
        typical = self._typical.check(pinned(plan))
        for sizes, inputs in self._elsewhere if typical.passed else ():
            problem = replace(self._problem, reference=pinned(self._problem.reference, sizes))
            with self._judge.trial(problem, inputs) as trial:
                verdict = trial.check(pinned(plan, sizes))
            if verdict.status == "rejected":
                return replace(verdict, reason=f"It fails at other sizes than it was tuned for. {verdict.reason}")
            if not verdict.passed:
                return verdict
        return typical
