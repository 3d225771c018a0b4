import torch
from torch import nn

rows = 24
columns = 6000


class Model(nn.Module):
    def forward(self, x):
        return x.sum(1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns)]
