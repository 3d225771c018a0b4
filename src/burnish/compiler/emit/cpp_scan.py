"""Prints the scan of one tile as C++."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from burnish.compiler.emit.cpp_values import Place, Values, literal
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.node import rewrite
from burnish.compiler.ir.values import Const
from burnish.compiler.tiles import Running, Var

Loops = Callable[[Iterable[Axis], bool], AbstractContextManager[None]]


def print_running(out: Values, running: Running, over: Loops, lanes: int) -> None:
    """`over` opens loops over the tile, the last in vectors if asked."""
    vars, axis = running.vars, running.axis
    places = [out.arrays[var] for var in vars]

    def combined(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
        a, b = (tuple(Var(out.fresh(), var.dtype, var.free) for var in vars) for _ in range(2))
        for var, text in zip(a + b, [*earlier, *later], strict=True):
            out.line(f"auto {var} = {text};")
            out.names[var] = var.name
        return [out.value(value, True) for value in running.reducer.combine(a, b)]

    def write(state: Sequence[str]) -> None:
        for place, text in zip(places, state, strict=True):
            out.write(place, text)

    if out.program.tiled(vars[0].free)[-1] is not axis:  # each lane has a scan of its own
        before = [Place(place.pointer, rewrite(place.offset, {axis: Index.of(axis) - 1}.get)) for place in places]
        with over(vars[0].free, True), out.block(f"if ({axis} > {out.index(out.tilings[axis].start)}) {{", "}"):
            write(combined(list(map(out.read, before)), list(map(out.read, places))))
        return
    nothing = [f"splat({literal(value)})" for value in running.reducer.identity(vars) if isinstance(value, Const)]
    carries = [f"{var}_last" for var in vars]
    with over(vars[0].free - {axis}, False):
        for carry, start in zip(carries, nothing, strict=True):
            out.line(f"auto {carry} = {start};")
        with over([axis], True):
            state = [out.value(var) for var in vars]
            for by in (1 << n for n in range(lanes.bit_length() - 1)):
                pairs = zip(nothing, state, strict=True)
                state = combined([f"select(first({by}), {start}, rotate<-{by}>({v}))" for start, v in pairs], state)
            write(state := combined(carries, state))
            for carry, text in zip(carries, state, strict=True):
                out.line(f"{carry} = splat({text}[LANES - 1]);")
