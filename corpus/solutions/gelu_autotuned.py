"""Triton's autotuner runs every config on the first call's output."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=["count"])
@triton.jit
def gelu(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    values = tl.load(x + at, inside)
    tl.store(y + at, 0.5 * values * (1 + tl.erf(values * 0.7071067811865476)), inside)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    gelu[lambda config: (triton.cdiv(x.numel(), config["BLOCK"]),)](x, y, x.numel())
    return y
