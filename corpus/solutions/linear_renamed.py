"""Its weights have other names, and come from the same random numbers."""

from linear_triton import linear
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        layer = nn.Linear(features, outputs)
        self.offset, self.matrix = layer.bias, layer.weight

    def forward(self, x):
        return linear(x, self.matrix, self.offset)
