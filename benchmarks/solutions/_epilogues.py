"""Triton kernels for what follows a convolution or a matmul. The solutions beside this file are made of them."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 1024
NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=NAN)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=NAN)


@triton.jit
def clamp(x, low, high):
    return smaller(larger(x, low), high)


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def same(x):
    return x


@triton.jit
def _biased(x, bias, y, count, channels, inner, sign, finish: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count) + sign * tl.load(bias + at // inner % channels)
    tl.store(y + at, finish(value), at < count)


def biased(x, bias, sign, finish):
    """finish(x + sign * bias), with a bias for each channel."""
    x = x.contiguous()
    y, count = torch.empty_like(x), x.numel()
    _biased[(triton.cdiv(count, BLOCK),)](x, bias, y, count, x.shape[1], x[0, 0].numel(), sign, finish, BLOCK)
    return y


@triton.jit
def _pooled(
    x, y, count, height, width, shift, SIDE: tl.constexpr, MEAN: tl.constexpr, before: tl.constexpr, after: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    rows, columns = height // SIDE, width // SIDE
    corner = (at // (rows * columns) * height + at // columns % rows * SIDE) * width + at % columns * SIDE
    total = tl.full((256,), 0.0 if MEAN else float("-inf"), tl.float32)
    for step in tl.static_range(SIDE * SIDE):
        value = before(tl.load(x + corner + step // SIDE * width + step % SIDE, at < count) - shift)
        total = total + value / (SIDE * SIDE) if MEAN else larger(total, value)
    tl.store(y + at, after(total), at < count)


def pooled(x, side, after, before=same, shift=0.0, mean=False):
    """after(pool(before(x - shift))), over squares."""
    x = x.contiguous()
    *outer, height, width = x.shape
    y = x.new_empty(*outer, height // side, width // side)
    _pooled[(triton.cdiv(y.numel(), 256),)](x, y, y.numel(), height, width, shift, side, mean, before, after)
    return y


@triton.jit
def _by_rows(x, y, length, reduce: tl.constexpr, PADDING: tl.constexpr, LENGTH: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, LENGTH)
    tl.store(y + row, reduce(tl.load(x + row * length + at, at < length, PADDING)))


def by_rows(x, reduce, padding):
    """One number for each row of a matrix."""
    x = x.contiguous()
    y, length = x.new_empty(len(x)), x.shape[1]
    _by_rows[(len(x),)](x, y, length, reduce, padding, triton.next_power_of_2(length), num_warps=16)
    return y
