import torch
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def forward(self, x, y):
        return 0.25 * x + 0.75 * y


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns), torch.rand(rows, columns)]
