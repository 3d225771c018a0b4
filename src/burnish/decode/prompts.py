"""Cuts a batch's prompts into passes through the model. A pass reads all the weights, however few its tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_OVERHEAD = 1 / 8  # of a chunk: so many tokens take about as long as a pass with next to none


class Pass(NamedTuple):
    rows: slice
    slots: slice

    @property
    def tokens(self) -> int:
        return int((self.rows.stop - self.rows.start) * (self.slots.stop - self.slots.start))


def passes(starts: Sequence[int], length: int, chunk: int, most_rows: int) -> list[Pass]:
    """Row by row, which reads no padding; or several rows at once, if that should be quicker."""

    def in_groups(size: int) -> list[Pass]:
        groups = [slice(row, min(row + size, len(starts))) for row in range(0, len(starts), size)]
        width = chunk // size
        return [
            Pass(rows, slice(first, min(first + width, length)))
            for rows in groups
            for first in range(min(starts[rows]), length, width)
        ]

    ways = map(in_groups, range(1, min(len(starts), most_rows, chunk) + 1))
    return min(ways, key=lambda way: sum(part.tokens + _OVERHEAD * chunk for part in way))
