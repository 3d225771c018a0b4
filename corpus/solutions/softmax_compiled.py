"""torch.compile inside."""

import torch


@torch.compile
def run(x):
    powers = (x - x.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)
