"""The pool and the sum in one pass."""

import triton
import triton.language as tl
from _epilogues import larger
from torch import nn


@triton.jit
def summed_pools(x, y, length, scale, POOL: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length // POOL, BLOCK):
        at = start + tl.arange(0, BLOCK)
        most = tl.full((BLOCK,), float("-inf"), tl.float32)
        for step in tl.static_range(POOL):
            most = larger(most, tl.load(x + row * length + at * POOL + step, at < length // POOL, 0.0))
        total += most
    tl.store(y + row, tl.sum(total) * scale)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, pool, scale):
        super().__init__()
        self.matmul, self.pool, self.scale = nn.Linear(inputs, outputs), pool, scale

    def forward(self, x):
        x = self.matmul(x)
        y = x.new_empty(len(x))
        summed_pools[(len(x),)](x, y, x.shape[1], self.scale, self.pool, 1024)
        return y
