"""DoRA's norm and composition. The adapter is an input, as it is when adapters are swapped or trained."""

import torch
from torch import nn

TOKENS, WIDTH, RANK = 1024, 8192, 64
SCALE = 2.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16)

    def forward(self, x, down, up, magnitude):
        norm = (self.base.weight + SCALE * up @ down).float().norm(dim=1)
        return (magnitude / norm).to(x.dtype) * (self.base(x) + SCALE * (x @ down.T) @ up.T)


def get_init_inputs():
    return []


def get_inputs():
    down, up = torch.randn(RANK, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, RANK) / RANK
    return [*(each.bfloat16() for each in (torch.randn(TOKENS, WIDTH), down, up)), torch.rand(WIDTH) + 0.5]
