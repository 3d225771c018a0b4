"""One denoising step of DiT-B/2, a diffusion transformer, on the latents of 256-pixel images.

The layers that modulate each block start at zero in training, which would hide the blocks. Here they are random.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

BATCH = 16
SIDE = 32
CHANNELS = 4
PATCH = 2
WIDTH = 768
HEADS = 12
LAYERS = 12
CLASSES = 1000
FREQUENCIES = 128


def modulated(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        qkv = self.qkv(modulated(x, shift, scale)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.out(F.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(modulated(x, mlp_shift, mlp_scale))


class Model(nn.Module):
    def __init__(self, width, heads, layers):
        super().__init__()
        self.patches = nn.Conv2d(CHANNELS, width, PATCH, PATCH)
        self.positions = nn.Parameter(torch.randn((SIDE // PATCH) ** 2, width))
        self.time = nn.Sequential(nn.Linear(2 * FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))
        self.label = nn.Embedding(CLASSES, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.head = nn.Linear(width, 2 * CHANNELS * PATCH**2)  # the noise and its variance
        self.to(torch.bfloat16)

    def forward(self, latents, steps, labels):
        rates = (-math.log(10_000) / FREQUENCIES * torch.arange(FREQUENCIES, device=steps.device)).exp()
        angles = steps[:, None] * rates
        waves = torch.cat([angles.cos(), angles.sin()], -1).to(latents.dtype)
        condition = (self.time(waves) + self.label(labels))[:, None]
        x = self.patches(latents).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        x = self.head(modulated(x, *self.modulation(condition).chunk(2, -1)))
        return F.pixel_shuffle(x.transpose(1, 2).unflatten(2, (SIDE // PATCH, -1)), PATCH)


def get_init_inputs():
    return [WIDTH, HEADS, LAYERS]


def get_inputs():
    latents = torch.randn(BATCH, CHANNELS, SIDE, SIDE, dtype=torch.bfloat16)
    return [latents, torch.randint(1000, (BATCH,)), torch.randint(CLASSES, (BATCH,))]
