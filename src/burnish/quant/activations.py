"""Products in eight bits, for many rows. Each row of either side has a scale, and the library's kernel multiplies."""

from __future__ import annotations

import torch
from torch import Tensor

from burnish.quant import internals

FEWEST_ROWS = 32  # below that, reading the weights takes longer than multiplying
ALIGNMENT = 16  # of a matrix's sides, for tensor cores
_FLOAT8 = torch.float8_e4m3fn
_TINY = torch.finfo(torch.float32).tiny


def product(x: Tensor, matrix: Tensor, peaks: Tensor, kind: str) -> Tensor:
    """`x @ matrix.T` in float32. `peaks` are the largest magnitudes in the matrix's rows."""
    (left, steps), (right, other_steps) = _narrowed(x, x.abs().amax(1), kind), _narrowed(matrix, peaks, kind)
    sums = internals.int8_product(left, right.T).float() if kind == "int8" else internals.float8_product(left, right.T)
    return sums * steps * other_steps.T


def _narrowed(x: Tensor, peaks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """A row with NaN or infinity gives NaN, through its step."""
    top = 127 if kind == "int8" else torch.finfo(_FLOAT8).max
    steps = peaks.float()[:, None] / top
    ratios = (x.float() / steps.clamp(min=_TINY)).nan_to_num(0).clamp(-top, top)
    return ratios.round().to(torch.int8) if kind == "int8" else ratios.to(_FLOAT8), steps
