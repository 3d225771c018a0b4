"""The pool and the sigmoid in one pass."""

import triton
import triton.language as tl
from _epilogues import pooled
from torch import nn


@triton.jit
def sigmoid(x):
    return tl.sigmoid(x)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, side, pool):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(inputs, outputs, side), pool

    def forward(self, x):
        return pooled(self.conv(x), self.pool, sigmoid, mean=True).flatten(1).sum(1)
