"""Prints several tile programs as one Triton kernel."""

from __future__ import annotations

from burnish.compiler.abreast import Row
from burnish.compiler.emit.triton import Triton
from burnish.compiler.ir.index import Index


def emit(row: Row, name: str) -> str:
    return _Abreast(row).source(name)


class _Abreast(Triton):
    program: Row

    def _programs(self) -> None:
        """No branch has an `else`, so that Triton forgets its names where it ends."""
        self.line("number = tl.program_id(0)")
        start = Index.of(0)
        for member in self.program.members:
            stop, writer = start + member.number.extent, Triton(member)
            writer.buffers, writer.sizes, writer.lines = self.buffers, self.sizes, self.lines
            writer._helpers = self._helpers
            with writer.block(f"if (number >= {self._index(start)}) & (number < {self._index(stop)}):"):
                writer.line(f"program = number - ({self._index(start)})")
                writer._program()
            start = stop
