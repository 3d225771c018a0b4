"""Charts as data. Places are percentages, so a page draws them at any width with its text at one size."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, float]

_MOST_TICKS = 6
_MOST_ALIKE = 300  # dots of one style that are each an element with a title. More would be slow to draw.
_MARGIN = 0.06  # of an axis, on each side of the data
_NARROWEST = 1.2  # of a logarithmic axis, from end to end


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    label: Callable[[float], str] = "{:,.10g}".format
    is_logarithmic: bool = True

    @staticmethod
    def around(title: str, values: Iterable[float], label: Callable[[float], str]) -> Axis:
        """Logarithmic, and so without the values that are not positive."""
        known = [value for value in values if 0 < value < math.inf] or [1.0]
        margin = max((max(known) / min(known)) ** _MARGIN, math.sqrt(_NARROWEST * min(known) / max(known)))
        return Axis(title, min(known) / margin, max(known) * margin, label)

    @staticmethod
    def counting(title: str, most: int) -> Axis:
        margin = max(most, 1) * _MARGIN / 2
        return Axis(title, -margin, max(most, 1) + margin, is_logarithmic=False)

    def at(self, value: float) -> float:
        """From 0 to 100. What lies outside is put on the edge."""
        scale = math.log if self.is_logarithmic else float
        inside = min(value, self.high) if value > self.low else self.low
        return round(100 * (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low)), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(value), self.label(value)) for value in self._round_values()]

    def _round_values(self) -> list[float]:
        if self.is_logarithmic and self.high > 4 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for leads in ((1, 2, 5), (1, 3), (1,)):
                values = [lead * 10.0**power for power in powers for lead in leads]
                if len(values := [each for each in values if self.low <= each <= self.high]) <= _MOST_TICKS:
                    break
            return values[:: math.ceil(len(values) / _MOST_TICKS)]
        least = max((self.high - self.low) / _MOST_TICKS, 0 if self.is_logarithmic else 1)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit >= least)
        return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str  # shown under the pointer
    label: str = ""  # shown beside it


class Line(NamedTuple):
    strokes: Sequence[Sequence[Point]]
    style: str
    label: str = ""  # shown over its end


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    lines: list[Line]
    dots: Sequence[Dot]  # the later lie on top

    @property
    def single_dots(self) -> list[Dot]:
        counts = Counter(dot.style for dot in self.dots)
        return [dot for dot in self.dots if counts[dot.style] <= _MOST_ALIKE]

    @property
    def clouds(self) -> list[Line]:
        """The other dots, as strokes of no length with round ends."""
        alike = defaultdict(list)
        for dot in self.dots:
            alike[dot.style].append([(dot.x, dot.y)] * 2)
        return [Line(strokes, f"cloud {style}") for style, strokes in alike.items() if len(strokes) > _MOST_ALIKE]

    def place(self, point: Sequence[float]) -> Point:
        """From the top left."""
        return self.x.at(point[0]), round(100 - self.y.at(point[1]), 2)

    def path(self, line: Line) -> str:
        """Of many strokes, those that nearly coincide are drawn once."""
        form = "{:.1f} {:.1f}" if len(line.strokes) > _MOST_ALIKE else "{:g} {:g}"
        strokes = ("L".join(form.format(*self.place(point)) for point in stroke) for stroke in line.strokes)
        return "".join(f"M{stroke}" for stroke in dict.fromkeys(strokes))


def level(across: Axis, height: float, style: str, label: str) -> Line:
    return Line([[(across.low, height), (across.high, height)]], style, label)
