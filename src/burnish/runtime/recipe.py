"""All that was decided for a model, as data. With the model itself, it is enough to make the faster one again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from burnish.core.device import Device
from burnish.core.likeness import Likeness
from burnish.core.plan import Kernel, Plan
from burnish.core.precision import Precision
from burnish.core.sizes import Variant
from burnish.core.tree import Tree
from burnish.runtime.guards import Contract


@dataclass(frozen=True)
class Export:
    """How the one plan of an exported model meets the model, and its caller."""

    held: tuple[tuple[str, ...], ...]  # for each input after the arguments' tensors, its paths in the model
    results: Tree
    fingerprint: str  # a model with the same one need not be traced to know that it has this plan


@dataclass(frozen=True)
class Graph:
    """What runs in place of a captured plan. Where sizes vary there is one for each bucket."""

    plan: Plan
    cuda_graph: bool = False
    variant: Variant | None = field(default=None, metadata={"sparse": True})  # the sizes for which it is right
    export: Export | None = field(default=None, metadata={"sparse": True})  # its variant's, in place of the recipe's
    frugal: bool = field(default=False, metadata={"sparse": True})  # it runs without an arena, for a lower peak


@dataclass(frozen=True)
class ResultAxes:
    batch: int
    lengths: tuple[int, ...]
    order: tuple[int, ...]  # of all its dimensions in memory


@dataclass(frozen=True)
class Skipping:
    """How padded tokens are skipped."""

    mask: int  # its position among the arguments' tensors
    marks_padding: bool  # by being nonzero there; otherwise it marks the real tokens
    results: tuple[ResultAxes, ...]
    call_tokens: float = 0.0  # as many as could be computed in the time that one more call costs


@dataclass(frozen=True)
class Baseline:
    """A way to call `torch.compile`, or the model itself."""

    mode: Literal["eager", "default", "reduce-overhead", "max-autotune"] = "default"
    freezing: bool = False
    autocast: bool = False  # to bfloat16, with the results cast back
    skips_padding: bool = field(default=False, metadata={"sparse": True})

    @property
    def name(self) -> str:
        way = {"eager": "eager", "default": "torch.compile"}.get(self.mode, f"torch.compile {self.mode}")
        return way + " freezing" * self.freezing + " autocast" * self.autocast + " unpadded" * self.skips_padding


@dataclass(frozen=True)
class Recipe:
    """With graphs, Burnish's plans run: exported, or else under Dynamo. With none, the baseline does, or else eager."""

    device: Device
    frozen: bool
    on_miss: str
    contract: Contract
    outline: dict[str, str]  # the model's layers and parameters
    graphs: dict[str, Graph] = field(default_factory=dict)  # by the key of the captured plan
    obstacles: tuple[str, ...] = ()  # for each of Dynamo's graphs that has no plan, why
    export: Export | None = None
    baseline: Baseline | None = None
    granted: Precision = field(default_factory=Precision)  # what the user asked for by name
    skipping: Skipping | None = field(default=None, metadata={"sparse": True})
    values: tuple[Likeness, ...] = field(default=(), metadata={"sparse": True})  # of the example's tensors
    own_floats: bool = field(default=False, metadata={"sparse": True})  # those among them are the model's state

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(kernel for graph in self.graphs.values() for kernel in graph.plan.kernels))
