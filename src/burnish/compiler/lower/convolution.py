"""Convolutions. Each is a sum of products over windowed loads, and a recipe says how those reach the multiplier.

A recipe is a way, and may ask for several results to lie side by side in a tile, at the price of some taps of zero.
"channels_last:1" joins a transposed convolution's phases along one dimension, the last; with none, each program writes
only every so many elements of a row. "channels_last*4" joins four neighbours of a plain one that has few filters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from burnish.compiler.ir.index import Index, product, unflatten
from burnish.compiler.ir.reducers import MAX, SUM, Contraction
from burnish.compiler.ir.values import FLOAT, Fallback, Mask, Value, masked, padded, where
from burnish.compiler.lower.by_channels import packed, winograd
from burnish.compiler.lower.matmul import permitted, prologue
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.narrowing import sampled_unscale, to_half, unscale_for
from burnish.compiler.lower.operands import SHORTEST_DEPTH
from burnish.compiler.lower.recipe import Recipe
from burnish.compiler.lower.site import ONE, Lowering, Point, Rules, Site, Tensor, reduced, require
from burnish.compiler.lower.sliding import sliding
from burnish.compiler.lower.sweeps import Convolution, Sweep, Transposed

RULES = Rules()

VECTOR = 8  # of 16-bit channels, in one load

# The value of a result, before the bias.
Way = Callable[[Lowering, Convolution, Point], Value]


@RULES.lowers("convolution")
def convolution(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> Tensor:
    lowering, rank = site.lowering, weight.rank - 2
    numbers = [list(each) * (rank // len(each)) for each in (stride, padding, dilation)]
    require(site.dtype.is_floating_point and x.dtype == weight.dtype == site.dtype and x.rank == weight.rank)
    require(all(n.constant for n in weight.shape) and all(isinstance(n, int) for each in numbers for n in each))
    filters = weight.reshaped([ONE * groups, weight.shape[0] // groups, *weight.shape[1:]])
    sweeps = tuple(map(Sweep, site.shape[2:], (extent.typical for extent in weight.shape[2:]), *numbers))
    if transposed:
        filters, sweeps = _turned(filters, sweeps)
    x = prologue(lowering, x, last=[1] * x.has_channels_last)
    x = x.reshaped([x.shape[0], ONE * groups, x.shape[1] // groups, *x.shape[2:]])
    whole = Convolution(x, filters, sweeps, site.has_channels_last)
    lowering.convolutions.append(whole)

    way, whole = _arranged(whole, lowering.recipe)
    at = lowering.axes.over(whole.shape)
    value = WAYS[way](lowering, whole, at)
    if bias is not None:
        value = value + bias.reshaped(filters.shape[:2])[at[1:3]]
    last = (1, 2) if way != "sliding" and (site.has_channels_last or x.has_channels_last) else ()
    (sums,) = lowering.add((lowering.temporary("convolution", whole.shape, site.dtype, last), at, value))

    def named(at: Point) -> Point:
        parts = (part for i, sweep in zip(at[2:], whole.sweeps, strict=True) for part in divmod(i, sweep.phases))
        return at[0], *divmod(at[1], filters.shape[1]), *parts

    return sums.reindexed(site.shape, named)


def _turned(filters: Tensor, sweeps: Sequence[Sweep]) -> tuple[Tensor, tuple[Sweep, ...]]:
    """A transposed convolution's. Along a dimension of stride one it is a plain one, with the filter reversed."""

    def turned(sweep: Sweep) -> Sweep:
        if sweep.stride > 1:
            return Transposed(sweep.results, sweep.size, sweep.stride, sweep.padding, sweep.dilation)
        return replace(sweep, padding=(sweep.size - 1) * sweep.dilation - sweep.padding)

    def source(at: Point) -> Point:
        weights = (i if sweep.stride > 1 else -i + sweep.size - 1 for i, sweep in zip(at[3:], sweeps, strict=True))
        return at[0], at[2], at[1], *weights

    groups, channels, count, *sizes = filters.shape
    return filters.reindexed((groups, count, channels, *sizes), source), tuple(map(turned, sweeps))


def _arranged(whole: Convolution, recipe: Recipe) -> tuple[str, Convolution]:
    """The way that a recipe names, and the convolution as that is to see it."""
    if recipe.way == "summed" or not (is_matrix(whole) or recipe.way == "sliding"):
        return "summed", whole
    if recipe.block:
        whole = whole.blocked(recipe.block, multiple=max(1, VECTOR // _aligned(whole.channels)))
    return recipe.way, whole.joined(recipe.count or 0)


def _aligned(channels: int) -> int:
    """So that each pixel fills whole vectors, or a whole number of pixels fills one."""
    return channels + -channels % min(VECTOR, 1 << (channels - 1).bit_length())


def is_matrix(whole: Convolution) -> bool:
    """Whether a group has several filters, places and terms, that vary. A depthwise convolution's has not."""
    x, filters = (set(tensor[tensor.anywhere].free) for tensor in (whole.x, whole.filters))
    varies = all(i.free <= free for tensor, free in ((whole.x, x), (whole.filters, filters)) for i in tensor.anywhere)
    places = product([whole.shape[0], *whole.shape[3::2]])
    return varies and min(whole.shape[2].low, places.low) > 1 and whole.terms > 1


def _summed(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    """By plain multiply-adds."""
    if whole.x.has_channels_last:  # so that neighbouring results find their weights side by side
        whole = replace(whole, filters=lowering.copy("filters", whole.filters, last=(0, 1)))
    channel, *taps = lowering.axes.over([whole.x.shape[2], *(ONE * sweep.taps for sweep in whole.sweeps)])
    element = read_padded(whole.x, (*at[:2], channel, *whole.sources(at, taps)), 0)
    term = padded(element, whole.has_tap(at[4::2], taps), 0) * whole.weight(at[1:3], channel, at[4::2], taps)
    return reduced(SUM, [channel, *taps], term)


def _direct(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    """The input is read where it lies, and once for every tap."""
    reducer, rounded = permitted(lowering, whole.x.dtype, lowering.precision.tf32_convolution)

    def element(channel: Index, sources: Point) -> Value:
        return rounded(read_padded(whole.x, (*at[:2], channel, *sources), 0))

    filters = packed_filters(lowering, whole, whole.channels, reducer.operands, lambda value, _: rounded(value))
    steps = len(whole.sweeps) if whole.channels >= SHORTEST_DEPTH else 0
    sums = contracted(lowering, whole, at, element, filters, reducer, steps)
    return checked(lowering, whole, at, sums) if whole.phases > 1 else sums


def _channels_last(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    """A first kernel copies the input to 16 bits, with its channels last and its padding in place.

    Every load of the main loop is then an aligned vector, with no mask.
    """
    x, channels = whole.x, _aligned(whole.channels)
    dtype = x.dtype if x.dtype != FLOAT else torch.bfloat16 if lowering.precision.bf16 else torch.float16
    is_scaled = x.dtype == FLOAT and dtype == torch.float16
    require(not is_scaled or lowering.precision.tf32_convolution)
    if is_scaled:
        unscale, unscales = sampled_unscale(lowering, x), _unscales(lowering, whole.filters)
    firsts, extents = zip(*(sweep.reach for sweep in whole.sweeps), strict=True)

    def copied(at: Point) -> Value:
        value = read_padded(x, (*at[:2], at[-1], *(i + first for i, first in zip(at[2:], firsts, strict=False))), 0)
        return to_half(value, unscale) if is_scaled else value

    def weight(value: Value, filter: Point) -> Value:
        return to_half(value, unscales[filter]) if is_scaled else value

    copy = lowering.copy("channels_last", Tensor((*x.shape[:2], *extents, ONE * channels), dtype, copied))

    def element(channel: Index, sources: Point) -> Value:
        return copy[(*at[:2], *(i - first for i, first in zip(sources, firsts, strict=True)), channel)]

    filters = packed_filters(lowering, whole, channels, dtype, weight)
    sums = contracted(lowering, whole, at, element, filters, Contraction("add", dtype))
    if is_scaled:
        return checked(lowering, whole, at, sums, unscale * unscales[at[1:3]])
    return checked(lowering, whole, at, sums) if whole.phases > 1 else sums


WAYS: dict[str, Way] = {
    "summed": _summed,
    "direct": _direct,
    "channels_last": _channels_last,
    "sliding": sliding,
    "packed": packed,
    "winograd": winograd,
}


def packed_filters(
    lowering: Lowering, whole: Convolution, channels: int, dtype: torch.dtype, convert: Callable[[Value, Point], Value]
) -> Tensor:
    """Indexed [group, filter, *phases, *taps, channel]. A copy, unless they lie so, as those of one tap do."""
    rank = len(whole.sweeps)
    sizes = [*(sweep.phases for sweep in whole.sweeps), *(sweep.taps for sweep in whole.sweeps), channels]
    shape = (*whole.filters.shape[:2], *map(Index.of, sizes))

    def element(at: Point) -> Value:
        return convert(whole.weight(at[:2], at[-1], at[2 : 2 + rank], at[2 + rank : -1]), at[:2])

    filters = Tensor(shape, dtype, element)
    return filters if filters.is_dense else lowering.copy("filters", filters)


def contracted(
    lowering: Lowering,
    whole: Convolution,
    at: Point,
    element: Callable[[Index, Point], Value],
    filters: Tensor,
    reducer: Contraction,
    steps: int = 0,
) -> Value:
    """The taps of the first `steps` dimensions are walked one by one, and the rest join the channels as the depth.

    Taps that differ by phase are always walked, so that each phase can stop after its own.
    """
    apart = max((dim + 1 for dim, sweep in enumerate(whole.sweeps) if type(sweep) is Transposed), default=0)
    steps, extents = max(steps, apart), filters.shape[-1 - len(whole.sweeps) :]
    *walked, depth = lowering.axes.over([*extents[:steps], product(extents[steps:])])
    *taps, channel = *walked, *unflatten(depth, extents[steps:])
    own = replace(whole, sweeps=whole.sweeps[:apart]).has_tap(at[4::2], walked)
    weight = masked(filters[(*at[1:3], *at[4::2], *taps, channel)], own)
    return reduced(reducer, [*walked, depth], element(channel, whole.sources(at, taps)) * weight)


def checked(lowering: Lowering, whole: Convolution, at: Point, sums: Value, factor: Value | int = 1) -> Value:
    """A tile that is not all finite is computed again, from the operands as they came and with no tap that is zero."""
    reducer, rounded = permitted(lowering, whole.x.dtype, lowering.precision.tf32_convolution)
    extents = [whole.x.shape[2], *(ONE * extent for sweep in whole.sweeps for extent in sweep.visits)]
    if whole.phases == 1:  # one sum, in the order of the filter's memory
        depth, *steps = lowering.axes.over([product(extents)])
        channel, *numbers = unflatten(depth, extents)
    else:  # a loop for each dimension: with one counter that was divided among them, Triton 3.6 gave wrong sums
        channel, *numbers = depth, *steps = lowering.axes.over(extents)
    counters = iter(numbers)
    visits = [
        sweep.visit(place, *islice(counters, len(sweep.visits)))
        for sweep, place in zip(whole.sweeps, at[3::2], strict=True)
    ]
    sources, weights, phases = zip(*visits, strict=True)
    element = read_padded(whole.x, (*at[:2], channel, *sources), 0)
    exact = reduced(reducer, [depth], rounded(element) * rounded(whole.filters[(*at[1:3], channel, *weights)]))
    is_own = Mask.of(margin for a, b in zip(phases, at[4::2], strict=True) for margin in (a - b, b - a))
    exact = reduced(SUM, steps, where(is_own, exact, 0))
    return Fallback(abs(sums) < math.inf, sums * factor, exact)


def _unscales(lowering: Lowering, filters: Tensor) -> Tensor:
    at = lowering.axes.over(filters.shape)
    peak = reduced(MAX, at[2:], abs(filters[at]))
    (stored,) = lowering.add((lowering.temporary("unscales", filters.shape[:2], FLOAT), at[:2], unscale_for(peak)))
    lowering.keep_last_apart()
    return stored
