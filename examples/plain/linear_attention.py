"""Causal linear attention: positive features in place of a softmax."""

import torch
from torch import nn
from torch.nn import functional as F

BATCH, HEADS, LENGTH, WIDTH = 8, 16, 2048, 64


class Model(nn.Module):
    def forward(self, query, key, value):
        scores = ((F.elu(query) + 1) @ (F.elu(key) + 1).mT).tril()
        return scores @ value / scores.sum(-1, keepdim=True)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BATCH, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16) for _ in range(3)]
