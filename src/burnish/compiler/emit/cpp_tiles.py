"""Prints the loops over a tile as C++, and the arrays on the stack that hold one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from burnish.compiler.emit.cpp_values import TYPES, Place, Values
from burnish.compiler.ir.index import Axis, Index, flatten
from burnish.compiler.ir.values import Value
from burnish.compiler.schedule.tiling import elements
from burnish.compiler.tiles import Var

MOST_UNROLLED = 4


class Tiles(Values):
    def _enter(self, axis: Axis, start: str) -> None:
        """Says where the current tile lies along an axis."""
        tiling = self.tilings[axis]
        if not tiling.is_whole:
            self.line(f"const int64_t {tiling.start} = {start};")
        if tiling.tile == 1:
            self.line(f"const int64_t {axis} = {self.index(tiling.start)};")
        elif tiling.is_ragged:
            self.line(f"const int64_t {axis}_count = least({tiling.tile}, {self.index(axis.extent - tiling.start)});")

    def _count(self, axis: Axis) -> str:
        return f"{axis}_count" if self.tilings[axis].is_ragged else str(self.tilings[axis].tile)

    @contextmanager
    def _over(self, axes: Iterable[Axis], in_vectors: bool = True) -> Iterator[None]:
        """Loops over the tile. Those that do not run in vectors may lie inside one that does."""
        tiled, outside = self.program.tiled(axes), (self.along, self.has_tail)
        with ExitStack() as blocks:
            if not tiled:
                blocks.enter_context(self.block("{", "}"))
            for axis in tiled:
                tiling, step = self.tilings[axis], f"{axis}++"
                start = self.index(tiling.start)
                stop = self._count(axis) if tiling.is_whole else f"{start} + {self._count(axis)}"
                if in_vectors and axis is tiled[-1]:
                    lengths = (Index.of(tiling.tile), axis.extent)
                    self.along, step = axis, f"{axis} += LANES"
                    self.has_tail = any(length.exactly_over(self._lanes_in_vector) is None for length in lengths)
                elif self.along and axis is tiled[-1] and tiling.tile <= MOST_UNROLLED:
                    self.lines.append(f"#pragma GCC unroll {MOST_UNROLLED}")
                if self.has_tail and axis is self.along:
                    opening = f"each_vector({start}, {stop}, [&](int64_t {axis}, int count) BURNISH_BODY {{"
                    blocks.enter_context(self.block(opening, "});"))
                else:
                    blocks.enter_context(self.block(f"for (int64_t {axis} = {start}; {axis} < {stop}; {step}) {{", "}"))
            yield
        self.along, self.has_tail = outside

    def _result(self, value: Value) -> str:
        return self.value(value, as_vector=self.along is not None)

    def _declare(self, var: Var) -> Place:
        if var not in self.arrays:
            size, offset = self._layout(var)
            self.line(f"alignas(64) {TYPES[var.dtype]} {var.name}[{size}];")
            self.arrays[var] = Place(var.name, offset)
        return self.arrays[var]

    def _layout(self, var: Var) -> tuple[int, Index]:
        """An array's size, and the offset of a point."""
        axes = self.program.tiled(var.free)
        return elements(self.tilings, axes), self._in_tile(axes)

    def _in_tile(self, axes: Sequence[Axis]) -> Index:
        tilings = [self.tilings[axis] for axis in axes]
        return flatten([Index.of(t.axis) - t.start for t in tilings], [Index.of(t.tile) for t in tilings])
