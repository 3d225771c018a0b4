"""Keeps a value equal to itself. Both compilers fuse a product with a sum where it suits them, and only there.

Then `y - y.min()` is negative somewhere, and `y + b` may differ from its own maximum, which another loop computed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from burnish.compiler.ir.node import Node, walk
from burnish.compiler.ir.values import FLOAT, Const, Op, Value, op
from burnish.compiler.tiles import Program, operands, statements


def shared_values(program: Program) -> set[Node]:
    roots = {root for statement in statements(program.body) for root in operands(statement)}
    uses = Counter([*roots, *(child for node in walk(roots) for child in node.children)])
    return {node for node, count in uses.items() if count > 1}


def unfused(node: Op, shared: Collection[Node]) -> Value:
    """A product is rounded first if it has other uses, or if the other side of a difference may have come from it."""
    if node.name not in ("add", "sub") or node.dtype != FLOAT:
        return node
    subtracts = node.name == "sub" or any(map(_negated, node.args))
    may_cancel = subtracts and not any(isinstance(x, Const) for x in node.args)

    def rounded(x: Value, must: bool) -> Value:
        must = must or x in shared
        if inner := _negated(x):
            return -rounded(inner, must)
        return op("rounded_mul", *x.args) if must and isinstance(x, Op) and x.name == "mul" else x

    return op(node.name, *(rounded(x, may_cancel) for x in node.args))


def _negated(value: Value) -> Value | None:
    match value:
        case Op("mul", (x, Const(-1)) | (Const(-1), x)):
            return x
    return None
