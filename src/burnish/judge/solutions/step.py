"""A call with its backward pass. The incoming gradients are arguments, so they are drawn and watched like the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from burnish.judge import gradients, memory, outcome
from burnish.judge.reference import Function, weights_of

INCOMING = "the incoming gradient of "


@dataclass(frozen=True)
class TrainingStep:
    """`run` takes a function, its `args` and `kwargs`, and the incoming gradients. Their tensors must be private."""

    inputs: tuple[str, ...]  # the arguments that are differentiated
    weights: Mapping[str, Tensor | str | None]  # by the reference's names; a text is a solution's own name for one
    idle: frozenset[str] = frozenset()  # eager has no gradient of these, so None and zeros are alike

    def bound_to(self, model: Function) -> TrainingStep:
        """With the model's present tensors in place of its names for them."""
        held = weights_of(model, with_unsaved=True)
        found = {name: held.get(one) if isinstance(one, str) else one for name, one in self.weights.items()}
        return replace(self, weights=found)

    def run(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        incoming: Mapping[str, Tensor],
        meanwhile: Sequence[Any] = (),
    ) -> outcome.Named:
        """`meanwhile` has the `args` and `kwargs` of another forward pass, to come before this one goes back."""
        sources = self.sources(args, kwargs)
        returned = gradients.recorded(function, args, kwargs)
        if meanwhile:
            self.sources(*meanwhile)
            with suppress(Exception):  # they may lie outside its domain
                gradients.recorded(function, *meanwhile)
        starts = [
            (result, _fitted(incoming[INCOMING + path], result))
            for path, result in gradients.roots(returned).items()
            if INCOMING + path in incoming
        ]
        with torch.autograd.set_multithreading_enabled(False):  # the probes and the profiler watch this thread
            found = gradients.propagated(starts, sources)
        for name in self.idle:
            if found[name] is None and (source := sources[name]) is not None:
                found[name] = torch.zeros_like(source)
        return gradients.named(returned, found)

    def sources(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor | None]:
        """What is differentiated. The arguments among that need gradients from now on."""
        given = gradients.arguments(args, kwargs)
        found: dict[str, Tensor | None] = {name: given[name].requires_grad_() for name in self.inputs}
        return found | {name: one if isinstance(one, Tensor) else None for name, one in self.weights.items()}


def strided(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A step's arguments, with the same incoming gradients in another layout."""
    *rest, incoming = arguments
    return *rest, {name: memory.strided(tensor) for name, tensor in incoming.items()}


def reversed_copy(tensor: Tensor) -> Tensor:
    """Floats change places, so they stay within their bounds."""
    dims = range(tensor.ndim) if tensor.is_floating_point() and tensor.itemsize > 1 else ()
    memory.fill(twin := memory.blank(tensor), tensor.detach().flip(list(dims)))
    return twin


def _fitted(incoming: Tensor, result: Tensor) -> Tensor:
    """A result's shape may depend on the data, or be wrong."""
    if incoming.shape == result.shape:
        return incoming
    if not incoming.numel():
        return torch.ones_like(result)
    return incoming.flatten().repeat(-(-result.numel() // incoming.numel()))[: result.numel()].view(result.shape)
