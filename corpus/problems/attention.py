import torch
from torch import nn

heads = 2
length = 50
width = 32


class Model(nn.Module):
    def forward(self, q, k, v):
        future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
        scores = q @ k.mT * q.shape[2] ** -0.5
        return scores.masked_fill(future, float("-inf")).softmax(2) @ v


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(heads, length, width) for _ in range(3)]
