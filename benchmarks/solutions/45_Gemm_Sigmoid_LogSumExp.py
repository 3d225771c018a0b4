"""The bias with the sigmoid, and logsumexp in one pass."""

import torch
import triton
import triton.language as tl
from _epilogues import biased, by_rows, larger
from torch import nn


@triton.jit
def sigmoid(x):
    return tl.sigmoid(x)


@triton.jit
def logsumexp(row):
    most = tl.reduce(row, 0, larger)
    return most + tl.log(tl.sum(tl.exp(row - most)))


class ModelNew(nn.Module):
    def __init__(self, inputs, hidden, outputs):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x):
        x = biased(x @ self.linear1.weight.T, self.linear1.bias, 1.0, sigmoid)
        return by_rows(self.linear2(x), logsumexp, -torch.inf)
