"""Attention in which each token sees the 256 that end with itself."""

import torch
from torch import nn

BATCH, HEADS, LENGTH, WIDTH = 4, 16, 4096, 64
WINDOW = 256


class Model(nn.Module):
    def forward(self, query, key, value):
        place = torch.arange(query.shape[2], device=query.device)
        distance = place[:, None] - place
        scores = query @ key.mT * query.shape[3] ** -0.5
        return scores.masked_fill((distance < 0) | (distance >= WINDOW), -torch.inf).softmax(-1) @ value


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BATCH, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16) for _ in range(3)]
