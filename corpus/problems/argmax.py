import torch
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def forward(self, x):
        return x.argmax(1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns)]
