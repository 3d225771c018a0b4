"""Causal attention with ALiBi's distance penalty and soft-capped scores."""

import torch
from torch import nn

BATCH, HEADS, LENGTH, WIDTH = 4, 16, 4096, 64
CAP = 30.0


class Model(nn.Module):
    def forward(self, query, key, value):
        heads, length, width = query.shape[1:]
        place = torch.arange(length, device=query.device)
        distance = place[:, None] - place
        slopes = 2 ** (-8 / heads * torch.arange(1, heads + 1, device=query.device))
        scores = CAP * torch.tanh((query @ key.mT).float() * (width**-0.5 / CAP)) - slopes[:, None, None] * distance
        return scores.masked_fill(distance < 0, -torch.inf).softmax(-1).to(value.dtype) @ value


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BATCH, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16) for _ in range(3)]
