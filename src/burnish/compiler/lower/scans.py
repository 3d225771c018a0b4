"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish.compiler.ir.index import product
from burnish.compiler.ir.reducers import MAX, MIN, SUM, Extreme, OnlineSoftmax, Plain, Reducer, State
from burnish.compiler.ir.values import (
    BOOL,
    FLOAT,
    INT,
    LONG,
    Mask,
    Scan,
    Value,
    cast,
    const,
    narrow,
    op,
    padded,
    position,
    where,
)
from burnish.compiler.lower.site import ONE, Lowering, Point, Rules, Shape, Site, Tensor, members, replaced, require

RULES = Rules()
SHARE = 4096  # of a long row, for one program
FEWEST_SHARES = 16  # for two more launches to pay
LANES_ACROSS = 32  # the neighbouring rows that one program takes when they interleave

States = Callable[[Point], State]


@dataclass(frozen=True)
class RunningProduct(Reducer):
    """State: the product, and what it would be if every finite term but zero were 1 or -1.

    A product taken in order stays zero or infinite, however far the later terms alone would overflow or underflow.
    """

    def identity(self, like: State) -> State:
        return (const(1, FLOAT),) * 2

    def combine(self, a: State, b: State) -> State:
        return a[0] * where((a[0] + a[0]).eq(a[0]), b[1], b[0]), a[1] * b[1]

    @staticmethod
    def of(term: Value) -> State:
        return term, where(abs(term).eq(math.inf), term, where(term > 0, 1.0, where(term < 0, -1.0, term)))


def _running(lowering: Lowering, reducer: Reducer, shape: Shape, dim: int, state: States) -> list[Tensor]:
    """Each member of the state that has been reached at each point."""
    if not shape or shape[dim] is ONE:
        return members(shape, state(lowering.axes.over(shape)), state)
    programs = product(shape[:dim]).typical * product(shape[dim + 1 :]).ceil_over(LANES_ACROSS).typical
    is_idle = lowering.device.kind == "cuda" and programs < lowering.device.cores
    # A share's product would be folded out of order, and could overflow where no run of its terms does.
    if is_idle and (shape[dim].constant or 0) >= FEWEST_SHARES * SHARE and reducer != RunningProduct():
        return _in_shares(lowering, reducer, shape, dim, state)
    return _in_one_pass(lowering, reducer, shape, dim, state)


def _in_one_pass(lowering: Lowering, reducer: Reducer, shape: Shape, dim: int, state: States) -> list[Tensor]:
    at = lowering.axes.over(shape)
    parts = Scan(reducer, at[dim].free, state(at)).parts
    return lowering.add(*((lowering.temporary("scan", shape, part.dtype), at, part) for part in parts))


def _in_shares(lowering: Lowering, reducer: Reducer, shape: Shape, dim: int, state: States) -> list[Tensor]:
    """A few long rows fill the device if they are cut up: each share starts from the total of those before it."""

    def where_inside(inside: Mask, state: State) -> State:
        return tuple(padded(part, inside, none) for part, none in zip(state, reducer.identity(state), strict=True))

    def in_share(at: Point) -> State:
        place = at[dim] * SHARE + at[dim + 1]
        return where_inside(Mask.within(place, shape[dim]), state((*at[:dim], place, *at[dim + 2 :])))

    def of_previous(at: Point) -> State:
        previous = replaced(at, dim, at[dim] - 1)
        return where_inside(Mask.of([previous[dim]]), tuple(total[previous] for total in totals))

    def joined(at: Point) -> State:
        at = replaced(at, dim, *divmod(at[dim], SHARE))
        return reducer.combine(*(tuple(part[at] for part in parts) for parts in (before, within)))

    cut = replaced(shape, dim, shape[dim].ceil_over(SHARE), ONE * SHARE)
    totals = lowering.reduce("share", reducer, cut, [dim + 1], in_share)
    before = _in_one_pass(lowering, reducer, totals[0].shape, dim, of_previous)
    lowering.keep_last_apart()
    within = _in_one_pass(lowering, reducer, cut, dim + 1, in_share)
    return members(shape, within, joined)


def _accumulated(reducer: Plain, site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    require(site.dtype != BOOL)
    can_overflow = reducer != SUM and site.dtype.is_floating_point

    def term(at: Point) -> State:
        value = x[at] if x.dtype == site.dtype else narrow(x[at], site.dtype)
        return RunningProduct.of(value) if can_overflow else (value,)

    total, *_ = _running(site.lowering, RunningProduct() if can_overflow else reducer, x.shape, x.dim(dim), term)
    return site.result(lambda at: total[at] if site.dtype.is_floating_point else narrow(total[at], site.dtype))


def _extreme(reducer: Plain, site: Site, x: Tensor, dim: int) -> list[Tensor]:
    """Two scans, so that the one whose result goes unused costs nothing."""
    require(x.rank)
    counter = INT if x.shape[dim].high < 2**31 - 1 else LONG

    def value(at: Point) -> Value:
        return cast(x[at], INT) if x.dtype == BOOL else narrow(x[at], x.dtype)

    def placed(at: Point) -> State:
        return value(at), position(-at[dim], counter)  # negated, since the last of equals wins

    (best,) = _running(site.lowering, reducer, x.shape, x.dim(dim), lambda at: (value(at),))
    _, place = _running(site.lowering, Extreme(reducer.operation), x.shape, x.dim(dim), placed)
    return [site.result(lambda at: cast(best[at], x.dtype)), Tensor(x.shape, LONG, lambda at: cast(-place[at], LONG))]


RULES.lowers("cumsum")(partial(_accumulated, SUM))
RULES.lowers("cumprod")(partial(_accumulated, Plain("mul")))
RULES.lowers("cummax")(partial(_extreme, MAX))
RULES.lowers("cummin")(partial(_extreme, MIN))


@RULES.lowers("logcumsumexp")
def logcumsumexp(site: Site, x: Tensor, dim: int) -> Tensor:
    require(x.dtype.is_floating_point)
    peak, total = _running(site.lowering, OnlineSoftmax(), x.shape, x.dim(dim), lambda at: (x[at], const(1, FLOAT)))
    return site.result(lambda at: where(abs(peak[at]).eq(math.inf), peak[at], op("log", total[at]) + peak[at]))
