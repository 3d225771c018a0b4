"""A tiled product in full float32."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def product(x, weight, bias, y, rows, outputs, features, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, features, STEP):
        k = start + tl.arange(0, STEP)
        a = tl.load(x + row * features + k[None, :], (row < rows) & (k[None, :] < features), other=0.0)
        b = tl.load(weight + output * features + k[:, None], (output < outputs) & (k[:, None] < features), other=0.0)
        total += tl.dot(a, b, input_precision="ieee")
    total += tl.load(bias + output, output < outputs)
    tl.store(y + row * outputs + output, total, (row < rows) & (output < outputs))


def linear(x, weight, bias):
    y = x.new_empty(len(x), len(weight))
    grid = triton.cdiv(len(x), 64), triton.cdiv(len(weight), 64)
    product[grid](x.contiguous(), weight, bias, y, len(x), *weight.shape, 64, 32)
    return y


class ModelNew(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        return linear(x, self.linear.weight, self.linear.bias)
