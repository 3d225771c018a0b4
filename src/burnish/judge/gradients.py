"""A forward and a backward pass as one function, whose gradients are then judged like any other result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.judge import internals, outcome

_SEED = 2000


@dataclass(frozen=True)
class Backward:
    """Back-propagates fixed random values from the results. No `grad` attribute is touched.

    Gradients are of the `weights` and of the arguments that need them. With `from_loss`, results that are single
    numbers are taken for losses, and if there are any, the others have no part.
    """

    weights: Mapping[str, Tensor]  # by the names under which their gradients are reported
    from_loss: bool = False
    _tangents: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
        """What the function returns, and the gradients as autograd gives them."""
        given = {id(leaf): leaf for _, leaf in outcome.leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        sources = {f"input {index}": tensor for index, tensor in enumerate(given.values())} | dict(self.weights)
        sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
        with torch.enable_grad():
            returned = function(*args, **kwargs)
        results = [(path, leaf) for path, leaf in outcome.leaves(returned) if _needs_gradient(leaf)]
        results = [(path, leaf) for path, leaf in results if self.from_loss and not leaf.ndim] or results
        if not (results and sources):
            return returned, dict.fromkeys(sources)
        roots, tangents = [leaf for _, leaf in results], [self._tangent(*result) for result in results]
        found = torch.autograd.grad(roots, list(sources.values()), tangents, allow_unused=True)
        return returned, dict(zip(sources, found, strict=True))

    def shown(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The same, for the judge. Autograd hides how a gradient lay in memory, so that is made alike."""
        returned, gradients = self.run(function, *args, **kwargs)
        with torch.no_grad():
            dense = {name: each if each is None else _dense(each) for name, each in gradients.items()}
        return {"forward": returned, "gradient": dense}

    def _tangent(self, path: str, result: Tensor) -> Tensor:
        key = path, result.shape, result.dtype, result.device
        if key not in self._tangents:
            with internals.unwatched():
                generator = torch.Generator(result.device).manual_seed(_SEED + sum(path.encode()))
                drawn = torch.randn(result.shape, generator=generator, device=result.device)
                self._tangents[key] = drawn.to(result.dtype)
        return self._tangents[key]


def _needs_gradient(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense().clone(memory_format=torch.contiguous_format)
