"""The forward and backward passes of one graph, as one plan."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from burnish.core.plan import Plan, digest


@dataclass(frozen=True)
class Pass:
    """One way back. A graph that returns a loss among other things has a second, from the loss alone."""

    tangents: dict[int, str]  # the gradients that it is given, by the positions of their results
    gradients: dict[int, str]  # those that it gives, by the positions of their inputs


@dataclass(frozen=True)
class Joint:
    """Its plan takes the `primals` and all tangents, and gives the `results` and all gradients."""

    plan: Plan
    primals: tuple[str, ...]
    results: tuple[str, ...]
    passes: tuple[Pass, ...]  # the one from fewest results first; the last is from all that have gradients
    checkpoints: tuple[frozenset[str], ...] = ()  # the values made inside each of the model's own

    @cached_property
    def key(self) -> str:
        return digest(self.plan.key, self.results, self.passes, [sorted(inside) for inside in self.checkpoints])

    @property
    def keys(self) -> list[str]:
        """Under which a recipe has its forward plan, and then the plan of each pass."""
        return [f"{self.key}-{number}" for number in range(1 + len(self.passes))]

    def following(self, tangents: Iterable[str]) -> set[str]:
        """These, and all that is computed from them."""
        found = set(tangents)
        for step in self.plan.steps:
            if not found.isdisjoint(step.reads):
                found.update(step.writes)
        return found
