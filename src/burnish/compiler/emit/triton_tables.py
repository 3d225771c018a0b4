"""Prints the lookup of codes in small tables as Triton."""

from __future__ import annotations

import math

from burnish.compiler.emit.triton_values import Values, type_of
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import find, replace_nodes
from burnish.compiler.ir.values import Code, Load, Lookup, Op, Position
from burnish.compiler.tiles import Var

MOST_ENTRIES = 1 << 11  # of all the tables that one tile looks into


class Tables(Values):
    """A load for each code would have a layout of its own, to which Triton would move every tile and back.

    A gather along one dimension leaves the codes where they are, and keeps the tables in shared memory.
    """

    def _expression(self, node: Op | Load | Position | Var | Lookup) -> str:
        if isinstance(node, Load) and (code := self._code_of(node)):
            return self._gathered(node, code)
        return super()._expression(node)

    def _code_of(self, load: Load) -> Code | None:
        """The one that picks its element, if the tables are few."""
        code = next((atom for atom in load.offset.children if isinstance(atom, Code)), None)
        if not code or load.mask.margins or not self.program.tiled(code.free):
            return None
        start = _start(load, code)
        is_few = math.prod(self._shape(start.free)) * code.extent.high <= MOST_ENTRIES
        return code if is_few and load.offset is start + code and not find([start], Lookup) else None

    def _gathered(self, load: Load, code: Code) -> str:
        start, shape = _start(load, code), self._shape(load.free)
        key = self._frame, load.buffer, start
        if key not in self.names:
            self.names[key] = self._named(self._tables(load, start, code.extent.high))
        entry = self._atom(code)
        if (count := math.prod(tables := self._shape(start.free))) > 1:
            entry += f" + tl.reshape(tl.arange(0, {count}), {tables}) * {code.extent}"
        return f"tl.reshape(tl.gather({self.names[key]}, tl.reshape({entry}, [{math.prod(shape)}]), 0), {shape})"

    def _tables(self, load: Load, start: Index, length: int) -> str:
        """One after another."""
        first, shape = f"{self.buffers[load.buffer]} + ({self._index(start)})", self._shape(start.free)
        if math.prod(shape) == 1:
            return f"tl.load({first} + tl.arange(0, {length})).to({type_of(load.dtype)})"

        def column(text: str) -> str:
            return f"tl.reshape({text}, [{math.prod(shape)}, 1])"

        inside = self._all(self._inside(start.free))
        mask = f", mask={column(f'tl.broadcast_to({inside}, {shape})')}, other=0" if inside else ""
        entries = f"tl.load({column(first)} + tl.arange(0, {length})[None, :]{mask})"
        return f"tl.reshape({entries}, [{math.prod(shape) * length}]).to({type_of(load.dtype)})"


def _start(load: Load, code: Code) -> Index:
    return replace_nodes(load.offset, {code: Index.of(0)})
