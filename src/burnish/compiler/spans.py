"""Finds the terms of a chain that its masks hide, so that its loop can leave out whole tiles of them.

A small kernel stores, for each row, where the terms that count begin and end, and perhaps the holes between.
It takes any mask: one of positions, one of data, or both. If that reads no input, a frozen plan runs it once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from burnish.compiler.ir.index import Axis, Division, Index, dense_strides, flatten
from burnish.compiler.ir.nest import Clear, Matmul, Nest, Spanned, Store
from burnish.compiler.ir.node import find, walk
from burnish.compiler.ir.reducers import MAX, MIN, SUM, Contraction, OnlineSoftmax, Plain
from burnish.compiler.ir.values import (
    BOOL,
    EVERYWHERE,
    INT,
    Buffer,
    Const,
    Load,
    Op,
    Reduce,
    Value,
    cast,
    const,
    op,
    position,
    where,
)
from burnish.compiler.lower.narrowing import ROUNDINGS

SHORTEST = 129  # terms; fewer are a tile or two
LOWEST = torch.finfo(torch.bfloat16).min  # and float32's least number is lower still
MOST_SCALED = 1 << 10  # and such a score is still far below any other

Test = Value | bool


def hidden_terms(chain: Nest, lowest: float = LOWEST) -> Value | None:
    """The test of a term that adds nothing, if one is known and there are terms enough.

    A score of `lowest` or less counts as minus infinity. It weighs as little, unless its whole row is like it.
    """
    matmul = chain.matmuls[0]
    depth = matmul.depth
    if len(matmul.reduce.axes) > 1 or not SHORTEST <= depth.extent.high < 2**31:
        return None
    hidden = _all(_adds_nothing(reduce, matmul, lowest) for reduce in chain.reduces if depth in reduce.axes)
    return None if isinstance(hidden, bool) or depth not in hidden.free else hidden


def looks_holed(chain: Nest, hidden: Value) -> bool:
    """Whether what a row sees is a union, as of a window and the first few terms, or repeats, as in an image."""
    depth = chain.matmuls[0].depth

    def has_union(test: Value, joins: str) -> bool:
        match test:
            case Op("cast", (x,)) | Op("ne", (x, Const(0))):
                return has_union(x, joins)
            case Op("not", (x,)):
                return has_union(x, "or" if joins == "and" else "and")
            case Op("and" | "or" as name, both):
                is_one = name == joins and all(depth in x.free for x in both)
                return is_one or any(has_union(x, joins) for x in both)
        return False

    remainders = (each for each in find([hidden], Op) if each.name == "trunc_mod")
    return has_union(hidden, "and") or any(depth in each.free for each in [*find([hidden], Division), *remainders])


def stored_mask(chain: Nest, hidden: Value) -> Load | None:
    """The chain's one reading of a mask that has an element for each of its terms."""
    matmul = chain.matmuls[0]
    whole = (load for load in find([hidden], Load) if matmul.depth in load.free and load.free & matmul.rows)
    return next((mask for mask in whole if [x for x in chain.loads if x.buffer == mask.buffer] == [mask]), None)


def with_spans(chain: Nest, hidden: Value, marks_holes: bool, mask: Load | None) -> tuple[Nest, Spanned]:
    """The kernel that finds the spans, and the chain that reads them. It need not read a `mask` inside a clear span."""
    depth = chain.matmuls[0].depth
    found = _found(hidden, depth, marks_holes)
    if (strictly := hidden_terms(chain, -math.inf)) is not hidden:
        others = _found(strictly or const(False, BOOL), depth, marks_holes)
        found = {label: where(found["stop"].eq(0), others[label], found[label]) for label in found}
    if mask:
        (count,) = Reduce(SUM, frozenset([depth]), (cast(~hidden & mask.eq(_usual(mask, hidden)), INT),)).parts
        found["clear"] = where(count.eq(found["stop"] - found["first"]), found["stop"], 0)
    rows = sorted(frozenset().union(*(value.free for value in found.values())))
    shape = tuple(axis.extent for axis in rows)
    offset = flatten(list(map(Index.of, rows)), shape)
    stores = tuple(
        Store(
            Buffer(f"{chain.name}_{label}", shape, dense_strides(shape), value.dtype), offset, value, None, EVERYWHERE
        )
        for label, value in found.items()
    )
    loads = {label: Load(store.buffer, offset, EVERYWHERE) for label, store in zip(found, stores, strict=True)}
    clear = Clear(loads["clear"], mask.buffer, _usual(mask, hidden)) if mask else None
    return Nest(stores), Spanned(chain.stores, loads["first"], loads["stop"], loads.get("marks"), clear)


def _usual(mask: Load, hidden: Value) -> Const:
    """A guess at what it holds where it hides nothing. A wrong one only leaves no span clear."""
    for test in find([hidden], Op):
        match test:
            case Op("not", (x,)) | Op("eq", (x, Const(0))) if x in (mask, cast(mask, x.dtype)):
                return const(1, mask.dtype)
    return const(0, mask.dtype)


def _found(hidden: Value, depth: Axis, marks_holes: bool) -> dict[str, Value]:
    place = position(Index.of(depth), INT)
    terms = {
        "first": (MIN, where(hidden, position(depth.extent, INT), place)),
        "stop": (MAX, where(hidden, 0, place + 1)),
    }
    if marks_holes:
        bit = op("shift_left", 1, position(Index.of(depth) // Spanned.stretch(depth)))
        terms["marks"] = Plain("or"), where(hidden, 0, bit)
    return {label: Reduce(reducer, frozenset([depth]), (term,)).parts[0] for label, (reducer, term) in terms.items()}


def _adds_nothing(reduce: Reduce, matmul: Matmul, lowest: float) -> Test:
    if reduce.reducer == SUM or isinstance(reduce.reducer, Contraction):
        return _equals(reduce.state[0], 0, matmul, lowest)
    return _is_peak(reduce) and _equals(reduce.state[0], -math.inf, matmul, lowest)


def _is_peak(reduce: Reduce) -> bool:
    return reduce.reducer == MAX or isinstance(reduce.reducer, OnlineSoftmax)


def _may_offset(other: Value, depth: Axis, is_taken_off: bool) -> bool:
    """Whether it could make up for the least number. Scores cannot, and nor can the peak of the row itself."""
    for node in walk([other], lambda node: () if isinstance(node, Reduce) else node.children):
        if isinstance(node, Load) and node.dtype.is_floating_point:
            return True
        if isinstance(node, Const) and -LOWEST / MOST_SCALED < node.value * (-1 if is_taken_off else 1) < math.inf:
            return True
        if isinstance(node, Reduce) and (node.axes != {depth} if _is_peak(node) else depth in node.axes):
            return True
    return False


def _equals(value: Value, nothing: float, matmul: Matmul, lowest: float) -> Test:
    """A test, with no reduction in it, under which the value is `nothing`: zero or minus infinity.

    It takes all else to be finite. A NaN that would reach a result only through a hidden term may be left out.
    """

    def again(x: Value, other: float = nothing) -> Test:
        return _equals(x, other, matmul, lowest)

    def beside(x: Value, y: Value, is_taken_off: bool = False) -> Test:
        return _equals(x, nothing, matmul, -math.inf if _may_offset(y, matmul.depth, is_taken_off) else lowest)

    columns = matmul.columns
    match value:
        case Const(number):
            return number <= lowest if nothing else number == 0
        case Load() if not value.free & columns and (nothing == 0 or value.dtype.is_floating_point):
            return ~value if value.dtype == BOOL else value <= lowest if nothing else value.eq(0)
        case Op("where", (choice, a, b)):
            if find([choice], Reduce) or choice.free & columns:
                return _all([again(a), again(b)])
            return _any([_all([choice, again(a)]), _all([~choice, again(b)])])
        case Op("cast", (x,)) if x.dtype == BOOL and not find([x], Reduce) and not x.free & columns:
            return nothing == 0 and ~x
        case Op(name, (x,)) if name in ROUNDINGS or name == "narrow":
            return again(x)
        case Op("add" | "sub", both) if not nothing:
            return _all(map(again, both))
        case Op("add", (x, y)):
            return _any([beside(x, y), beside(y, x)])
        case Op("sub", (x, y)):
            return beside(x, y, is_taken_off=True)
        case Op("mul" | "div" | "quotient", (x, Const(by))) if 0 < by < math.inf:
            return _equals(x, nothing, matmul, lowest if 1 / MOST_SCALED < by < MOST_SCALED else -math.inf)
        case Op("mul", both) if not nothing:
            return _any(map(again, both))
        case Op("div" | "quotient", (x, _)) if not nothing:
            return again(x)
        case Op("exp" | "fast_exp", (x,)) if not nothing:
            return again(x, -math.inf)
        case Op("max", (x, Const(0))) | Op("max", (Const(0), x)) if not nothing:
            return _any([again(x), again(x, -math.inf)])
    return False


def _all(tests: Iterable[Test]) -> Test:
    return _joined(tests, decisive=False)


def _any(tests: Iterable[Test]) -> Test:
    return _joined(tests, decisive=True)


def _joined(tests: Iterable[Test], decisive: bool) -> Test:
    result: Test = not decisive
    for test in dict.fromkeys(tests):
        if test is decisive:
            return decisive
        if isinstance(test, Value):
            result = test if isinstance(result, bool) else result | test if decisive else result & test
    return result
