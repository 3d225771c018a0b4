"""Four activations in one pass."""

import torch
import triton
import triton.language as tl
from _epilogues import biased, clamp, tanh
from torch import nn


@triton.jit
def activations(x):
    x = tanh(x * tl.sigmoid(x))
    return clamp(0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476)), -1.0, 1.0)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, bias_shape):
        super().__init__()
        self.matmul, self.add_value = nn.Linear(inputs, outputs), nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        return biased(self.matmul(x), self.add_value, 1.0, activations)
