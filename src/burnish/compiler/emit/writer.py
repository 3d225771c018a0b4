"""What both emitters need: lines in nested blocks, and names for values that last as long as their block."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import count

import numpy

from burnish.compiler.emit.rounding import shared_values
from burnish.compiler.ir.index import Index, Variable
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Lookup
from burnish.compiler.schedule.tiling import Tiling
from burnish.compiler.tiles import Program, operands, statements


class Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.tilings = program, program.tilings
        self.shared = shared_values(program)
        self.lines: list[str] = []
        self.names: ChainMap[Hashable, str] = ChainMap()
        self._depth, self._numbers = 1, count()
        # By position, so that equal kernels have equal source and none of a user's text gets into it.
        self.buffers = {buffer: f"in{number}" for number, buffer in enumerate(program.nest.reads)}
        self.buffers |= {buffer: f"out{number}" for number, buffer in enumerate(program.nest.writes)}
        self.sizes = {variable: f"size{number}" for number, variable in enumerate(variables(program))}

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, label: str = "v") -> str:
        return f"{label}{next(self._numbers)}"

    @contextmanager
    def block(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(opening)
        self._depth, self.names = self._depth + 1, self.names.new_child()
        yield
        self._depth, self.names = self._depth - 1, self.names.parents
        if closing:
            self.line(closing)


def variables(program: Program) -> list[Variable]:
    roots = [root for statement in statements(program.body) for root in operands(statement)]
    extents = [axis.extent for axis in program.tilings] + [lookup.extent for lookup in find(roots, Lookup)]
    return sorted(find([*roots, *extents, program.number.extent], Variable), key=str)


def trip_limits(tiling: Tiling, limit: Index | None = None) -> list[Index]:
    """A loop's count of trips is the least of these. The last share of a divided axis may be short."""
    if not tiling.block or tiling.trips is None:
        return [limit or tiling.tiles]
    is_even = tiling.tiles.exactly_over(tiling.trips) is not None
    return [Index.of(tiling.trips), *([] if is_even else [tiling.tiles - Index.of(tiling.block) * tiling.trips])]


def first_position(tiling: Tiling) -> Index:
    """Where a program's share of an axis begins."""
    return Index.of(tiling.block or 0) * (tiling.tile * (tiling.trips or 0))


def grouped(text: str) -> str:
    return text if text.isalnum() or text.isidentifier() else f"({text})"


def shortest(value: float) -> str:
    """The fewest digits that read back as this float32."""
    return str(numpy.float32(value))
