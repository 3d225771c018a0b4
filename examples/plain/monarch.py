"""A Monarch matrix: two block-diagonal factors with a transposition between them."""

import torch
from torch import nn

TOKENS, SIDE = 16384, 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(SIDE, SIDE, SIDE, dtype=torch.bfloat16) / SIDE**0.5)
        self.second = nn.Parameter(torch.randn(SIDE, SIDE, SIDE, dtype=torch.bfloat16) / SIDE**0.5)

    def forward(self, x):
        x = torch.einsum("tbi,boi->tbo", x.unflatten(-1, (SIDE, SIDE)), self.first)
        return torch.einsum("tib,boi->tob", x, self.second).flatten(1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(TOKENS, SIDE**2, dtype=torch.bfloat16)]
