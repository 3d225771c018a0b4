"""A search in pictures: its progress over the whole model, and the tree of candidates for each part."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from burnish.core.report import SearchReport, Tried
from burnish.report import text
from burnish.report.page.charts import Axis, Chart, Dot, Line, Point, level
from burnish.report.page.rendering import duration

_WORST_SHOWN = 3  # times the longest that matters; slower candidates lie on a chart's edge


class Row(NamedTuple):
    place: int
    depth: int
    tried: Tried
    status: str
    gain: float | None  # over PyTorch


@dataclass(frozen=True)
class Family:
    """The candidates of one search, as a tree."""

    search: SearchReport

    @cached_property
    def rows(self) -> list[Row]:
        """Each candidate after its parent, and before its parent's later children."""
        search, children = self.search, defaultdict(list)
        for place in range(len(search.candidates)):
            children[self._parent(place)].append(place)
        rows, waiting = [], [(place, 0) for place in reversed(children[None])]
        while waiting:
            place, depth = waiting.pop()
            tried = search.candidates[place]
            gain = search.reference_seconds / tried.seconds if search.reference_seconds and tried.seconds else None
            rows.append(Row(place, depth, tried, "best" if place == search.winner else status(tried), gain))
            waiting += [(child, depth + 1) for child in reversed(children[place])]
        return rows

    @property
    def fates(self) -> list[tuple[str, int]]:
        """Why the others did not win, the most common first."""
        others = [row.tried for row in self.rows if row.status != "best"]
        return Counter(tried.verdict.reason for tried in others if tried.verdict and not stands(tried)).most_common()

    @property
    def outrun(self) -> int:
        return sum(stands(row.tried) and row.status != "best" for row in self.rows)

    @property
    def best(self) -> Row | None:
        return next((row for row in self.rows if row.status == "best"), None)

    @property
    def chart(self) -> Chart:
        reference = self.search.reference_seconds
        x = Axis.counting("Steps from a starting point", max(row.depth for row in self.rows))
        y = _time_axis([row.tried.seconds or 0.0 for row in self.rows], reference)
        points = {row.place: (row.depth, row.tried.seconds or math.inf) for row in self.rows}
        edges = [[points[parent], points[place]] for place in points if (parent := self._parent(place)) is not None]
        lines = [Line(edges, "link"), Line([[points[place] for place in self._ancestry()]], "best")]
        dots = [
            Dot(*points[row.place], row.status, _title(row.tried, row.place))
            for row in sorted(self.rows, key=lambda row: (row.status == "best", row.status != "timed"))
        ]
        levels = [level(x, reference, "reference", "PyTorch")] if reference else []
        return Chart(x, y, [*levels, *(line for line in lines if any(line.strokes))], dots)

    def _parent(self, place: int) -> int | None:
        parent = self.search.candidates[place].parent
        return parent if parent is not None and 0 <= parent < place else None

    def _ancestry(self) -> Iterator[int]:
        place = self.best.place if self.best else None
        while place is not None:
            yield place
            place = self._parent(place)


def stands(tried: Tried) -> bool:
    return tried.verdict is None or tried.verdict.passed


def status(tried: Tried) -> str:
    return tried.verdict.status if tried.verdict else "timed"


def progress(searches: Sequence[SearchReport]) -> Chart | None:
    """After each of the compiler's candidates, what all regions together take. Agents' pieces overlap: none adds up."""
    ours = [search for search in searches if search.reference_seconds and not search.by_agents]
    bests = [search.reference_seconds or 0.0 for search in ours]
    start = total = sum(search.count * best for search, best in zip(ours, bests, strict=True))
    turns = [(one.moment or 0, place, at) for at, each in enumerate(ours) for place, one in enumerate(each.candidates)]
    if not turns:
        return None
    steps: list[Point] = [(0, start)]
    dots = []
    for turn, (_, place, at) in enumerate(sorted(turns), 1):
        search, tried = ours[at], ours[at].candidates[place]
        with_it = total + search.count * (tried.seconds - bests[at]) if tried.seconds else math.inf
        is_better = stands(tried) and with_it < total
        if is_better and tried.seconds:
            steps += [(turn, total), (turn, with_it)]
            total, bests[at] = with_it, tried.seconds
        style = "better" if is_better else "timed" if stands(tried) else status(tried)
        dots.append(Dot(turn, with_it, style, f"{text.operators(search.ops)}, {_title(tried, place)}"))
    x, y = Axis.counting("Candidates tried", len(turns)), _time_axis([dot.y for dot in dots], start)
    lines = [level(x, start, "reference", "PyTorch"), Line([[*steps, (len(turns), total)]], "best")]
    return Chart(x, y, lines, sorted(dots, key=lambda dot: (dot.style == "better", dot.style != "timed")))


def _time_axis(seconds: Sequence[float], reference: float | None) -> Axis:
    known = [each for each in seconds if 0 < each < math.inf]
    longest = _WORST_SHOWN * max(reference or 0.0, min(known, default=0.0)) if reference else math.inf
    return Axis.around(
        "", [1.1 * (reference or 0.0), reference or 0.0, *(min(each, longest) for each in known)], duration
    )


def _title(tried: Tried, place: int) -> str:
    return f"#{place + 1} {tried.change[:120]}: {duration(tried.seconds) if stands(tried) else status(tried)}"
