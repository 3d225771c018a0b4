"""float16 on tensor cores, summed in float32."""

import triton
import triton.language as tl


@triton.jit
def product(a, b, c, rows, columns, depth, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        k = start + tl.arange(0, TILE)
        left = tl.load(a + row * depth + k[None, :], (row < rows) & (k[None, :] < depth), other=0.0)
        right = tl.load(b + k[:, None] * columns + column, (column < columns) & (k[:, None] < depth), other=0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


def run(a, b):
    c = a.new_empty(len(a), b.shape[1])
    grid = triton.cdiv(len(a), 32), triton.cdiv(b.shape[1], 32)
    product[grid](a.contiguous(), b.contiguous(), c, *c.shape, len(b), 32)
    return c
