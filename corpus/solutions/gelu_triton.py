"""No module at all: a plain function."""

import torch
import triton
import triton.language as tl


@triton.jit
def gelu(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count)
    share = 0.5 * (1 + tl.erf(values * 0.7071067811865476))
    tl.store(y + at, values * share, at < count)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    gelu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
    return y
