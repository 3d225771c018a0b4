"""Hillis and Steele's scan, in plain PyTorch."""

import torch.nn.functional as F


def run(x):
    for level in range(x.shape[1].bit_length()):
        x = x + F.pad(x, (1 << level, 0))[:, : x.shape[1]]
    return x
