"""Attention in which each pixel sees the 7 x 7 around it, a square that stops at the image's edges."""

import torch
from torch import nn

BATCH, HEADS, SIDE, WIDTH = 8, 8, 64, 32
REACH = 3


class Model(nn.Module):
    def forward(self, query, key, value):
        place = torch.arange(SIDE, device=query.device)
        is_near = (place.clamp(REACH, SIDE - 1 - REACH)[:, None] - place).abs() <= REACH
        is_seen = (is_near[:, None, :, None] & is_near[None, :, None, :]).reshape(SIDE**2, SIDE**2)
        scores = query @ key.mT * query.shape[3] ** -0.5
        return scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ value


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BATCH, HEADS, SIDE**2, WIDTH, dtype=torch.bfloat16) for _ in range(3)]
