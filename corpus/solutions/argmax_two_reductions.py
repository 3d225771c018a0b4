"""The maximum, then the first place that holds it. NaN is above every number, as in PyTorch."""

import torch
import triton
import triton.language as tl


@triton.jit
def argmax(x, y, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < columns)
    values = tl.load(x + row[:, None] * columns + column, inside, other=float("-inf"))
    first_top = tl.min(tl.where(values == tl.max(values, 1)[:, None], column, columns), 1)
    first_nan = tl.min(tl.where(values != values, column, columns), 1)
    tl.store(y + row, tl.where(first_nan < columns, first_nan, first_top), row < rows)


def run(x):
    rows, columns = x.shape
    y = x.new_empty(rows, dtype=torch.int64)
    argmax[(triton.cdiv(rows, 16),)](x.contiguous(), y, rows, columns, 16, triton.next_power_of_2(columns))
    return y
