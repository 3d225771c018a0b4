"""In eval mode the norm's shift cancels against the mean, and only its scale is left."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def centred(x, scale, y, channels, length, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * length + at, at < length, 0.0)
    mean, factor = tl.sum(total) / length, tl.load(scale + row % channels)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y + row * length + at, (tl.load(x + row * length + at, at < length) - mean) * factor, at < length)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, side, stride, padding, bias=True):
        super().__init__()
        self.conv_transpose = nn.ConvTranspose3d(inputs, outputs, side, stride, padding, bias=bias)
        self.batch_norm = nn.BatchNorm3d(outputs)

    def forward(self, x):
        x, norm = self.conv_transpose(x).contiguous(), self.batch_norm
        y, scale = torch.empty_like(x), norm.weight * (norm.running_var + norm.eps).rsqrt()
        centred[(x.shape[0] * x.shape[1],)](x, scale, y, x.shape[1], x[0, 0].numel(), 4096, num_warps=8)
        return y
