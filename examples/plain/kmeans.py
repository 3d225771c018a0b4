"""The assignment step of k-means: each point's nearest centre."""

import torch
from torch import nn

POINTS, CENTRES, WIDTH = 1 << 19, 1024, 128


class Model(nn.Module):
    def forward(self, points, centres):
        return (centres.square().sum(-1) - 2 * points @ centres.T).argmin(-1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(POINTS, WIDTH), torch.randn(CENTRES, WIDTH)]
