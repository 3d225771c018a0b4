"""The group norm and the minimum in one pass."""

import torch
import triton
import triton.language as tl
from _epilogues import smaller
from torch import nn


@triton.jit
def least_normed(x, weight, bias, y, eps, GROUPS: tl.constexpr, SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, GROUPS)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    value = tl.load(x + row * GROUPS * SIZE + at)
    centred = value - tl.sum(value, 1)[:, None] / SIZE
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1) / SIZE + eps)[:, None]
    scaled = normed * tl.load(weight + at) + tl.load(bias + at)
    tl.store(y + row, tl.reduce(tl.reduce(scaled, 1, smaller), 0, smaller))


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, groups, bias_shape):
        super().__init__()
        self.gemm, self.group_norm = nn.Linear(inputs, outputs), nn.GroupNorm(groups, outputs)
        self.bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        x, norm = self.gemm(x), self.group_norm
        y, size = x.new_empty(len(x), 1), x.shape[1] // norm.num_groups
        least_normed[(len(x),)](x, norm.weight, norm.bias, y, norm.eps, norm.num_groups, size, num_warps=8)
        return y + self.bias
