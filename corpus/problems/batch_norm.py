import torch
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.BatchNorm1d(columns)

    def forward(self, x):
        return self.norm(x)


def get_init_inputs():
    return [columns]


def get_inputs():
    return [torch.rand(rows, columns)]
