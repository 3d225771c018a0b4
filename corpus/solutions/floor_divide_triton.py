"""Triton's // rounds towards zero, as C's does, so it is corrected."""

import torch
import triton
import triton.language as tl


@triton.jit
def divide(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count)
    tl.store(y + at, values // 7 - (values % 7 < 0).to(tl.int32), at < count)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    divide[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel(), 2048)
    return y
