"""Prints the scan of one tile as C++."""

from __future__ import annotations

from collections.abc import Sequence

from burnish.compiler.emit.cpp_tiles import Tiles
from burnish.compiler.emit.cpp_values import Place, literal
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import rewrite
from burnish.compiler.ir.values import Const
from burnish.compiler.tiles import Running, Var


class Scans(Tiles):
    def _running(self, running: Running) -> None:
        vars, axis = running.vars, running.axis
        places = [self.arrays[var] for var in vars]

        def combined(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
            a, b = (tuple(Var(self.fresh(), var.dtype, var.free) for var in vars) for _ in range(2))
            for var, text in zip(a + b, [*earlier, *later], strict=True):
                self.line(f"auto {var} = {text};")
                self.names[var] = var.name
            return [self._result(value) for value in running.reducer.combine(a, b)]

        def write(state: Sequence[str]) -> None:
            for place, text in zip(places, state, strict=True):
                self.write(place, text)

        if self.program.tiled(vars[0].free)[-1] is not axis:  # each lane has a scan of its own
            before = [Place(place.pointer, rewrite(place.offset, {axis: Index.of(axis) - 1}.get)) for place in places]
            with self._over(vars[0].free), self.block(f"if ({axis} > {self.index(self.tilings[axis].start)}) {{", "}"):
                write(combined(list(map(self.read, before)), list(map(self.read, places))))
            return
        nothing = [f"splat({literal(value)})" for value in running.reducer.identity(vars) if isinstance(value, Const)]
        carries = [f"{var}_last" for var in vars]
        with self._over(vars[0].free - {axis}, in_vectors=False):
            for carry, start in zip(carries, nothing, strict=True):
                self.line(f"auto {carry} = {start};")
            with self._over([axis]):
                state = [self.value(var) for var in vars]
                for by in (1 << n for n in range(self._lanes_in_vector.bit_length() - 1)):
                    pairs = zip(nothing, state, strict=True)
                    state = combined([f"select(first({by}), {start}, rotate<-{by}>({v}))" for start, v in pairs], state)
                write(state := combined(carries, state))
                for carry, text in zip(carries, state, strict=True):
                    self.line(f"{carry} = splat({text}[LANES - 1]);")
