"""The random numbers of noisy runs, and the ways in which they are added to a float64 tensor, in place."""

from __future__ import annotations

import random
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from burnish import runtime
from burnish.core.device import Device
from burnish.judge.operators import working

_OFFSETS = 1 << 16
_WORTH_A_KERNEL = 1 << 23  # elements, for which it spares more than compiling it takes


class Noise:
    """Signed, from a half to one and a half: noise that is never near zero is never lucky.

    Drawing costs more than most operators, so all take their noise from one pool, each at an offset of its own.
    """

    def __init__(self) -> None:
        self._pools: dict[torch.device, Tensor] = {}

    def like(self, tensor: Tensor, dice: random.Random) -> Tensor:
        pool = self._pools.get(tensor.device)
        while pool is None or len(pool) < tensor.numel() + _OFFSETS:
            pool = self._pools[tensor.device] = _grown(pool, tensor.device)
        start = 4 * dice.randrange(_OFFSETS // 4)  # aligned for vector loads
        return pool[start : start + tensor.numel()].view(tensor.shape)


def add(tensor: Tensor, noise: Tensor, gain: float, error: Tensor) -> Tensor:
    return tensor.addcmul_(error.nan_to_num_(0.0, 0.0, 0.0), noise, value=gain)


def add_rounding(tensor: Tensor, noise: Tensor, gain: float, dtype: torch.dtype) -> None:
    """In units of its size. A value that `dtype` holds exactly was computed exactly, by any kernel."""
    if (kernels := kernels_for(tensor)) and dtype in kernels.TYPES:
        kernels.add_rounding(tensor, noise, gain, dtype)
        return
    is_rounded = tensor != (0 if dtype == torch.float64 else tensor.to(dtype))
    error = tensor.to(working(dtype), copy=True).abs_()
    error.clamp_(torch.finfo(dtype).tiny, torch.finfo(error.dtype).max).mul_(is_rounded)
    tensor.addcmul_(error, noise, value=gain)


def add_relative(tensor: Tensor, noise: Tensor, gain: float, share: float, flushed: float = 0.0) -> None:
    """A `share` of its size, and all of it up to what may be `flushed` to zero."""
    if kernels := kernels_for(tensor):
        kernels.add_relative(tensor, noise, gain, share, flushed)
    else:
        size = tensor.abs()
        add(tensor, noise, gain, size.clamp(max=flushed).add_(size, alpha=share))


def add_summing(tensor: Tensor, noise: Tensor, gain: float, squares: Tensor, share: float, of_terms: float) -> None:
    """To sums whose terms have these `squares`: a `share` of the partial sums' size, and another `of_terms` alone."""
    if (kernels := kernels_for(tensor)) and squares.stride() == tensor.stride():
        kernels.add_summing(tensor, noise, gain, squares, share, of_terms)
    else:
        spread = squares.sqrt_()  # the size of a sum of these terms with random signs
        error = torch.hypot(spread, tensor).mul_(share)
        add(tensor, noise, gain, error.add_(spread, alpha=of_terms) if of_terms else error)


def kernels_for(tensor: Tensor) -> ModuleType | None:
    """For a large one without gaps, on a GPU. There these passes would be most of a check's time."""
    if not tensor.is_cuda or tensor.numel() < _WORTH_A_KERNEL or tensor.dtype != torch.float64:
        return None
    is_dense = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
    can_build = not runtime.missing_toolchain(Device.of(str(tensor.device)))
    return import_module("burnish.judge.noise_kernels") if is_dense and can_build else None


def _grown(pool: Tensor | None, device: torch.device) -> Tensor:
    """What is there stays, so that two runs with the same dice get the same noise."""
    count = 2 * _OFFSETS if pool is None else len(pool) - _OFFSETS
    more = torch.empty(count, dtype=torch.float32, device=device)
    more.uniform_(-1, 1, generator=torch.Generator(device).manual_seed(count + (pool is None)))
    more.add_(more.sign(), alpha=0.5)
    return more if pool is None else torch.cat([pool, more])
