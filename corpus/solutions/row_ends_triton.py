"""Its offsets have 64 bits."""

import triton
import triton.language as tl


@triton.jit
def row_ends(x, y, columns):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, 64)
    tl.store(y + row * 64 + at, tl.load(x + row * columns + columns - 64 + at))


def run(x):
    y = x.new_empty(len(x), 64)
    row_ends[(len(x),)](x.contiguous(), y, x.shape[1])
    return y
