import torch
from torch import nn

rows = 32
depth = 4096
columns = 32


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, depth, dtype=torch.float16), torch.rand(depth, columns, dtype=torch.float16)]
