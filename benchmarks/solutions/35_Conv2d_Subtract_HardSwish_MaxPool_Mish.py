"""All that follows the convolution in one pass."""

import triton
import triton.language as tl
from _epilogues import clamp, pooled, tanh
from torch import nn
from triton.language.extra import libdevice


@triton.jit
def hardswish(x):
    return x * clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)


@triton.jit
def mish(x):
    return x * tanh(libdevice.log1p(tl.exp(x)))


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, side, shift, pool):
        super().__init__()
        self.conv, self.shift, self.pool = nn.Conv2d(inputs, outputs, side), shift, pool

    def forward(self, x):
        return pooled(self.conv(x), self.pool, mish, hardswish, self.shift)
