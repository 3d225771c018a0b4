"""Keeps up with a model whose `forward` was replaced."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.export.carried.checks import Unfit, check_inference
from burnish.export.carried.weights import Weight, find_weight, given_for, look_up


class Follower:
    """It prepares a model's weights again when one was loaded, replaced or moved. A write to `.data` leaves no sign.

    `layers` has each submodule's class, parts and plain attributes, which must be as when the model was optimised.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        prepare: Callable[..., Sequence[Any]],
        layers: dict[str, tuple[str, list[str], dict[str, Any]]],
        may_need_gradients: bool,
    ) -> None:
        self._may_need_gradients = may_need_gradients  # the weights, which then get none
        self._weights, self._prepare, self._layers = weights, prepare, layers
        self._known: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()

    def held(self, model: torch.nn.Module) -> Sequence[Any]:
        given = [(weight, tensor) for weight in self._weights for tensor in given_for(weight, [model])]
        for weight, tensor in given:
            if not isinstance(tensor, torch.Tensor):
                raise Unfit(f"The model has no weight {weight.paths[0]}.")
            if not self._may_need_gradients:
                check_inference(tensor, weight.paths[0])
        tensors = [tensor for _, tensor in given]
        if torch.compiler.is_compiling() or any(tensor.is_inference() for tensor in tensors):  # no versions to go by
            return self._prepared(model)
        versions = [tensor._version for weight, tensor in given if not weight.is_written]
        layers = [(type(layer), layer.training) for layer in model.modules()]
        stamp = layers, versions, [tensor.data_ptr() for tensor in tensors]
        if self._known.get(model, [None])[0] != stamp:
            # The weights are kept, so that no others can take their addresses.
            self._known[model] = stamp, self._prepared(model), [tensor.detach() for tensor in tensors]
        return self._known[model][1]

    def _prepared(self, model: torch.nn.Module) -> Sequence[Any]:
        for path, (kind, parts, attributes) in self._layers.items():
            layer = look_up(model, path)
            if path and type(layer).__name__ != kind:
                raise Unfit(f"{path} is a {type(layer).__name__}, and the kernels are for a {kind}.")
            if parts_of(layer) != parts:
                raise Unfit(f"{path or 'The model'} has the parts {parts_of(layer)}, and the kernels are for {parts}.")
            for name, wanted in attributes.items():
                if (found := as_setting(getattr(layer, name, None))) != wanted:
                    hint = " Call eval() or train()." * (name == "training")
                    raise Unfit(f"{path or 'The model'} has {name}={found}, and the kernels are for {wanted}.{hint}")
        return self._prepare(*[find_weight(weight, [model]) for weight in self._weights])


def parts_of(layer: torch.nn.Module) -> list[str]:
    """One more, such as a bias, would be left out of the result."""
    groups: list[Any] = [layer._modules, layer._parameters, layer._buffers]
    return sorted([name for group in groups for name, part in group.items() if part is not None])


def as_setting(value: Any) -> Any:
    """A function, such as an activation, is known by its name."""
    if isinstance(value, list):
        return tuple(value)
    return getattr(value, "__name__", value) if callable(value) else value


def unless_default(name: str, value: Any, default: Any) -> None:
    if type(value) is not type(default) or value != default:
        raise Unfit(f"Argument {name} must be left at {default!r}, as it was when the model was optimised.")
