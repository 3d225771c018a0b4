"""Interpolation to another size: a weighted sum of a few elements along each of the last dimensions.

PyTorch finds those elements in float32, and its rounding sometimes moves one. So its choices are tabulated, and the
index is an exact quotient with a step added wherever the table departs from that. Nothing is looked up at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from burnish.compiler.ir.index import Index, total
from burnish.compiler.ir.values import FLOAT, INT, LONG, Value, cast, const, op, position
from burnish.compiler.lower.movement import reached
from burnish.compiler.lower.site import Point, Rules, Site, Tensor, replaced, require

RULES = Rules()
MOST_STEPS = 8
CUBIC = -0.75  # the slope of PyTorch's cubic kernel at a distance of one

Taps = Sequence[tuple[Index, Value]]  # positions in the source, and their weights


@dataclass(frozen=True)
class Line:
    """Position `i` of the result lies at `(slope * i + start) / unit` in the source."""

    slope: int
    start: int
    unit: int

    @staticmethod
    def of(slope: Fraction, start: Fraction) -> Line:
        unit = int(np.lcm(slope.denominator, start.denominator))
        return Line(int(slope * unit), int(start * unit), unit)

    def fitted(self, table: np.ndarray, i: Index) -> Index:
        """`table[i]`, for a table that mostly follows the line."""
        departures = table - (np.arange(len(table)) * self.slope + self.start) // self.unit
        steps = np.diff(departures)
        require(np.count_nonzero(steps) <= MOST_STEPS)
        taken = (reached(i - int(at + 1), len(table)) * int(steps[at]) for at in np.flatnonzero(steps))
        return (i * self.slope + self.start) // self.unit + int(departures[0]) + total(taken)

    def beyond(self, table: np.ndarray, i: Index) -> Value:
        """How far the line lies past `table[i]`."""
        whole, rest = divmod(i * self.slope + self.start, self.unit)
        distance = rest + (whole - self.fitted(table, i)) * self.unit
        return cast(position(distance, INT if distance.high < 2**31 else LONG), FLOAT) * (1 / self.unit)


def _scale(n: int, m: int, factor: float | None) -> tuple[Fraction, np.float32]:
    """The source's elements to one of the result's: exactly, and as PyTorch has it."""
    if factor is None:
        return Fraction(n, m), np.float32(n) / np.float32(m)
    return Fraction(1 / factor).limit_denominator(1 << 20), np.float32(1 / factor)


def _centres(scale: np.float32, m: int) -> list[np.ndarray]:
    """Where each element's centre lies. PyTorch may have been built with a fused multiply-add, or without."""
    exact = (np.arange(m) + 0.5) * float(scale)
    return [exact.astype(np.float32) - np.float32(0.5), (exact - 0.5).astype(np.float32)]


def _agreed(readings: Sequence[np.ndarray], low: int, high: int) -> np.ndarray:
    """The elements at these positions, if all of PyTorch's kernels choose the same."""
    first, *others = (np.floor(reading).astype(np.int64).clip(low, high) for reading in readings)
    require(all(np.array_equal(first, other) for other in others))
    return first


def _nearest(centred: bool, site: Site, n: int, m: int, factor: float | None) -> Callable[[Index], Taps]:
    slope, scale = _scale(n, m, factor)
    readings = [(np.arange(m, dtype=np.float32) + np.float32(centred / 2)) * scale]
    if centred and site.lowering.device.kind == "cpu":
        readings += [centre + np.float32(0.5) for centre in _centres(scale, m)]
    if m in (n, 2 * n):  # some kernels then ignore the factor
        readings.append(np.arange(m) * n // m)
    table = _agreed(readings, 0, n - 1)
    line = Line.of(slope, slope / 2 if centred and slope.numerator > 1 else Fraction())
    return lambda i: [(line.fitted(table, i), const(1, FLOAT))]


def _between(n: int, m: int, corners: bool, factor: float | None, low: int) -> tuple[Line, np.ndarray]:
    """The line, and the element at or before each of its points."""
    if corners:
        slope, scale = _scale(n - 1, m - 1, None) if m > 1 else _scale(0, 1, None)
        return Line.of(slope, Fraction()), _agreed([np.arange(m, dtype=np.float32) * scale], low, n - 1)
    slope, scale = _scale(n, m, factor)
    require(m != n or slope == 1)  # some kernels then ignore the factor
    return Line.of(slope, (slope - 1) / 2), _agreed(_centres(scale, m), low, n - 1)


def _linear(corners: bool, site: Site, n: int, m: int, factor: float | None) -> Callable[[Index], Taps]:
    line, before = _between(n, m, corners, factor, 0)
    after = before if m == n and site.lowering.device.kind == "cpu" else np.minimum(before + 1, n - 1)

    def taps(i: Index) -> Taps:
        share = op("max", line.beyond(before, i), 0)
        return [(line.fitted(before, i), 1 - share), (line.fitted(after, i), share)]

    return taps


def _cubic(corners: bool, site: Site, n: int, m: int, factor: float | None) -> Callable[[Index], Taps]:
    line, before = _between(n, m, corners, factor, -1)

    def near(d: Value) -> Value:
        return ((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1

    def taps(i: Index) -> Taps:
        t = line.beyond(before, i)
        weights = [CUBIC * t * (1 - t) * (1 - t), near(t), near(1 - t), CUBIC * t * t * (1 - t)]
        return [(line.fitted((before + k).clip(0, n - 1), i), weight) for k, weight in enumerate(weights, -1)]

    return taps


def _along(x: Tensor, dim: int, extent: Index, taps: Callable[[Index], Taps]) -> Tensor:
    def value(at: Point) -> Value:
        return reduce(Value.__add__, (x[replaced(at, dim, i)] * weight for i, weight in taps(at[dim])))

    return Tensor(replaced(x.shape, dim, extent), x.dtype, value)


def _resampled(kind: Callable[..., Any], setting: bool, site: Site, x: Tensor, _: Any, *factors: Any) -> Tensor:
    require(x.dtype.is_floating_point or kind is _nearest)
    require(all(extent.constant for extent in (*x.shape[2:], *site.shape[2:])))
    given, result = dict(enumerate(factors, 2)), x
    for dim in reversed(range(2, x.rank)):
        n, m, factor = x.shape[dim].typical, site.shape[dim].typical, given.get(dim)
        require(factor is None or (isinstance(factor, float) and int(n * factor) == m))
        result = _along(result, dim, site.shape[dim], kind(setting, site, n, m, factor))
    return x if x.shape == site.shape and site.lowering.device.kind == "cuda" else result


def _interpolated(kind: Callable[..., Any], site: Site, x: Tensor, size: Any, corners: bool, *factors: Any) -> Tensor:
    return _resampled(kind, corners, site, x, size, *factors)


for _rank, _linear_name in enumerate(["linear", "bilinear", "trilinear"], 1):
    RULES.lowers(f"upsample_nearest{_rank}d")(partial(_resampled, _nearest, False))
    RULES.lowers(f"_upsample_nearest_exact{_rank}d")(partial(_resampled, _nearest, True))
    RULES.lowers(f"upsample_{_linear_name}{_rank}d")(partial(_interpolated, _linear))
RULES.lowers("upsample_bicubic2d")(partial(_interpolated, _cubic))
