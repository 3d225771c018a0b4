"""Runs a graph of Dynamo's that records gradients. It is optimised for each of its shapes in turn."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from burnish import pipeline
from burnish.backend.graph import Graph
from burnish.backend.settings import Settings
from burnish.runtime.optimized import Optimized


class Trained:
    """A live plan serves any weights. Each call lends it the caller's own, for their gradients to reach them."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], settings: Settings) -> None:
        weights = graph.weights(inputs)
        self._weights, self._arguments = {f"weight_{at}": at for at in weights}, graph.arguments(weights)
        example = [_cut_off(inputs[at]) for at in self._arguments]
        self.fast: Optimized = pipeline.run(graph.model(inputs, weights), example, None, settings.training_options)
        self._lending = threading.Lock()

    def __call__(self, inputs: Sequence[Any]) -> Any:
        weights = {name: inputs[at] for name, at in self._weights.items()}
        with self._lending:
            return torch.func.functional_call(
                self.fast, weights, tuple([inputs[at] for at in self._arguments]), tie_weights=False
            )


def _cut_off(value: Any) -> Any:
    """From the caller's graph, whose hooks must not hear of the search."""
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
