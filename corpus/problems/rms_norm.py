"""In bfloat16, and rounded where Llama rounds it."""

import torch
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(columns, dtype=torch.bfloat16))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def get_init_inputs():
    return [columns]


def get_inputs():
    return [torch.rand(rows, columns, dtype=torch.bfloat16)]
