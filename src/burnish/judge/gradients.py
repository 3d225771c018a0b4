"""A forward and a backward pass as one function, whose gradients are then judged like any other result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.judge import internals, outcome

Gradients = dict[str, Tensor | None]

_SEED = 2000


@dataclass(frozen=True)
class Backward:
    """Back-propagates fixed random values from the results. No `grad` attribute is touched.

    Gradients are of the `weights` and of the arguments that need them. With `from_loss`, results that are single
    numbers are taken for losses, and if there are any, the others have no part. With `from_first`, only the first has.
    """

    weights: Mapping[str, Tensor]  # by the names under which their gradients are reported
    from_loss: bool = False
    from_first: bool = False
    _tangents: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Gradients]:
        """What the function returns, and the gradients as autograd gives them."""
        sources = arguments(args, kwargs) | dict(self.weights)
        sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
        returned = recorded(function, args, kwargs)
        results = roots(returned)
        results = {path: leaf for path, leaf in results.items() if self.from_loss and not leaf.ndim} or results
        chosen = [*results.items()][: 1 if self.from_first else None]
        return returned, propagated([(leaf, self._tangent(path, leaf)) for path, leaf in chosen], sources)

    def shown(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The same, for the judge."""
        self._tangents.clear()  # another function may have written to them
        return named(*self.run(function, *args, **kwargs))

    def _tangent(self, path: str, result: Tensor) -> Tensor:
        key = path, result.shape, result.dtype, result.device
        if key not in self._tangents:
            self._tangents[key] = tangent(path, result)
        return self._tangents[key]


def arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each tensor once, by what messages call it."""
    given = {id(leaf): leaf for _, leaf in outcome.leaves((args, kwargs)) if isinstance(leaf, Tensor)}
    return {f"input {index}": tensor for index, tensor in enumerate(given.values())}


def recorded(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    torch.clear_autocast_cache()  # a cast that it kept would be of old values, and perhaps cut off from autograd
    with torch.enable_grad():
        returned = function(*args, **kwargs)
    torch.clear_autocast_cache()  # as when a training loop leaves its `with` block
    return returned


def roots(returned: Any) -> dict[str, Tensor]:
    """The results from which a backward pass can start."""
    leaves = outcome.leaves(returned, "output")
    return {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad}


def tangent(path: str, result: Tensor) -> Tensor:
    """An incoming gradient: always the same for the same result, and drawn by a private generator."""
    with internals.unwatched():
        generator = torch.Generator(result.device).manual_seed(_SEED + sum(path.encode()))
        dtype = torch.complex64 if result.is_complex() else torch.float32
        return torch.randn(result.shape, generator=generator, dtype=dtype, device=result.device).to(result.dtype)


def propagated(starts: Sequence[tuple[Tensor, Tensor]], sources: Mapping[str, Tensor | None]) -> Gradients:
    """From results with their incoming gradients. As in a training loop, autocast has ended with the forward pass."""
    found: Gradients = dict.fromkeys(sources)
    wanted = {name: source for name, source in sources.items() if source is not None and source.requires_grad}
    if starts and wanted:
        results, incoming = zip(*starts, strict=True)
        with internals.without_autocast():
            gradients = torch.autograd.grad(results, list(wanted.values()), incoming, allow_unused=True)
        found |= zip(wanted, gradients, strict=True)
    return found


def named(returned: Any, gradients: Gradients) -> outcome.Named:
    return outcome.Named({"output": returned} | {outcome.GRADIENT + name: each for name, each in gradients.items()})
