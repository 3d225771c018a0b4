"""Algebra on a plan of PyTorch calls. Each rule is exact over the reals, and applies where it saves work."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch

from burnish.compiler.keyed import Keyed, keyed
from burnish.compiler.rewrite.cost import cost
from burnish.compiler.rewrite.extremes import moved_extremes
from burnish.compiler.rewrite.graph import Graph, Value, in_order
from burnish.compiler.rewrite.needless import dropped, merged_pools
from burnish.compiler.rewrite.partners import partners
from burnish.compiler.rewrite.products import folded, merged_siblings, reordered
from burnish.compiler.rewrite.sums import moved_sums
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem

__all__ = ["CLEARLY_LESS", "RULES", "Rewritten", "partners", "rewritten"]

CLEARLY_LESS = 0.95  # of the work

# A rule that rounds in other places than the model does would cost a 16-bit type too much, in bits or in range.
_FLOAT32 = (torch.float32,)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Rule:
    offers: Callable[[Value], Iterator[Value | Mapping[Value, Value]]]  # what is equal to a value, but for its shape
    dtypes: tuple[torch.dtype, ...]


RULES = {
    "drop": Rule(dropped, _FLOATS),
    "fold": Rule(folded, _FLOAT32),
    "pools": Rule(merged_pools, _FLOAT32),
    "sums": Rule(moved_sums, _FLOAT32),
    "extremes": Rule(moved_extremes, _FLOATS),
    "chains": Rule(reordered, _FLOAT32),
    "siblings": Rule(merged_siblings, _FLOATS),
}


@dataclass(frozen=True)
class Rewritten:
    plan: Plan  # of PyTorch calls, with the reference's inputs and outputs
    rules: tuple[str, ...] = ()  # those that applied. Allowing just these gives the same plan.
    work: float = 0.0  # by a rough count
    work_before: float = 0.0

    @property
    def clearly_saves(self) -> bool:
        return self.work < CLEARLY_LESS * self.work_before

    @property
    def joins(self) -> bool:
        """Whether a rule needed several products."""
        return "chains" in self.rules or "siblings" in self.rules


def rewritten(problem: Problem, rules: Collection[str] = tuple(RULES)) -> Rewritten:
    return _rewritten(keyed(problem), tuple(name for name in RULES if name in rules))


@lru_cache(256)
def _rewritten(question: Keyed[Problem], rules: tuple[str, ...]) -> Rewritten:
    problem, applied = question.value, set()
    if not rules or not _is_plain(problem.reference):
        return Rewritten(problem.reference)
    try:
        graph = Graph(problem)
        before = cost(graph.outputs)
        while step := _best_step(graph, rules):
            applied.add(step[0])
            graph.outputs = step[1]
        used = tuple(name for name in rules if name in applied)
        return Rewritten(graph.to_plan() if used else problem.reference, used, cost(graph.outputs), before)
    except Exception as error:  # a fault in one rule costs the rewrites, and not the region
        warnings.warn(f"Burnish failed to rewrite a region, and compiles it as it is: {error!r}", RuntimeWarning, 1)
        return Rewritten(problem.reference)


def _best_step(graph: Graph, rules: tuple[str, ...]) -> tuple[str, tuple[Value, ...]] | None:
    """The rule that saves most anywhere, and the outputs after it. Each step saves something, so steps end."""
    best, least = None, cost(graph.outputs) - 1e-3
    for value in in_order(graph.outputs):
        for name in rules if value.kind and not (value.is_constant and graph.problem.frozen) else ():
            for offer in RULES[name].offers(value) if value.spec.dtype in RULES[name].dtypes else ():
                outputs = graph.with_change({value: offer.reshaped(value.shape)} if isinstance(offer, Value) else offer)
                if (work := cost(outputs)) < least:
                    best, least = (name, outputs), work
    return best


def _is_plain(plan: Plan) -> bool:
    """Whether all sizes are known, and no call minds how its operands are laid out or when it runs."""
    if plan.symbols or not plan.specs.keys() >= set(plan.names()):
        return False
    if not all(isinstance(call, Call) and not call.has_effects and "as_strided" not in call.op for call in plan.steps):
        return False
    return all(0 not in plan.specs[name].shape for step in plan.steps for name in (*step.reads, step.writes[0]))
