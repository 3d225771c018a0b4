"""Lets sums run in the same loop as the reductions that their terms depend on. This is what makes attention one pass.

A factor that is the same for all terms is applied after the sum. And `exp(score - m)`, where `m` waits for the peak of
the scores, is such a factor times a `Relative`, which the loop can keep up to date.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import torch

from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.nest import Matmul, Nest, Spanned, volume
from burnish.compiler.ir.node import Node, find, replace_nodes, rewrite, walk
from burnish.compiler.ir.reducers import MAX, SUM, Chained, OnlineSoftmax, Plain
from burnish.compiler.ir.values import BOOL, FLOAT, Const, Op, Part, Reduce, Relative, Value, const, op, where
from burnish.compiler.lower.narrowing import ROUNDINGS

ONE = const(1, FLOAT)
LONGEST_HELD = 1 << 14


@dataclass(frozen=True)
class _Term:
    inside: Value
    after: tuple[tuple[str, Value], ...] = ()  # operations on the sum, each with its other operand

    def finished(self, total: Value) -> Value:
        for name, other in self.after:
            total = where(other, total, 0) if name == "where" else op(name, total, other)
        return total


def in_one_pass(nest: Nest) -> Nest:
    """A sum that no rule fits stays as it is, and takes a pass of its own."""
    axes = nest.matmuls[0].reduce.axes

    def online(node: Node) -> Node | None:
        if not isinstance(node, Part) or node.reduce.axes != axes or isinstance(node.reduce, Relative):
            return None
        reducer, (term, *counts) = node.reduce.reducer, node.reduce.state
        if isinstance(reducer, OnlineSoftmax):
            total = Reduce(SUM, axes, (_relative(term, axes) * counts[0],))
            return total.parts[0] if node.number else _peak(term, axes)
        is_sum = isinstance(reducer, Plain) and reducer.operation == "add"
        if not is_sum or (isinstance(reducer, Chained) and reducer.waits) or not (factored := _factored(term, axes)):
            return None
        total = Reduce(reducer, axes, (factored.inside,))
        if (matmul := Matmul.of(total)) and not all(_fits(first, matmul.operands) for first, _ in matmul.products):
            return None
        return factored.finished(total.parts[0])

    return rewrite(nest, online)


def with_online_softmax(nest: Nest) -> Nest:
    """A long row's peak, and the sum of exponentials below it, in one pass. A tile holds a short row for both."""
    found: dict[Node, Node] = {}
    sums = [] if nest.matmuls else [each for each in nest.reduces if type(each) is Reduce and each.reducer == SUM]
    for total, axes in ((each, each.axes) for each in sums if volume(each.axes).typical > LONGEST_HELD):
        match total.state:
            case (Op("exp", (Op("sub", (score, peak)),)),) if peak is _peak(score, axes) and not _waits(score, axes):
                highest, added = Reduce(OnlineSoftmax(), axes, (score, ONE)).parts
                found |= {peak: highest, total.parts[0]: where(highest.eq(-math.inf), math.nan, added)}
    return replace_nodes(nest, found) if found else nest


@lru_cache(256)
def divisible(nest: Nest) -> frozenset[Axis]:
    """The reduced axes that programs can divide among them. A softmax's is one, if no sum has to wait for its end."""
    if nest.splittable or not nest.prologue or nest.shared or (isinstance(nest, Spanned) and nest.marks):
        return nest.splittable
    axes, single = nest.matmuls[0].reduce.axes, in_one_pass(nest)
    sums = [reduce for reduce in single.reduces if reduce.axes & axes and not isinstance(reduce, Relative)]
    is_free = all(reduce.axes == axes and not any(_waits(x, axes) for x in reduce.state) for reduce in sums)
    return axes if len(axes) == 1 and is_free and set(sums) <= set(single.outermost) else frozenset()


def peak_of(reduce: Reduce) -> Value | None:
    """What a sum's terms are relative to."""
    relative = next((each for each in find(reduce.state, Relative) if each.axes == reduce.axes), None)
    return _peak(relative.state[0], relative.axes) if relative else None


def _factored(term: Value, axes: frozenset[Axis]) -> _Term | None:
    """With nothing inside that waits for the end of the loop, and with at most one `Relative` in each product."""
    if not _waits(term, axes):
        return _Term(term)
    if not term.free & axes:
        return _Term(ONE, (("mul", term),))
    match term:
        case Op("exp" | "fast_exp", (exponent,)):
            return _exponential(exponent, axes)
        case Op("mul" | "add" | "sub" as name, (left, right)) if (a := _factored(left, axes)) and (
            b := _factored(right, axes)
        ):
            relatives = _relatives(a.inside), _relatives(b.inside)
            if name == "mul" and not all(relatives):
                return _Term(a.inside * b.inside, a.after + b.after)
            if name != "mul" and a.after == b.after and relatives[0] == relatives[1]:
                return _Term(op(name, a.inside, b.inside), a.after)
        case Op("div" | "quotient" as name, (x, by)) if not by.free & axes and (a := _factored(x, axes)):
            return _Term(a.inside, (*a.after, (name, by)))
        case Op("where", (keep, x, Const(0))) if not keep.free & axes and (a := _factored(x, axes)):
            return _Term(a.inside, (*a.after, ("where", keep)))
        case Op("where", (drop, Const(0), x)):
            return _factored(where(~drop, x, 0), axes)
        case Op(name, (x,), _, through) if (name in ROUNDINGS or name == "narrow") and (a := _factored(x, axes)):
            if _fits(a.inside, through or FLOAT):  # rounding to so many bits does not mind a scale
                return _Term(term.rebuilt(lambda _: a.inside), a.after)  # type: ignore[arg-type]
    return None


def _fits(value: Value, dtype: torch.dtype) -> bool:
    """Whether it stays in the type's range without the factors that were taken out of it."""
    return dtype in (FLOAT, torch.bfloat16) or (bool(_relatives(value)) and _is_at_most_one(value))


def _is_at_most_one(value: Value) -> bool:
    match value:
        case Part(Relative()):
            return True
        case Const(number):
            return abs(number) <= 1
        case Op("cast", (x,)):
            return x.dtype == BOOL
        case Op("sub", (x, Op("narrow", (same,)))) if x is same:
            return _is_at_most_one(x)
        case Op("mul" | "narrow", parts):
            return all(map(_is_at_most_one, parts))
    return False


def _exponential(exponent: Value, axes: frozenset[Axis]) -> _Term | None:
    score: Value = exponent
    shifts: list[Value] = []
    while isinstance(score, Op) and score.name == "sub" and _waits(score, axes) and not score.args[1].free & axes:
        shifts.insert(0, score.args[1])
        score = score.args[0]
    if _waits(score, axes) or (peak := _peak(score, axes)) not in walk(shifts):
        return None
    rest = base = OnlineSoftmax.shift(peak)
    for shift in shifts:
        rest = rest - shift
    return _Term(_relative(score, axes), () if shifts == [base] else (("mul", op("exp", rest)),))


def _waits(value: Value, axes: frozenset[Axis]) -> bool:
    return any(reduce.axes == axes and not isinstance(reduce, Relative) for reduce in find([value], Reduce))


def _relatives(value: Value) -> set[Relative]:
    return set(find([value], Relative))


def _relative(score: Value, axes: frozenset[Axis]) -> Value:
    return Relative(MAX, axes, (score,)).parts[0]


def _peak(score: Value, axes: frozenset[Axis]) -> Value:
    return Reduce(MAX, axes, (score,)).parts[0]
