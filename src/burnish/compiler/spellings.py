"""Operators that PyTorch runs as a whole, and that the compiler spells in others. Each races its spelling."""

from __future__ import annotations

from collections.abc import Collection

from burnish.compiler import attention
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem


def has_spelling(call: Call, plan: Plan, used: Collection[str]) -> bool:
    """Such a call makes a region with no other product."""
    return attention.has_spelling(call, plan, used)


def spelled(problem: Problem, rules: Collection[str] = ()) -> Plan | None:
    """The region's plan with its one such call spelled out, or None if it has none."""
    return attention.spelled(problem)
