"""What is to be made faster, and the offers to do so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from burnish.core.device import Device
from burnish.core.plan import Plan, digest
from burnish.core.precision import Precision


@dataclass(frozen=True)
class Problem:
    """A plan of PyTorch calls with no side effects, whose outputs are all fresh memory."""

    reference: Plan
    device: Device
    frozen: bool = False
    precision: Precision = field(default_factory=Precision)

    @cached_property
    def key(self) -> str:
        return digest(self.reference.key, replace(self.device, index=0), self.frozen, self.precision)


@dataclass(frozen=True)
class Candidate:
    """A plan with the reference's inputs, weights and outputs, by name and by spec."""

    plan: Plan
    proposer: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON; the proposer's own account of this plan
    parent: str = field(default="", compare=False, metadata={"sparse": True})  # the key of the plan that it varies


class Proposer(Protocol):
    name: str

    def propose(self, problem: Problem) -> Sequence[Candidate]:
        """Starting points, the best guess first. Empty when it has nothing to offer."""

    def neighbours(self, problem: Problem, candidate: Candidate) -> Sequence[Candidate]:
        """Small changes to one of its own candidates, the most promising first."""


@dataclass(frozen=True)
class Region:
    """A place in a graph that one problem's answer can fill. Equal regions have equal references."""

    reference: Plan  # canonical
    reads: tuple[str, ...]  # the graph's names for the reference's inputs
    writes: tuple[str, ...]  # and for its outputs
