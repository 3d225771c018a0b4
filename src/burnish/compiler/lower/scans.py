"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from burnish.compiler.ir.reducers import MAX, MIN, SUM, Extreme, OnlineSoftmax, Plain, Reducer, State
from burnish.compiler.ir.values import BOOL, FLOAT, INT, LONG, Scan, Value, cast, const, narrow, op, position, where
from burnish.compiler.lower.site import ONE, Lowering, Point, Rules, Shape, Site, Tensor, require

RULES = Rules()


def _running(
    lowering: Lowering, reducer: Reducer, shape: Shape, dim: int, state: Callable[[Point], State]
) -> list[Tensor]:
    """Each member of the state that has been reached at each point."""
    at = lowering.axes.over(shape)
    if not shape or shape[dim] is ONE:
        return [Tensor(shape, part.dtype, lambda at, n=n: state(at)[n]) for n, part in enumerate(state(at))]  # type: ignore[misc]
    parts = Scan(reducer, at[dim].free, state(at)).parts
    return lowering.add(*((lowering.temporary("scan", shape, part.dtype), at, part) for part in parts))


def _accumulated(reducer: Plain, site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    require(site.dtype != BOOL)

    def term(at: Point) -> State:
        return (x[at] if x.dtype == site.dtype else narrow(x[at], site.dtype),)

    (total,) = _running(site.lowering, reducer, x.shape, x.dim(dim), term)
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
