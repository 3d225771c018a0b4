"""A GPU's kernels add the noise that PyTorch's operators do. Without a card they run in Triton's interpreter."""

import math
import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from burnish.judge import accumulation, noise, noise_kernels
from burnish.runtime import interpreter

SPECIAL = [0.0, 1.0, -257.0, 1e-39, 1e-50, 7e4, 3.5e38, 1e100, math.inf, -math.inf, math.nan]


def interpreted(kernel, programs, *arguments):
    with interpreter._interpreting():
        InterpretedFunction(kernel.fn)[(programs,)](*arguments)


@pytest.fixture
def both(device, monkeypatch):
    """What a function gives with operators, and with kernels."""

    def run(function):
        plain = function()
        monkeypatch.setattr(noise, "_WORTH_A_KERNEL", 1)
        launch = noise_kernels._launch if device == "cuda" else interpreted
        as_on_a_gpu = patch.object(torch.Tensor, "is_cuda", True) if device == "cpu" else nullcontext()
        with as_on_a_gpu, patch.object(noise_kernels, "_launch", side_effect=launch) as launched:
            fused = function()
        return plain, fused, launched.call_count

    return run


def values(device):
    x = torch.randn(3, 700, dtype=torch.float64) * 2.0 ** torch.randint(-140, 130, (3, 700)).double()
    x[0, : len(SPECIAL)], x[1] = x.new_tensor(SPECIAL), torch.randn(700).bfloat16()
    return x.to(device)


WAYS = {
    "to float32": lambda x, drawn: noise.add_rounding(x, drawn, 0.01, torch.float32),
    "to bfloat16": lambda x, drawn: noise.add_rounding(x, drawn, -0.01, torch.bfloat16),
    "to float16": lambda x, drawn: noise.add_rounding(x, drawn, 0.01, torch.float16),
    "an operand": lambda x, drawn: noise.add_relative(x, drawn, 3.0, 0.01),
    "a function": lambda x, drawn: noise.add_relative(x, drawn, -3.0, 0.01, 2.0**-126),
    "products": lambda x, drawn: noise.add_summing(x, drawn, 3.0, x.flip(0).square(), 0.01, 0.0),
    "rounded products": lambda x, drawn: noise.add_summing(x, drawn, -3.0, x.flip(0).square(), 0.01, 0.02),
}


@pytest.mark.parametrize("way", WAYS)
def test_kernels_add_the_same_noise(way, both, device):
    x = values(device)

    def moved():
        WAYS[way](copy := x.clone(), noise.Noise().like(x, random.Random(0)))
        return (copy - x).where(x.isfinite(), copy)

    plain, fused, launches = both(moved)
    assert launches == 1 and plain[2].count_nonzero() > 600
    torch.testing.assert_close(fused, plain, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(("count", "halvings"), [(700, 0), (700, 2), (512, 3)])
def test_kernels_give_a_sum_the_same_error(count, halvings, both, device):
    rows = torch.rand(count, 6, dtype=torch.float64, device=device).t()
    rows[1], rows[2, 5], rows[3, -1] = 0.1, math.inf, math.nan
    plain, fused, launches = both(lambda: accumulation.sum_error(rows, halvings))
    assert launches == 1
    torch.testing.assert_close(fused, plain, rtol=1e-6, atol=0, equal_nan=True)


def test_a_kernel_leaves_the_gaps_in_a_tensor_alone(both, device):
    def moved():
        whole = torch.full((4, 8), 0.1, dtype=torch.float64, device=device)
        for part in (whole[:2].t(), whole[2:, ::2]):
            noise.add_relative(part, torch.ones_like(part, dtype=torch.float32), 1.0, 0.5)
        return whole

    plain, fused, launches = both(moved)
    assert launches == 1 and (plain == 0.1).sum() == 8
    torch.testing.assert_close(fused, plain)
