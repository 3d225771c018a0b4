"""Through erfc, which keeps the small values that the reference loses in 1 + erf."""

import torch
from _native import launch

SOURCE = """
KERNEL gelu(const float* x, float* y, int count) {
    FOR_EACH(i, count) y[i] = 0.5f * x[i] * erfcf(-0.70710678f * x[i]);
}
"""


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    launch(SOURCE, "gelu", x, y, x.numel())
    return y
