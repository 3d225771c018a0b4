"""Its input has more than 2^31 elements."""

import torch
from torch import nn

rows = 32_800
columns = 65_536


class Model(nn.Module):
    def forward(self, x):
        return x[:, -64:].clone()


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randint(100, (rows, columns), dtype=torch.int8)]
