"""Its roofline is far above the time that the function needs."""

import torch
from torch import nn

rows = 1024
features = 512
outputs = 2048


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        return self.linear(x).sum(1)


def get_init_inputs():
    return [features, outputs]


def get_inputs():
    return [torch.rand(rows, features)]
