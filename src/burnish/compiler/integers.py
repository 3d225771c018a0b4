"""Works out masks and biases of positions in 32 bits. PyTorch counts in 64, which take several instructions each."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from operator import add, le, lt, mul, sub

from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.node import Node, rewrite
from burnish.compiler.ir.values import BOOL, FLOAT, INT, LONG, Const, Op, Position, Value, cast, const, op, position

# Each of these is greatest and least at corners of its operands' ranges.
_MONOTONE: dict[str, Callable[[int, int], int]] = {"add": add, "sub": sub, "mul": mul, "max": max, "min": min}


def with_short_integers(nest: Nest) -> Nest:
    def shortened(node: Node) -> Node | None:
        if not isinstance(node, Op) or node.dtype not in (BOOL, FLOAT):
            return None
        return node.rebuilt(_short) if all(x.dtype == LONG and _range(x) for x in node.args) else None

    return rewrite(nest, shortened)


def with_foregone_tests(value: Value) -> Value:
    """With a constant for each comparison of positions that comes out the same everywhere."""

    def decided(node: Node) -> Node | None:
        match node:
            case Op("lt" | "le" as name, (a, b)) if a.dtype == LONG and (left := _range(a)) and (right := _range(b)):
                outcomes = {(lt if name == "lt" else le)(*corner) for corner in product(left, right)}
                return const(outcomes.pop(), BOOL) if len(outcomes) == 1 else None
        return None

    return rewrite(value, decided)


@lru_cache(4096)
def _range(value: Value) -> tuple[int, int] | None:
    """Its least and greatest value, if those and all on the way to it fit 32 bits."""
    match value:
        case Const(int(number)):
            ends = [number]
        case Position(index):
            ends = [index.low, index.high]
        case Op("cast", (x,)) if x.dtype == BOOL:
            ends = [0, 1]
        case Op("where", (_, a, b)) if (first := _range(a)) and (second := _range(b)):
            ends = [*first, *second]
        case Op("abs", (x,)) if inner := _range(x):
            ends = [0, *map(abs, inner)]
        case Op("trunc_div" | "trunc_mod", (x, Const(int(by)))) if 0 < by < 2**31 and (inner := _range(x)):
            ends = [0, *inner]
        case Op(name, (a, b)) if name in _MONOTONE and (first := _range(a)) and (second := _range(b)):
            ends = [_MONOTONE[name](*corner) for corner in product(first, second)]
        case _:
            return None
    return (min(ends), max(ends)) if max(map(abs, ends)) < 2**31 else None


@lru_cache(4096)
def _short(value: Value) -> Value:
    match value:
        case Const(number):
            return const(number, INT)
        case Position(index):
            return position(index, INT)
        case Op("cast", (x,)):
            return cast(x, INT)
        case Op(name, args):
            return op(name, *(x if x.dtype == BOOL else _short(x) for x in args))
    raise AssertionError(value)
