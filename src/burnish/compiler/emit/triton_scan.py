"""Prints the scan of one tile as Triton."""

from __future__ import annotations

from collections import ChainMap

from burnish.compiler.emit.triton_values import Values
from burnish.compiler.ir.reducers import SUM, Plain
from burnish.compiler.tiles import Program, Running, Var

BUILT_IN = {SUM: "tl.cumsum", Plain("mul"): "tl.cumprod"}


class Scans(Values):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._functions: list[str] = []

    def _running(self, running: Running) -> None:
        tiles, dim = ", ".join(var.name for var in running.vars), self._frame.index((running.axis,))
        if function := BUILT_IN.get(running.reducer):  # type: ignore[call-overload]
            self.line(f"{tiles} = {function}({tiles}, {dim})")
        else:
            states = tiles if len(running.vars) == 1 else f"({tiles})"
            self.line(f"{tiles} = tl.associative_scan({states}, {dim}, {self._combining(running)})")

    def _combining(self, running: Running) -> str:
        """Prints a function that combines two states, and gives its name."""
        a, b = (tuple(Var(f"{side}{n}", v.dtype, frozenset()) for n, v in enumerate(running.vars)) for side in "ab")
        name, kernel = self.fresh("combine"), (self.lines, self.names, self._depth)
        self.lines, self.names, self._depth = [], ChainMap(), 1
        self.line(f"return {', '.join([self._value(value) for value in running.reducer.combine(a, b)])}")
        self._functions.append(
            "\n".join([f"\n@triton.jit\ndef {name}({', '.join(map(str, a + b))}):", *self.lines, ""])
        )
        self.lines, self.names, self._depth = kernel
        return name
