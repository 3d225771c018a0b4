"""One graph of a recipe, ready to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from burnish.core.device import Device
from burnish.runtime import Executable
from burnish.runtime.internals import is_autocasting, without_autocast
from burnish.runtime.recipe import Graph
from burnish.runtime.shelf import Shelf


class Runner:
    """A plan spells out the casts that autocast made while it was traced, so it runs with autocast off."""

    def __init__(
        self,
        graph: Graph,
        device: Device,
        frozen_weights: Sequence[Tensor] | None,
        shelf: Shelf | None = None,
        proven: bool = False,
        consuming: bool = False,
    ) -> None:
        """If the graph has a variant, the last of a call's inputs is its sizes. A recipe's graph is `proven`.

        A `consuming` one is called with a list, which it may empty.
        """
        self._is_consuming = consuming and not graph.cuda_graph
        way: dict[str, Any] = {"takes_sizes": graph.variant is not None, "shelf": shelf, "frugal": graph.frugal}
        way |= {"proven": proven, "consuming": self._is_consuming}
        with without_autocast():
            self._run = Executable(graph.plan, device, frozen_weights, graph.cuda_graph, **way).run

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        inputs = (inputs,) if self._is_consuming else inputs
        if is_autocasting():
            with without_autocast():
                return self._run(*inputs)
        return self._run(*inputs)


def divide(graph: Graph, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The weights among all of a plan's inputs, and the rest."""
    named = dict(zip(graph.plan.inputs, inputs, strict=True))
    return [named.pop(name) for name in graph.plan.weights], list(named.values())
