"""The parts of a model, and how its time is divided among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from burnish.core.report import Anatomy, LeftReport, Operation, RegionReport, Report
from burnish.report import text

_COLOURS = 6


@dataclass(frozen=True)
class Part:
    """A region, or equal calls that are left to PyTorch. Times are of one occurrence."""

    ops: tuple[str, ...]
    origin: str
    count: int
    before: float | None
    after: float | None
    reason: str  # why it stays with PyTorch
    anatomy: Anatomy | None
    region: RegionReport | None = None
    number: int = 0  # its rank by time

    @property
    def name(self) -> str:
        return text.operators(self.ops) or "views"

    @property
    def style(self) -> str:
        return f"part-{self.number if self.number <= _COLOURS else 'other'}"

    @property
    def is_replaced(self) -> bool:
        return bool(self.region and (self.region.kernels or self.region.author or not self.reason))

    @property
    def gain(self) -> float | None:
        return self.before / self.after if self.is_replaced and self.before and self.after else None

    @property
    def lines(self) -> list[tuple[str, str, list[Operation]]]:
        """Each of the user's lines in turn: its place, its text and its operators."""
        operations = self.anatomy.operations if self.anatomy else ()
        return [(*line, list(run)) for line, run in groupby(operations, lambda each: (each.origin, each.text))]


class Slice(NamedTuple):
    style: str
    name: str
    seconds: tuple[float, float]  # before and after, with every occurrence counted
    part: Part | None = None


class Bar(NamedTuple):
    seconds: float
    total: float  # of its slices
    width: float  # in percent, of the longer bar; and that of a slice, of its own bar
    slices: list[tuple[Slice, float]]


def parts_of(report: Report) -> list[Part]:
    """The longest first, but those of other buckets last."""
    parts = [*map(_of_region, report.regions), *map(_of_calls, report.left)]
    parts.sort(key=lambda part: (not _is_met(part, report), -(part.before or 0.0) * part.count))
    return [replace(part, number=number) for number, part in enumerate(parts, 1)]


def in_one_call(parts: Sequence[Part], report: Report) -> list[Part]:
    """Those that were timed."""
    return [part for part in parts if part.before and _is_met(part, report)]


def slices(parts: Sequence[Part], wholes: Sequence[float | None]) -> list[Slice]:
    """`wholes` are the times of a call, before and after."""
    found = [Slice(part.style, part.name, _seconds([part]), part) for part in parts if part.number <= _COLOURS]
    if rest := parts[len(found) :]:
        found.append(Slice("part-other", text.counted(len(rest), "other part"), _seconds(rest)))
    before, after = (max(0.0, (whole or 0.0) - total) for whole, total in zip(wholes, _seconds(parts), strict=True))
    return found + [Slice("between", "outside these parts", (before, after))] * bool(parts and (before or after))


def bars(slices: Sequence[Slice], wholes: Sequence[float | None]) -> list[Bar]:
    """Parts that are timed alone may add up to more than a call, and then only their proportions are kept."""
    totals = [sum(each.seconds[side] for each in slices) for side in (0, 1)]
    lengths = [whole or total for whole, total in zip(wholes, totals, strict=True)]
    return [
        Bar(length, total, 100 * length / max(lengths), [(each, 100 * each.seconds[side] / total) for each in slices])
        for side, (length, total) in enumerate(zip(lengths, totals, strict=True))
        if total
    ]


def _is_met(part: Part, report: Report) -> bool:
    """Where sizes vary, a call meets the regions of only one bucket."""
    return not part.region or part.region.sizes == (report.bucket or report.regions[0].sizes)


def _seconds(parts: Sequence[Part]) -> tuple[float, float]:
    before = sum(part.count * (part.before or 0.0) for part in parts)
    return before, sum(part.count * (part.after or part.before or 0.0) for part in parts)


def _of_region(region: RegionReport) -> Part:
    times = region.reference_seconds, region.seconds
    return Part(region.ops, region.origin, region.count, *times, region.reason, region.anatomy, region)


def _of_calls(left: LeftReport) -> Part:
    ops = tuple(each.op.removeprefix("aten.").rpartition(".")[0] for each in left.anatomy.operations)
    origin = next((each.origin for each in left.anatomy.operations), "")
    return Part(ops, origin, left.count, left.seconds, left.seconds, left.reason, left.anatomy)
