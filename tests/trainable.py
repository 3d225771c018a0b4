"""Small models that train, and a comparison of their steps."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


class Block(nn.Module):
    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.norm, self.mixing = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x):
        heads = self.mixing(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Speaker(nn.Module):
    """Its embedding is tied to its head."""

    def __init__(self, vocabulary=50, layers=1, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 32), nn.Linear(32, vocabulary, bias=False)
        self.embedding.weight = self.head.weight
        self.blocks = nn.Sequential(*(Block(32, dropout) for _ in range(layers)))

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.blocks(self.embedding(ids))).flatten(0, 1), labels.flatten())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 5)),
    )


def step(call, model, *args, loss=lambda out: out.float().square().mean(), **kwargs):
    """The loss, and then the gradient of every parameter and argument, and every buffer."""
    torch.manual_seed(1)
    args = [each.detach().requires_grad_(each.requires_grad) for each in args]
    model.zero_grad()
    value = loss(call(*args, **kwargs))
    value.backward()
    gradients = {name: each.grad for name, each in [*model.named_parameters(), *enumerate(args)]}
    return {"loss": value.detach(), **gradients, **dict(model.named_buffers())}


def assert_same_step(fast, model, *args, rtol=1e-4, atol=1e-5, **others):
    twin = copy.deepcopy(model)
    assert_close(step(fast, model, *args, **others), step(twin, twin, *args, **others), rtol=rtol, atol=atol)
