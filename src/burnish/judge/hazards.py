"""Values that bring out faults. Each hazard turns standard normal noise into them, in place."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

Hazard = Callable[[Tensor, Generator], object]


def reach(tensor: Tensor) -> float:
    """The share of the hazards' range of exponents that a dtype has room for."""
    return 0.25 if tensor.dtype == torch.float16 else 1.0


def powers_of_two(shape: tuple[int, ...], span: float, like: Tensor, generator: Generator) -> Tensor:
    exponents = torch.empty(shape, dtype=torch.float32, device=like.device).uniform_(-span, span, generator=generator)
    return (exponents * reach(like)).round_().exp2_().to(like.dtype)


def signed(tensor: Tensor, generator: Generator) -> None:
    """Noise as it is."""


def tiny(tensor: Tensor, generator: Generator) -> None:
    """A variance far below any epsilon."""
    tensor.mul_(2.0 ** (-13 * reach(tensor)))


def huge(tensor: Tensor, generator: Generator) -> None:
    """Beyond where exp overflows."""
    tensor.mul_(2.0 ** (10 * reach(tensor)))


def above(tensor: Tensor, generator: Generator) -> None:
    tensor.add_(_offset(tensor))


def below(tensor: Tensor, generator: Generator) -> None:
    tensor.sub_(_offset(tensor))


def heavy(tensor: Tensor, generator: Generator) -> None:
    tensor.mul_(1 + 1.5 * reach(tensor) ** 2).sinh_()


def rows(tensor: Tensor, generator: Generator) -> None:
    shape = (*tensor.shape[:-1], 1) if tensor.ndim > 1 else tuple(tensor.shape)
    tensor.mul_(powers_of_two(shape, 20, tensor, generator))


def ties(tensor: Tensor, generator: Generator) -> None:
    """With a line of zeros along each dimension, as padding and ReLUs leave. In one half, zero is the greatest."""
    tensor.clamp_(-2, 2).round_().add_(0.0)  # the sum turns -0.0 into 0.0
    if tensor.numel() > 1:
        tensor.squeeze().tensor_split(2)[1].sub_(2)
    for dim, size in enumerate(tensor.shape):
        if size > 2:
            tensor.select(dim, 1).zero_()


def nans(tensor: Tensor, generator: Generator) -> None:
    """One at the very end, where a tail is handled, and one anywhere."""
    if tensor.numel():
        tensor[_anywhere(tensor, generator)] = tensor[(-1,) * tensor.ndim] = math.nan


def lone_nan(tensor: Tensor, generator: Generator) -> None:
    """After a product, two may reach every partial result, and hide a last stage that drops them."""
    if tensor.numel():
        tensor[(0,) * tensor.ndim] = math.nan


def infinities(tensor: Tensor, generator: Generator) -> None:
    """Minus infinity at the very start, where a running maximum has seen nothing else, and plus infinity anywhere."""
    if tensor.numel():
        tensor[_anywhere(tensor, generator)] = math.inf
        tensor[(0,) * tensor.ndim] = -math.inf


WITH_NAN = (nans, lone_nan)
BANDS: tuple[Hazard, ...] = (signed, tiny, huge, above, below, heavy, rows, ties)


def banded(tensor: Tensor, generator: Generator) -> None:
    """Several hazards in one draw, each in a band of rows."""
    for hazard, band in zip(BANDS, tensor.tensor_split(len(BANDS)), strict=True) if tensor.ndim else ():
        hazard(band, generator)


def one_band(tensor: Tensor, generator: Generator) -> None:
    if tensor.ndim:
        huge(tensor.tensor_split(len(BANDS))[BANDS.index(huge)], generator)


def _anywhere(tensor: Tensor, generator: Generator) -> tuple[int, ...]:
    """But not in line with the first element."""
    picks = (
        torch.randint(min(1, size - 1), size, (), generator=generator, device=tensor.device) for size in tensor.shape
    )
    return tuple(map(int, picks))


def _offset(tensor: Tensor) -> float:
    """Far from zero, yet near enough for the dtype to hold the noise."""
    return 1000.0 if tensor.itemsize > 2 else 12.0
