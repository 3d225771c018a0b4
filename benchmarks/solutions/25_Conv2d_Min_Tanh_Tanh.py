"""The least channel and both tanhs in one pass."""

import triton
import triton.language as tl
from _epilogues import smaller, tanh
from torch import nn


@triton.jit
def least_channel(x, y, count, channels, inner, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    least = tl.full((BLOCK,), float("inf"), tl.float32)
    for channel in range(channels):
        least = smaller(least, tl.load(x + (at // inner * channels + channel) * inner + at % inner, at < count))
    tl.store(y + at, tanh(tanh(least)), at < count)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, side):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, side)

    def forward(self, x):
        x = self.conv(x).contiguous()
        y = x.new_empty(len(x), 1, *x.shape[2:])
        least_channel[(triton.cdiv(y.numel(), 512),)](x, y, y.numel(), x.shape[1], y[0].numel(), 512)
        return y
