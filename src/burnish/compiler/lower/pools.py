"""Pools: reductions over a window of the last dimensions. The kinds differ only in where their windows lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import torch

from burnish.compiler.ir.index import Index, flatten, product
from burnish.compiler.ir.reducers import MAX, SUM, Extreme, Reducer, State, identity
from burnish.compiler.ir.values import FLOAT, INT, LONG, Mask, Value, cast, narrow, op, padded, position, where
from burnish.compiler.lower.elementwise import divided
from burnish.compiler.lower.movement import for_each
from burnish.compiler.lower.site import Point, Rules, Site, Tensor, require

RULES = Rules()

MOST_OVERLAPPING = 9  # windows over one element, for its gradient to be written out


@dataclass(frozen=True)
class Window:
    """Along one dimension."""

    span: Callable[[Index], tuple[Index, Index]]  # where it starts and stops, for a position in the result
    taps: Index  # how many elements it has at most
    gap: int = 1
    counted: int = 0  # how much padding on each side counts towards an average


def _sliding(size: Index | int, stride: Index | int, padding: int = 0, gap: int = 1, counted: int = 0) -> Window:
    taps = Index.of(size)
    return Window(lambda i: (i * stride - padding, i * stride - padding + (taps - 1) * gap + 1), taps, gap, counted)


def _adaptive(extent: Index, count: Index) -> Window:
    if (size := extent.exactly_over(count)) is not None:
        return _sliding(size, size)
    require(extent.constant and count.constant)
    n, m = extent.typical, count.typical
    widest = max(-(-(i + 1) * n // m) - i * n // m for i in range(m))
    return Window(lambda i: (i * n // m, ((i + 1) * n).ceil_over(m)), Index.of(widest))


def _pooled(
    site: Site, reducer: Reducer, x: Tensor, windows: Sequence[Window], state: Callable[[Point, Mask], State]
) -> Tensor:
    """The last member of the final state. `state` is given a point of `x`, and whether it counts."""
    require(x.dtype.is_floating_point)
    batch = x.rank - len(windows)

    def tap(at: Point) -> State:
        places, margins = list(at[:batch]), []
        for dim, window in enumerate(windows, batch):
            start, stop = window.span(at[dim])
            places.append(place := start + at[dim + len(windows)] * window.gap)
            margins += [place, x.shape[dim] - 1 - place, stop - 1 - place]
        return state(tuple(places), Mask.of(margins))

    shape = (*site.shape, *(window.taps for window in windows))
    last = [1] if batch == 2 and x.has_channels_last else []
    return site.lowering.reduce("pool", reducer, shape, range(x.rank, len(shape)), tap, last)[-1].reshaped(site.shape)


def _greatest(site: Site, x: Tensor, windows: Sequence[Window]) -> list[Tensor]:
    """The values and their places are two reductions, so that the one that goes unused costs nothing."""
    lowest, batch = identity("max", FLOAT), x.rank - len(windows)
    _require_inside(windows, x.shape[batch:])
    counter = _counter(x.shape[batch:])

    def claim(at: Point, inside: Mask) -> State:
        # The first of equal numbers wins, but the last NaN. So a NaN claims its place's complement, which is negative.
        value = padded(narrow(x[at], x.dtype), inside, lowest)
        place = position(flatten(at[batch:], x.shape[batch:]), counter)
        return value, where(inside, where(value.ne(value), ~place, place), identity("min", counter))

    values = _pooled(site, MAX, x, windows, lambda at, inside: (padded(x[at], inside, lowest),))
    if len(site.shapes) == 1:
        return [site.result(values.__getitem__)]
    claims = _pooled(site, Extreme("max"), x, windows, claim)
    places = Tensor(site.shape, LONG, lambda at: cast(op("max", claims[at], ~claims[at]), LONG))
    return [site.result(values.__getitem__), places]


def _average(site: Site, x: Tensor, windows: Sequence[Window], divisor: int | None = None) -> Tensor:
    sums = _pooled(site, SUM, x, windows, lambda at, inside: (padded(x[at], inside, 0),))
    batch = x.rank - len(windows)

    def count(at: Point) -> Value | int:
        lengths = [_length(window, at[dim], x.shape[dim]) for dim, window in enumerate(windows, batch)]
        return reduce(lambda a, b: a * b, lengths)

    return site.result(lambda at: divided(site, sums[at], divisor or count(at)))


def _length(window: Window, i: Index, extent: Index) -> Value | int:
    """How many of a window's elements count."""
    start, stop = window.span(i)
    cuts = [cut for cut in (-start - window.counted, stop - extent - window.counted) if cut.high > 0]
    if not cuts and (length := (stop - start).constant):
        return length
    counter = INT if max(stop.high, extent.high) < 2**30 else LONG
    counted = position(stop - start, counter)
    for cut in cuts:
        counted -= op("max", position(cut, counter), 0)
    return cast(counted, FLOAT)


def _max_pool(
    rank: int, site: Site, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, gap: Any = 1, ceil: bool = False
) -> list[Tensor]:
    return _greatest(site, x, [_sliding(*each) for each in for_each(rank, size, stride or size, padding, gap)])


def _max_pool_gradient(
    rank: int,
    site: Site,
    gradient: Tensor,
    x: Tensor,
    size: Any,
    stride: Any,
    padding: Any,
    gap: Any,
    _: bool,
    places: Tensor,
) -> Tensor:
    """Each element asks the windows over it whether it was their greatest, so nothing is zeroed or scattered."""
    settings, batch = for_each(rank, size, stride or size, padding, gap), x.rank - rank
    spans = [(taps - 1) * apart + 1 for taps, _, _, apart in settings]
    counts = [-(-span // step) for span, (_, step, _, _) in zip(spans, settings, strict=True)]
    require(math.prod(counts) <= MOST_OVERLAPPING)
    _require_inside([_sliding(*each) for each in settings], x.shape[batch:])
    counter = _counter(x.shape[batch:])

    def share(at: Point, earlier: Sequence[int]) -> Value:
        window, margins = list(at[:batch]), []
        for dim, (back, span, (_, step, pad, _)) in enumerate(zip(earlier, spans, settings, strict=True), batch):
            window.append(number := (at[dim] + pad) // step - back)
            margins += [number, gradient.shape[dim] - 1 - number, number * step + span - 1 - pad - at[dim]]
        inside, own = Mask.of(margins), position(flatten(at[batch:], x.shape[batch:]), counter)
        return where(cast(padded(places[window], inside, 0), counter).eq(own), padded(gradient[window], inside, 0), 0)

    overlapping = list(itertools.product(*map(range, counts)))
    gathered = site.result(lambda at: reduce(add, (share(at, earlier) for earlier in overlapping)))
    if site.buffer:  # or else each of its readers would make all those loads again
        gathered = site.lowering.store(gathered, site.buffer)
        site.lowering.keep_last_apart()
    return gathered


def _require_inside(windows: Sequence[Window], extents: Sequence[Index]) -> None:
    """A longer gap could step over all of the input, and PyTorch then gives a place outside it."""
    require(all(window.gap <= extent.low for window, extent in zip(windows, extents, strict=True)))


def _counter(extents: Sequence[Index]) -> torch.dtype:
    return INT if product(extents).high < 2**31 - 1 else LONG


def _average_pool(
    rank: int,
    site: Site,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    settings = for_each(rank, size, stride or size, padding, 1, padding if counts_padding else 0)
    return _average(site, x, [_sliding(*each) for each in settings], divisor)


def _adaptive_pool(pool: Callable[..., Any], rank: int, site: Site, x: Tensor, _: Any) -> Any:
    return pool(site, x, list(map(_adaptive, x.shape[-rank:], site.shape[-rank:])))


for _rank in (1, 2, 3):
    RULES.lowers(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    RULES.lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))
    RULES.lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    RULES.lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, _greatest, _rank))
    RULES.lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, _average, _rank))
