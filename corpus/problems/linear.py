import torch
from torch import nn

rows = 33
features = 200
outputs = 72


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        return self.linear(x)


def get_init_inputs():
    return [features, outputs]


def get_inputs():
    return [torch.rand(rows, features)]
