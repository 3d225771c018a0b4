"""It writes to its input, because the problem does."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < count) + 0.5 * tl.load(y + at, at < count), at < count)


def run(x, y):
    dense = x.contiguous()
    add[(triton.cdiv(x.numel(), 2048),)](dense, y.contiguous(), x.numel(), 2048)
    return x.copy_(dense)
