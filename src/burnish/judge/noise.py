"""The random numbers of noisy runs."""

from __future__ import annotations

import random

import torch
from torch import Tensor

_OFFSETS = 1 << 16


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


def _grown(pool: Tensor | None, device: torch.device) -> Tensor:
    """What is there stays, so that two runs with the same dice get the same noise."""
    count = 2 * _OFFSETS if pool is None else len(pool) - _OFFSETS
    more = torch.empty(count, dtype=torch.float32, device=device)
    more.uniform_(-1, 1, generator=torch.Generator(device).manual_seed(count + (pool is None)))
    more.add_(more.sign(), alpha=0.5)
    return more if pool is None else torch.cat([pool, more])
