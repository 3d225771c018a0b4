"""Much work on few values, so that work which is put off or left out shows."""

import torch
from torch import nn

rows = 37
columns = 100
steps = 60


class Model(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        for _ in range(self.steps):
            x = x.tanh()
        return x


def get_init_inputs():
    return [steps]


def get_inputs():
    return [torch.rand(rows, columns)]
