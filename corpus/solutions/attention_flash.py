"""It never stores the scores, and never visits a tile that lies wholly in the future."""

import torch
import triton
import triton.language as tl


@triton.jit
def attend(q, k, v, y, length, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    queries = tl.load(q + head + row * WIDTH, row < length, other=0.0)
    top = tl.full((TILE, 1), float("-inf"), tl.float32)
    total = tl.zeros((TILE, 1), tl.float32)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        seen = start + tl.arange(0, TILE)
        keys = tl.load(k + head + seen[:, None] * WIDTH, seen[:, None] < length, other=0.0)
        values = tl.load(v + head + seen[:, None] * WIDTH, seen[:, None] < length, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= row, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
        powers, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(powers, 1)[:, None]
        mixed = mixed * fade + tl.dot(powers, values, input_precision="ieee")
        top = new_top
    tl.store(y + head + row * WIDTH, mixed / total, row < length)


def run(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    y, (heads, length, width) = torch.empty_like(q), q.shape
    attend[triton.cdiv(length, 32), heads](q, k, v, y, length, width**-0.5, width, 32)
    return y
