"""Float32 matmul on float16 tensor cores, as exact as float32.

Each line of an operand is scaled by a power of two so that its peak lies just under 2^15, and split into a high and
a low float16 half. Three products of halves then carry 22 bits. Where TF32 is permitted the high halves are enough.

Float16 has little range, so an element far below its line's peak loses bits. That matters only when the other side
makes up for it. Each output is therefore checked: what underflow can have cost must be a rounding error beside
sum(|a * b|). A tile that cannot show that, or that met an infinity or a NaN, is computed again in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch

from burnish.compiler.ir.reducers import MAX, SUM, Contraction, Plain
from burnish.compiler.ir.values import FLOAT, Fallback, Mask, Value, cast, narrow, op, where
from burnish.compiler.lower.narrowing import WIDEST_SCALE, unscale_for
from burnish.compiler.lower.operands import aligned, innermost
from burnish.compiler.lower.site import Lowering, Point, Tensor, reduced

HALF_BITS = 11
PEAK = 2.0**15  # every scaled element is below this
UNDERFLOW = 2.0**-25  # the most that float16 loses of an element below its normal range
SMALL = 8.0  # a scaled element of at least this size counts towards the lower bound on sum(|a * b|)


@dataclass(frozen=True)
class Halves:
    """An operand's high and low halves, and three numbers for each of its lines."""

    halves: list[Tensor]
    unscale: Tensor
    need: Tensor  # the least sum(|a * b|) beside which the line's underflow is a rounding error; NaN if it does not fit
    bulk: Tensor  # less that need, its term of a lower bound on sum(|a * b|)


def product_of_halves(
    lowering: Lowering, a: Tensor, b: Tensor, exact: Callable[[Point], Value]
) -> Callable[[Point], Value]:
    count = 1 if lowering.precision.tf32_matmul else 2
    # The bound is all of the row that meets no small element of the column.
    left = _split(lowering, a, count, lambda magnitude: magnitude * SMALL)
    right = _split(lowering, b, count, lambda magnitude: where(magnitude < SMALL, -SMALL * PEAK, 0))

    def product(at: Point) -> Value:
        row, column = at[:-1], (*at[:-2], at[-1])
        (depth,) = lowering.axes.over(left.halves[0].shape[-1:])
        pairs = [(1, 0), (0, 1), (0, 0)] if count == 2 else [(0, 0)]  # the small terms first
        terms = [left.halves[i][(*row, depth)] * right.halves[j][(*column, depth)] for i, j in pairs]
        scaled = reduced(Contraction("add", torch.float16), [depth], reduce(Value.__add__, terms))
        # The result itself is another such bound.
        safe = (left.bulk[row] >= -right.bulk[column]) | (abs(scaled) >= left.need[row] + right.need[column])
        return Fallback(safe, scaled * (left.unscale[row] * right.unscale[column]), exact(at))

    return product


def _split(lowering: Lowering, source: Tensor, count: int, bulk_of: Callable[[Value], Value]) -> Halves:
    x = aligned(source)
    at = lowering.axes.over(x.shape)
    value = x[at]

    def over_line(reducer: Plain, term: Value) -> Value:
        return reduced(reducer, at[-1:], cast(term, FLOAT))

    peak = over_line(MAX, abs(value))
    unscale = unscale_for(peak)
    scaled = value * op("div", 1, unscale)
    high = narrow(scaled, torch.float16)
    keeps_all_bits = 2.0 ** (-14 + HALF_BITS * (count - 1))
    losses = over_line(SUM, (abs(scaled) < keeps_all_bits) & value.ne(0))
    need = losses * (UNDERFLOW * PEAK * 2.0 ** (HALF_BITS * count))
    need = where(peak.eq(0), -math.inf, where(peak < 2 * WIDEST_SCALE, need, math.nan))  # zeros meet no error
    bulk = over_line(SUM, where(Mask.within(at[-1], source.shape[-1]), bulk_of(abs(scaled)), 0))
    facts = {"unscale": unscale, "need": need, "bulk": bulk - need}
    halves = [("high", high), ("low", scaled - high)][:count]
    stored = lowering.add(
        *((lowering.temporary(name, x.shape, torch.float16, innermost(x)), at, half) for name, half in halves),
        *((lowering.temporary(name, x.shape[:-1], FLOAT), at[:-1], fact) for name, fact in facts.items()),
    )
    lowering.keep_last_apart()
    return Halves(stored[:count], *stored[count:])
