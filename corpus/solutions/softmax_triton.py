"""Several whole rows to a program."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def softmax(x, y, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * columns + column, inside, other=float("-inf"))
    powers = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(y + row * columns + column, powers / tl.sum(powers, 1)[:, None], inside)


class ModelNew(nn.Module):
    def forward(self, x):
        rows, columns = x.shape
        y = x.new_empty(rows, columns)
        softmax[(triton.cdiv(rows, 16),)](x.contiguous(), y, rows, columns, 16, triton.next_power_of_2(columns))
        return y
