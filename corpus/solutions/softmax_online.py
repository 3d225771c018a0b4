"""A running maximum, a sum that is rescaled whenever that moves, and exp through exp2."""

import torch
import triton
import triton.language as tl


@triton.jit
def exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def softmax(x, y, rows, columns, ROWS: tl.constexpr, STEP: tl.constexpr):
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    top = tl.full((ROWS, 1), -3.4028234e38, tl.float32)  # finite, since a whole tile may be masked
    total = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, columns, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + row * columns + column, column < columns, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(values, 1)[:, None])
        total = total * exp(top - new_top) + tl.sum(exp(values - new_top), 1)[:, None]
        top = new_top
    for start in range(0, columns, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + row * columns + column, column < columns)
        tl.store(y + row * columns + column, exp(values - top) * (1 / total), column < columns)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax[(triton.cdiv(len(x), 64),)](x, y, *x.shape, 64, 32)
    return y
