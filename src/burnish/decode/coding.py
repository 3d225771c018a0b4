"""Keys and values in eight or four bits, with a scale for each group of a head's elements."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from burnish.core.codes import INTEGER
from burnish.core.errors import BurnishError

BITS = {"int8": 8, "int4": 4}
GROUP = 32


def encoded(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Bytes and scales. A NaN lives on in its scale."""
    if x.shape[-1] % 2:
        raise BurnishError(f"A head has {x.shape[-1]} elements, and `kv_cache` needs an even number.")
    top = (1 << BITS[kind] - 1) - 1
    groups = x.unflatten(-1, (-1, math.gcd(x.shape[-1], GROUP))).float()
    scales = (groups.abs().amax(-1) / top).to(x.dtype)
    codes = (groups / scales[..., None].float()).nan_to_num(0).round().clamp(-top, top) + (top + 1)
    if BITS[kind] == 4:
        low, high = codes.chunk(2, -1)
        codes = low + 16 * high
    return codes.to(torch.uint8).flatten(-2), scales


def decoded(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    groups = codes.unflatten(-1, (scales.shape[-1], -1))
    levels = torch.ops.burnish.levels(groups, None, codes, BITS[kind], INTEGER, scales.dtype)
    return (levels * scales[..., None]).flatten(-2)
