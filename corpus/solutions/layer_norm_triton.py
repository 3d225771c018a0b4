"""Two passes over rows that are held in registers."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def layer_norm(x, weight, bias, y, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * columns + column, inside, other=0.0)
    mean = tl.sum(values, 1)[:, None] / columns
    centred = tl.where(inside, values - mean, 0.0)
    variance = tl.sum(centred * centred, 1)[:, None] / columns
    scaled = centred * tl.rsqrt(variance + 1e-5) * tl.load(weight + column, column < columns)
    tl.store(y + row * columns + column, scaled + tl.load(bias + column, column < columns), inside)


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.LayerNorm(columns)

    def forward(self, x):
        x = x.contiguous()
        y, tile = torch.empty_like(x), (16, triton.next_power_of_2(x.shape[1]))
        layer_norm[(triton.cdiv(len(x), 16),)](x, self.norm.weight, self.norm.bias, y, *x.shape, *tile)
        return y
