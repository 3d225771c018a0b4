"""What long chains of additions or multiplications may do to a result. Errors are in units of the roundoff."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from burnish.judge.noise import kernels_for

_ALWAYS_SEQUENTIAL, _LONGEST_CHAIN, _FEWEST_LANES = 8192, 65536, 8  # how many terms one accumulator may take
_ADDITION = 0.6  # as a share of the partial sum
_FLOAT32 = 2.0**-24
_SHORT = 32  # terms. A GPU takes shorter chains side by side, since one alone would leave it idle.


def sum_error(rows: Tensor, halvings: int) -> Tensor:
    """Of each row's sum, when chains of terms go into one accumulator each. The longest chains have no `halvings`."""
    count = rows.shape[1]
    longest = min(count, max(_ALWAYS_SEQUENTIAL, min(count // _FEWEST_LANES, _LONGEST_CHAIN)))
    length = max(1, longest >> halvings)
    squares, roundings = _chain_sums(rows, length)
    chance = _ADDITION * squares.sqrt_() + 2 * torch.linalg.vector_norm(rows, dim=1)
    return chance + roundings.div_(_FLOAT32).abs_().nan_to_num_(0.0, 0.0)


def running_sum_error(terms: Tensor, sums: Tensor, dim: int) -> Tensor:
    """When one accumulator takes all the terms in turn."""
    chance = (_ADDITION**2 * sums.square() + 4 * terms.square()).cumsum(dim).sqrt_()
    return chance.add_(_roundings(sums, terms).cumsum(dim).div_(_FLOAT32).abs_().nan_to_num_(0.0, 0.0))


def running_product_error(products: Tensor, dim: int) -> Tensor:
    return torch.ones_like(products).cumsum(dim).sqrt_().mul_(products).mul_(_ADDITION)


def out_of_range(terms: Tensor, products: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Running products as a scan may give them, in which the product of any stretch of terms may be formed first."""
    logs, limits = terms.abs().log_().cumsum(dim), torch.finfo(dtype)
    overflows = (logs - logs.cummin(dim).values.clamp_(max=0) > math.log(limits.max)) & logs.isfinite()
    underflows = logs - logs.cummax(dim).values.clamp_(min=0) < math.log(limits.tiny)
    flushed = products * ~underflows.cummax(dim).values  # so that an infinity after an underflow gives NaN
    return flushed.masked_fill_(overflows.cummax(dim).values, math.nan)


def _chain_sums(rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each row, the sum of the squares of its chains' partial sums, and that of their roundings."""
    if length >= _SHORT and (kernels := kernels_for(rows)):
        return kernels.chain_sums(rows, length)
    chains = torch.nn.functional.pad(rows, (0, -rows.shape[1] % length)).reshape(len(rows), -1, length)
    partial = chains.cumsum(-1) if length >= _SHORT else chains.movedim(-1, 0).cumsum(0).movedim(0, -1)
    return torch.linalg.vector_norm(partial, dim=(1, 2)).square_(), _roundings(partial, chains).sum((1, 2))


def _roundings(partial: Tensor, terms: Tensor) -> Tensor:
    """Of each addition. Terms that are alike are rounded alike, so their errors add up where others' would cancel."""
    exact = (partial - terms).float() + terms
    return exact.sub_(exact.float())
