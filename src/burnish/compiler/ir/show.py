"""The IR as text, for people."""

from __future__ import annotations

from collections.abc import Iterable

from burnish.compiler.ir.index import Atom, Axis, Index
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, walk
from burnish.compiler.ir.values import Const, Fallback, Load, Lookup, Mask, Op, Part, Position, Reduce, Scan


class Printer:
    """Gives each node a line of its own, once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}

    def name(self, root: Node, indent: str = "    ") -> str:
        for node in walk([root], lambda node: () if node in self._names else node.children):
            if node not in self._names:
                text = self._text(node)
                if isinstance(node, Op | Load | Reduce | Fallback | Lookup):
                    self.lines.append(f"{indent}%{len(self.lines)} = {text}")
                    text = f"%{len(self.lines) - 1}"
                self._names[node] = text
        return self._names[root]

    def _text(self, node: Node) -> str:
        children = [self._names[child] for child in node.children]
        match node:
            case Index():
                return node.text(self._names.__getitem__)
            case Lookup():
                return f"lookup({children[0]}, below {node.extent})"
            case Atom():
                return (
                    f"({children[0]}) {getattr(node, 'sign', '')} ({children[1]})".join("()") if children else str(node)
                )
            case Const():
                return f"{node.value:.9g}"
            case Mask():
                return " and ".join(f"{margin} >= 0" for margin in children)
            case Position():
                return f"position({children[0]})"
            case Load():
                return f"{node.buffer.name}[{children[0]}]" + (f" if {children[1]}" if children[1] else "")
            case Op():
                to = node.through or (node.dtype if "cast" in node.name else None)
                return f"{node.name}({', '.join(children + [str(to).removeprefix('torch.')] * bool(to))})"
            case Reduce():
                span = f"{'up to' if isinstance(node, Scan) else 'over'} {show_axes(node.axes)}"
                return f"{node.reducer} {span} of ({', '.join(children[len(node.axes) :])})"
            case Part():
                return f"{children[0]}.{node.number}"
            case Fallback():
                return f"{children[1]} if {children[0]} else {children[2]}"
            case Store():
                text = f"{node.buffer.name}[{children[0]}] {'+=' if node.accumulate else '='} {children[1]}"
                return text + (f" if {children[2]}" if children[2] else "")
        return str(node)


def show_axes(axes: Iterable[Axis]) -> str:
    return ", ".join(map(str, sorted(axes)))


def show_nest(nest: Nest) -> str:
    printer = Printer()
    for store in nest.stores:
        printer.lines.append(f"    {printer.name(store)}")
    return "\n".join([f"for {', '.join(f'{axis} < {axis.extent}' for axis in nest.axes)}:", *printer.lines])
