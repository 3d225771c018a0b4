"""What `noise` and `accumulation` do in many passes over a tensor, in one. Tests hold the two forms equal."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.runtime.cache import entry
from burnish.runtime.triton_worker import caching_in

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

_BLOCK = tl.constexpr(1024)
_CHAIN_BLOCK = tl.constexpr(256)
_FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


def add_rounding(tensor: Tensor, noise: Tensor, gain: float, dtype: torch.dtype) -> None:
    _over_elements(_add_rounding, tensor, noise, gain, torch.finfo(dtype).tiny, TYPES[dtype])


def add_relative(tensor: Tensor, noise: Tensor, gain: float, share: float, flushed: float) -> None:
    _over_elements(_add_relative, tensor, noise, gain, share, flushed)


def add_summing(tensor: Tensor, noise: Tensor, gain: float, squares: Tensor, share: float, of_terms: float) -> None:
    _over_elements(_add_summing, tensor, noise, gain, squares, share, of_terms)


def chain_sums(rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
    chains = triton.cdiv(rows.shape[1], length)
    squares, roundings = (rows.new_empty(len(rows), chains) for _ in range(2))
    _launch(_chain_sums, len(rows) * chains, rows.contiguous(), squares, roundings, rows.shape[1], length, chains)
    return squares.sum(1), roundings.sum(1)


def _over_elements(kernel: Any, tensor: Tensor, noise: Tensor, *arguments: object) -> None:
    _launch(kernel, triton.cdiv(tensor.numel(), _BLOCK.value), tensor, noise, tensor.numel(), *arguments)


def _launch(kernel: Any, programs: int, first: Tensor, *arguments: object) -> None:
    with torch.cuda.device_of(first), caching_in(str(entry("triton"))):
        kernel[(programs,)](first, *arguments)


@triton.jit
def _block(values: tl.tensor, count: tl.tensor) -> Any:
    places = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return places, tl.load(values + places, places < count)


@triton.jit
def _move(
    values: tl.tensor, noise: tl.tensor, count: tl.tensor, places: tl.tensor, x: tl.tensor, error: tl.tensor
) -> None:
    error = tl.where(tl.abs(error) < float("inf"), error, 0.0)
    tl.store(values + places, x + error * tl.load(noise + places, places < count), places < count)


@triton.jit(do_not_specialize=["count"])
def _add_rounding(
    values: tl.tensor, noise: tl.tensor, count: tl.int64, gain: tl.float64, tiny: tl.float32, dtype: tl.constexpr
) -> None:
    places, x = _block(values, count)
    narrow = x.to(tl.float32)
    error = tl.where(x != narrow.to(dtype).to(tl.float32), tl.clamp(tl.abs(narrow), tiny, _FLOAT32_MAX), 0.0)
    _move(values, noise, count, places, x, gain * error.to(tl.float64))


@triton.jit(do_not_specialize=["count"])
def _add_relative(
    values: tl.tensor, noise: tl.tensor, count: tl.int64, gain: tl.float64, share: tl.float64, flushed: tl.float64
) -> None:
    places, x = _block(values, count)
    _move(values, noise, count, places, x, gain * (tl.minimum(tl.abs(x), flushed) + share * tl.abs(x)))


@triton.jit(do_not_specialize=["count"])
def _add_summing(
    values: tl.tensor,
    noise: tl.tensor,
    count: tl.int64,
    gain: tl.float64,
    squares: tl.tensor,
    share: tl.float64,
    of_terms: tl.float64,
) -> None:
    places, x = _block(values, count)
    square = tl.load(squares + places, places < count)
    _move(values, noise, count, places, x, gain * (share * tl.sqrt(square + x * x) + of_terms * tl.sqrt(square)))


@triton.jit(do_not_specialize=["count", "length", "chains"])
def _chain_sums(
    rows: tl.tensor, squares: tl.tensor, roundings: tl.tensor, count: tl.int64, length: tl.int64, chains: tl.int64
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, first = rows + program // chains * count, program % chains * length
    before = tl.zeros([1], tl.float64)
    square, rounding = tl.zeros([_CHAIN_BLOCK], tl.float64), tl.zeros([_CHAIN_BLOCK], tl.float64)
    for start in range(0, length, _CHAIN_BLOCK):
        places = start + tl.arange(0, _CHAIN_BLOCK)
        terms = tl.load(row + first + places, (places < length) & (first + places < count), 0.0)
        partial = before + tl.cumsum(terms, 0)
        exact = (partial - terms).to(tl.float32) + terms
        square += tl.where(places < length, partial * partial, 0.0)
        rounding += tl.where(places < length, exact - exact.to(tl.float32), 0.0)
        before += tl.sum(terms, 0)
    tl.store(squares + program, tl.sum(square, 0))
    tl.store(roundings + program, tl.sum(rounding, 0))
