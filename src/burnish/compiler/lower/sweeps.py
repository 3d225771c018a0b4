"""The geometry of a convolution: which element of the input meets which of the filter, for which result.

A transposed convolution of stride `s` is `s` plain ones along each dimension, one for each *phase* of the result, and
each with its own share of the filter. So a result is named by a *place* and a phase, and is a sum over *taps*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from burnish.compiler.ir.index import Index, product
from burnish.compiler.ir.values import EVERYWHERE, Mask, Value, padded
from burnish.compiler.lower.site import ONE, ZERO, Point, Shape, Tensor


@dataclass(frozen=True)
class Sweep:
    """One dimension of a plain convolution. It has one phase."""

    results: Index
    size: int  # of the filter
    stride: int
    padding: int
    dilation: int

    @property
    def phases(self) -> int:
        return 1

    @property
    def places(self) -> Index:
        return self.results.ceil_over(self.phases)

    @property
    def taps(self) -> int:
        """The most that any phase has."""
        return self.size

    def source(self, place: Index, phase: Index, tap: Index) -> Index:
        """Where the input is read. That may lie outside it."""
        return place * self.stride + tap * self.dilation - self.padding

    def weight(self, phase: Index, tap: Index) -> tuple[Index, Mask]:
        """Where the filter is read, and whether the phase has that tap at all."""
        return tap, EVERYWHERE

    @property
    def visits(self) -> tuple[int, ...]:
        """The shape of the products that all phases of one place need between them."""
        return (self.size,)

    def visit(self, place: Index, *at: Index) -> tuple[Index, Index, Index]:
        """The source and the weight of one of those, and the phase that it belongs to."""
        (weight,) = at
        return self.source(place, ZERO, weight), weight, ZERO

    @cached_property
    def reach(self) -> tuple[int, Index]:
        """The first source, and how many there are from it to the last."""
        corners = [(Index.of(phase), Index.of(tap)) for phase in range(self.phases) for tap in (0, self.taps - 1)]
        first = min(self.source(Index.of(0), *corner).typical for corner in corners)
        last = max((self.source(self.places - 1, *corner) for corner in corners), key=lambda index: index.typical)
        return first, last - first + 1

    def _weight_at(self, distance: Index) -> tuple[Index, Mask]:
        """The element that lies so far into the dilated filter, if one does."""
        at, between = divmod(distance, self.dilation)
        return at, Mask.within(at, Index.of(self.size)).meet(Mask.of([-between]))


@dataclass(frozen=True)
class Blocked(Sweep):
    """Neighbouring results are the phases of one place. They load what they share once, and multiply some zeros."""

    block: int
    multiple: int  # of the count of taps

    @property
    def phases(self) -> int:
        return self.block

    @property
    def taps(self) -> int:
        span = (self.size - 1) * self.dilation + (self.block - 1) * self.stride + 1
        return span + -span % self.multiple

    def source(self, place: Index, phase: Index, tap: Index) -> Index:
        return place * (self.block * self.stride) + tap - self.padding

    def weight(self, phase: Index, tap: Index) -> tuple[Index, Mask]:
        return self._weight_at(tap - phase * self.stride)

    @property
    def visits(self) -> tuple[int, ...]:
        return self.block, self.size

    def visit(self, place: Index, *at: Index) -> tuple[Index, Index, Index]:
        phase, weight = at
        return self.source(place, phase, phase * self.stride + weight * self.dilation), weight, phase


class Transposed(Sweep):
    """Each phase visits its own taps, and no others."""

    @property
    def phases(self) -> int:
        return self.stride

    @property
    def taps(self) -> int:
        return -(-self.size // self._period)

    def source(self, place: Index, phase: Index, tap: Index) -> Index:
        nearest = (phase + self.padding - self._first(phase) * self.dilation) // self.stride
        return place + nearest - tap * (self.dilation // self._common)

    def weight(self, phase: Index, tap: Index) -> tuple[Index, Mask]:
        first = self._first(phase)
        is_met = (-((phase + self.padding) % self._common) + self._common) // self._common
        count = is_met * ((-first + self.size - 1 + self._period) // self._period)
        return first + tap * self._period, Mask.of([count - 1 - tap])

    def visit(self, place: Index, *at: Index) -> tuple[Index, Index, Index]:
        (weight,) = at
        ahead, phase = divmod(weight * self.dilation - self.padding, self.stride)
        return place - ahead, weight, phase

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def _period(self) -> int:
        """The distance, in the filter, between the taps of one phase."""
        return self.stride // self._common

    def _first(self, phase: Index) -> Index:
        inverse = pow(self.dilation // self._common, -1, self._period)
        return (phase + self.padding) // self._common * inverse % self._period


class Joint(Transposed):
    """All phases visit the same sources, so that one tile can hold them side by side. Some taps are then zeros."""

    @property
    def taps(self) -> int:
        return len(self._shifts)

    def source(self, place: Index, phase: Index, tap: Index) -> Index:
        return place + tap * self._shifts.step + self._shifts.start

    def weight(self, phase: Index, tap: Index) -> tuple[Index, Mask]:
        shift = self.source(Index.of(0), phase, tap)
        return self._weight_at(phase + self.padding - shift * self.stride)

    @cached_property
    def _shifts(self) -> range:
        shifts = [-((weight * self.dilation - self.padding) // self.stride) for weight in range(self.size)]
        return range(shifts[-1], shifts[0] + 1, math.gcd(*(shift - shifts[0] for shift in shifts)) or 1)


@dataclass(frozen=True)
class Convolution:
    """`x` is indexed [image, group, channel, *sources], and `filters` [group, filter, channel, *weights].

    A result is named by (image, group, filter, place, phase, place, phase, ...), which is the order of its memory.
    """

    x: Tensor
    filters: Tensor
    sweeps: tuple[Sweep, ...]
    writes_channels_last: bool = False

    @property
    def shape(self) -> Shape:
        sweeps = (extent for sweep in self.sweeps for extent in (sweep.places, ONE * sweep.phases))
        return self.x.shape[0], *self.filters.shape[:2], *sweeps

    @property
    def channels(self) -> int:
        """That one filter reads."""
        return self.x.shape[2].typical

    @property
    def has_channels_last(self) -> bool:
        images, groups, channels, *pixels = self.x.shape
        return self.x.reshaped([images, groups * channels, *pixels]).has_channels_last

    @property
    def terms(self) -> int:
        """Of one result's sum, at most."""
        return self.channels * math.prod(sweep.taps for sweep in self.sweeps)

    @property
    def phases(self) -> int:
        return math.prod(sweep.phases for sweep in self.sweeps)

    @property
    def work(self) -> int:
        return product(self.shape).typical * self.terms

    def joined(self, count: int) -> Convolution:
        """With the phases of the last `count` dimensions side by side."""
        sweeps = list(self.sweeps)
        for dim, sweep in enumerate(sweeps):
            if isinstance(sweep, Transposed) and dim >= len(sweeps) - count:
                sweeps[dim] = Joint(sweep.results, sweep.size, sweep.stride, sweep.padding, sweep.dilation)
        return replace(self, sweeps=tuple(sweeps))

    def blocked(self, block: int, multiple: int) -> Convolution:
        """With `block` neighbours along the last dimension side by side. That must be a plain one."""
        *others, last = self.sweeps
        blocked = Blocked(last.results, last.size, last.stride, last.padding, last.dilation, block, multiple)
        return replace(self, sweeps=(*others, blocked))

    def sources(self, at: Point, taps: Sequence[Index]) -> Point:
        return tuple(sweep.source(*rest) for sweep, *rest in zip(self.sweeps, at[3::2], at[4::2], taps, strict=True))

    def has_tap(self, phases: Sequence[Index], taps: Sequence[Index]) -> Mask:
        masks = (sweep.weight(phase, tap)[1] for sweep, phase, tap in zip(self.sweeps, phases, taps, strict=False))
        return Mask.of(margin for mask in masks for margin in mask.margins)

    def weight(self, filter: Point, channel: Index, phases: Sequence[Index], taps: Sequence[Index]) -> Value:
        """Zero for a tap that the phase lacks, and for a channel past the last."""
        places = [sweep.weight(phase, tap)[0] for sweep, phase, tap in zip(self.sweeps, phases, taps, strict=True)]
        mask = self.has_tap(phases, taps).meet(Mask.within(channel, self.x.shape[2]))
        return padded(self.filters[(*filter, channel, *places)], mask, 0)
