"""A cache of keys and values that has a fixed size, and whose whole state is the tensors that it is given."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

from burnish.core.errors import BurnishError, first_line
from burnish.decode import coding

CACHE_NAMES = ("cache", "past_key_values")  # the newer first
_ALIGNMENT = 64  # slots, so that no kernel needs a mask at the end, and PyTorch's attention no padded copy of one


class FixedLayer(CacheLayerMixin):
    """A sliding window is left to the model's mask, so its layer is as long as the others."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, first: Tensor, slots: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._first, self._slots = first, slots

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self._slots, keys), self.values.index_copy_(2, self._slots, values)

    def get_seq_length(self) -> Tensor:
        return self._first

    def get_mask_sizes(self, _: Any) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])

    def lazy_initialization(self, *_: Any) -> None:
        """It was given its tensors."""


class CodedLayer(FixedLayer):
    """It hands out all that it holds at full size. The compiler makes that a part of attention's loads."""

    def __init__(self, tensors: Sequence[Tensor], first: Tensor, slots: Tensor, kind: str) -> None:
        super().__init__(tensors[0], tensors[2], first, slots)
        self._tensors, self._kind = tensors, kind

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for held, new in zip(self._tensors, coded([keys, values], self._kind), strict=True):
            held.index_copy_(2, self._slots, new)
        key_codes, key_scales, value_codes, value_scales = self._tensors
        return coding.decoded(key_codes, key_scales, self._kind), coding.decoded(value_codes, value_scales, self._kind)


def cache_over(tensors: Sequence[Tensor], first: Tensor, slots: Tensor, kind: str | None = None) -> Cache:
    """`tensors` are each layer's keys and then its values. New ones go to `slots`, which count up from `first`."""
    if kind:
        return Cache([CodedLayer(tensors[at : at + 4], first, slots, kind) for at in range(0, len(tensors), 4)])
    return Cache([FixedLayer(*pair, first, slots) for pair in zip(tensors[::2], tensors[1::2], strict=True)])


def coded(tensors: Sequence[Tensor], kind: str | None) -> list[Tensor]:
    """As a cache of that kind holds them: the codes of each, and then its scales."""
    return [part for each in tensors for part in coding.encoded(each, kind)] if kind else list(tensors)


def cache_name(lm: Any) -> str:
    """What the model's `forward` calls it."""
    parameters = inspect.signature(lm.forward).parameters
    if (name := next((name for name in CACHE_NAMES if name in parameters), None)) is None:
        raise BurnishError(f"{type(lm).__name__} takes no cache of keys and values, which decoding needs.")
    return name


def one_token(lm: Any) -> list[Tensor]:
    """The keys and values of each layer, as the model itself keeps them."""
    return [tensor for layer in _own_layers(lm) for tensor in (layer.keys, layer.values)]


def windows(lm: Any) -> list[int | None]:
    """For each of those, the most tokens that its layer sees."""
    return [getattr(layer, "sliding_window", None) for layer in _own_layers(lm) for _ in range(2)]


def _own_layers(lm: Any) -> list[Any]:
    name = cache_name(lm)
    try:
        with torch.no_grad():
            results = lm(input_ids=torch.zeros((1, 1), dtype=torch.int64, device=lm.device), use_cache=True)
    except Exception as error:
        raise BurnishError(f"The model fails on one token with {first_line(error)}.") from error
    layers = getattr(results.get(name), "layers", None) or [results.get(name)]
    for layer in layers:
        is_plain = isinstance(layer, DynamicLayer) and layer.keys is not None and layer.keys.shape[::2] == (1, 1)
        if not is_plain or sum(isinstance(value, Tensor) and value.ndim > 0 for value in vars(layer).values()) > 2:
            raise BurnishError(
                f"{type(lm).__name__} keeps other state than keys and values, in a {type(layer).__name__}. "
                "Burnish cannot decode with that."
            )
    return layers


def allocate(like: Sequence[Tensor], rows: int, length: int) -> list[Tensor]:
    """Zeros: a hidden slot has no weight, but a NaN there would still reach the result."""
    capacity = length + -length % _ALIGNMENT
    return [each.new_zeros((rows, each.shape[1], capacity, each.shape[3])) for each in like]
