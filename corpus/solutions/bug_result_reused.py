"""It spares an allocation by keeping one buffer for all its results."""

import torch
from _native import launch
from gelu_erfc import SOURCE

buffers = {}


def run(x):
    y = buffers.setdefault(x.shape, torch.empty_like(x))
    launch(SOURCE, "gelu", x.contiguous(), y, x.numel())
    return y
