"""Operators that PyTorch runs as a whole, and that the compiler spells in others. Each races its spelling."""

from __future__ import annotations

from collections.abc import Collection

from burnish.compiler import recurrent_layers, recurrent_loops
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem


def has_spelling(call: Call, plan: Plan, used: Collection[str]) -> bool:
    """Such a call makes a region with no other product."""
    return recurrent_layers.has_spelling(call, plan, used)


def spelled(problem: Problem, rules: Collection[str] = ()) -> Plan | None:
    """With the region's one such call or its unrolled loop spelled out. None if it has neither."""
    return recurrent_layers.spelled(problem, rules) or recurrent_loops.spelled(problem)


def forms(problem: Problem) -> list[tuple[str, ...]]:
    """The sets of rules that choose among its spellings, the likeliest first. Empty if it has none."""
    return [()] if recurrent_loops.spelled(problem) else recurrent_layers.forms(problem)
