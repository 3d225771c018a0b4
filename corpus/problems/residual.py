"""It writes to its first input, and returns it."""

import torch
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def forward(self, x, y):
        return x.add_(y, alpha=0.5)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns), torch.rand(rows, columns)]
