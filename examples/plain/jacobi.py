"""Jacobi sweeps for Poisson's equation on a square, with zeros around it."""

import torch
from torch import nn
from torch.nn import functional as F

SIDE, SWEEPS = 8192, 4


class Model(nn.Module):
    def forward(self, field, source):
        for _ in range(SWEEPS):
            u = F.pad(field, (1, 1, 1, 1))
            field = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source) / 4
        return field


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(SIDE, SIDE), torch.randn(SIDE, SIDE)]
