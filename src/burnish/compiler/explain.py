"""Every stage of one compilation as text, for whoever must find out why a kernel is wrong or slow."""

from __future__ import annotations

from collections.abc import Iterable

from burnish.compiler.compile import Compiled
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.show import Printer, show_axes, show_nest
from burnish.compiler.tiles import Assign, Dot, Fold, Loop, Program, Running, Statement, When, operands
from burnish.core.source import show


def explain(compiled: Compiled) -> str:
    sections = []
    for kernel in compiled.kernels:
        sections += [
            f"# {kernel.name}, fused\n{show_nest(kernel.nest)}",
            f"# {kernel.name}, tiled\n{_tiles(kernel.program)}",
        ]
    sections += [f"# {kernel.name}\n{kernel.source}" for kernel in compiled.plan.kernels]
    return "\n\n".join([*sections, f"# plan\n{show(compiled.plan)}"])


def _tiles(program: Program) -> str:
    printer = Printer()
    _body(program.body, printer, "    ")
    tiles = ", ".join(f"{axis} by {tiling.tile}" for axis, tiling in program.tilings.items())
    return "\n".join([f"{program.number.extent} programs; {tiles}; {program.schedule}", *printer.lines])


def _body(body: Iterable[Statement], printer: Printer, indent: str) -> None:
    for statement in body:
        roots = (statement,) if isinstance(statement, Store) else operands(statement)
        text = ", ".join(printer.name(root, indent) for root in roots)
        match statement:
            case Assign():
                text = f"{', '.join(var.name for var in statement.vars)} = {text}"
            case Fold():
                text = f"{statement.var} = fold {statement.operation} over {show_axes(statement.axes)} of {text}"
            case Running():
                text = f"scan {', '.join(map(str, statement.vars))} along {statement.axis} with {statement.reducer}"
            case Dot():
                text = f"{statement.var} {'+' * statement.accumulate}= dot over {statement.matmul.depth} of {text}"
            case Loop():
                text = f"for each tile of {statement.axis}{', backwards' * statement.backwards}:"
            case When():
                text = f"if {text} anywhere:"
        printer.lines.append(indent + text)
        if isinstance(statement, Loop | When):
            _body(statement.body, printer, indent + "    ")
