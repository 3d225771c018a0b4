"""A CPU's way to convolve. Filters are the microkernel's rows, and a run of pixels is loaded as a vector where it lies.

So results come in the order of their memory, and no element of the input is copied more than once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import Contraction
from burnish.compiler.ir.values import FLOAT, Load, Lookup, Mask, Value, masked
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.site import ONE, ZERO, Lowering, Point, Tensor, reduced
from burnish.compiler.lower.sweeps import Convolution, Sweep

CACHE_WAY = 512  # floats; rows that lie a multiple of this apart evict each other


@dataclass(frozen=True)
class Sliding(Contraction):
    """Each term is a load of a weight times a load of a pixel, both float32, and no later fusion changes that.

    The offset of either is one part that depends on the term plus one that does not. Both have the same mask, which
    says which terms a phase has.
    """


def sliding(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    pixel = whole.x.__getitem__ if _can_stay(lowering, whole) else _copied(lowering, whole)
    filters = _packed(lowering, whole)
    channel, *taps = lowering.axes.over([whole.x.shape[2], *(ONE * sweep.taps for sweep in whole.sweeps)])
    # Zeros that pad the filter would make NaN of an infinite pixel.
    own = whole.has_tap(at[4::2], taps)
    weight = masked(filters[(at[1], *at[4::2], at[2], channel, *taps)], own)
    term = weight * masked(pixel((*at[:2], channel, *whole.sources(at, taps))), own)
    return reduced(Sliding("add", FLOAT), [channel, *taps], term)


def _can_stay(lowering: Lowering, whole: Convolution) -> bool:
    """Whether the input is in memory, needs no padding, and has neighbouring results' pixels side by side."""
    at = whole.x.anywhere
    load = whole.x[at]
    if not isinstance(load, Load) or load.buffer.dtype != FLOAT or load.mask.margins or find([load], Lookup):
        return False
    may_be_fused = any(load.buffer in nest.writes and nest.name not in lowering.apart for nest in lowering.nests)
    is_affine = all(load.offset.stride(axis) not in (None, ZERO) for i in at for axis in i.free)
    is_dense = _step(whole.sweeps[-1]) == 1 and [load.offset.stride(axis) for axis in at[-1].free] == [ONE]
    ends = [(first, count + first - 1) for first, count in (sweep.reach for sweep in whole.sweeps)]
    masks = [Mask.within(Index.of(i), n) for pair, n in zip(ends, whole.x.shape[3:], strict=True) for i in pair]
    return is_affine and is_dense and not may_be_fused and not any(mask.margins for mask in masks)


def _copied(lowering: Lowering, whole: Convolution) -> Callable[[Point], Value]:
    """A copy with its padding in place. For a stride of `s`, every `s`th pixel goes to a plane of its own."""
    rank, steps = len(whole.sweeps), [_step(sweep) for sweep in whole.sweeps]
    firsts, extents = zip(*(sweep.reach for sweep in whole.sweeps), strict=True)
    planes = [ONE * min(step, (s.size - 1) * s.dilation + 1) for step, s in zip(steps, whole.sweeps, strict=True)]
    shape = (*whole.x.shape[:3], *planes, *map(Index.ceil_over, extents, steps))

    def element(at: Point) -> Value:
        parts = zip(at[-rank:], steps, at[3:-rank], firsts, strict=True)
        return read_padded(whole.x, (*at[:3], *(i * step + plane + first for i, step, plane, first in parts)), 0)

    copy = lowering.copy("pixels", Tensor(shape, FLOAT, element))

    def pixel(at: Point) -> Value:
        parts = [divmod(i - first, step) for i, first, step in zip(at[3:], firsts, steps, strict=True)]
        return copy[(*at[:3], *(plane for _, plane in parts), *(i for i, _ in parts))]

    return pixel


def _packed(lowering: Lowering, whole: Convolution) -> Tensor:
    """A copy of the filters, indexed [group, *phases, filter, channel, *taps]."""
    rank, (groups, filters, channels) = len(whole.sweeps), whole.filters.shape[:3]
    phases, taps = zip(*((sweep.phases, sweep.taps) for sweep in whole.sweeps), strict=True)
    spare = int(whole.channels * math.prod(taps) % CACHE_WAY == 0)
    shape = (groups, *map(Index.of, phases), filters, channels + spare, *map(Index.of, taps))

    def element(at: Point) -> Value:
        return whole.weight((at[0], at[rank + 1]), at[rank + 2], at[1 : rank + 1], at[-rank:])

    return lowering.copy("filters", Tensor(shape, FLOAT, element))


def _step(sweep: Sweep) -> int:
    """Between the pixels that neighbouring places read."""
    return sweep.stride // sweep.phases
