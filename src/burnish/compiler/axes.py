"""Chooses a nest's axes: split where an index divides one, merged where two always move together, in memory order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import permutations

from burnish.compiler.ir.index import Atom, Axis, Division, Index, Variable
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.values import Buffer, Code, Load, Lookup, Mask, Reduce, where


@lru_cache(256)
def normalized(nest: Nest) -> Nest:
    while change := _split_for_accesses(nest) or _merge(nest):
        nest = nest.substituted(change)
    summed = _summed(nest)  # these keep the order in which they were lowered
    order = sorted(nest.axes, key=lambda axis: (3, 0) if axis in summed else (_band(nest, axis), -_step(nest, axis)))
    return nest.substituted({axis: Index.of(Axis((n,), axis.extent)) for n, axis in enumerate(order)})


def split_for(nodes: Iterable[Node], ragged: bool = False, whole: frozenset[Axis] = frozenset()) -> dict[Axis, Index]:
    """A split of one axis that takes a division out of these nodes. Empty when none does.

    A `ragged` one may run past the end of the axis, and is to be made by `stretched`.
    """
    for division in nodes:
        if not isinstance(division, Division):
            continue
        for axis in sorted(division.numerator.free - whole):
            stride = division.numerator.stride(axis)
            inner = stride and division.divisor.exactly_over(stride)
            outer = inner and axis.extent.exactly_over(inner)
            if ragged and inner and inner.constant and inner.constant > 1:
                outer = axis.extent.ceil_over(inner.constant)
            if inner and outer and inner.low > 1 and outer.low > 0 and outer.constant != 1:
                return {axis: inner * Axis((*axis.path, 0), outer) + Axis((*axis.path, 1), inner)}
    return {}


def stretched(nest: Nest, change: dict[Axis, Index], unmasked: Collection[Buffer]) -> Nest:
    """With an axis that runs past its end, where nothing is read (apart from `unmasked`), stored or combined."""
    ((axis, index),) = change.items()
    mask = Mask.within(index, axis.extent)

    def guarded(node: Node) -> Node | None:
        match node:
            case Reduce() if index.free <= node.axes:
                pairs = zip(node.state, node.reducer.identity(node.state), strict=True)
                return Reduce(node.reducer, node.axes, tuple(where(mask, *pair) for pair in pairs))
            case Load() if index.free & node.free and node.buffer not in unmasked:
                return Load(node.buffer, node.offset, node.mask.meet(mask))
            case Lookup() if index.free & node.free and not isinstance(node, Code):
                return Lookup(node.value, node.extent, node.mask.meet(mask))
            case Store() if index.free & node.free:
                return Store(node.buffer, node.offset, node.value, node.turn, node.mask.meet(mask))
        return change.get(node)  # type: ignore[call-overload]

    return rewrite(nest, guarded)


def merging(outer: Axis, inner: Axis) -> dict[Axis, Index]:
    both = Index.of(Axis(outer.path, outer.extent * inner.extent))
    return dict(zip((outer, inner), divmod(both, inner.extent), strict=True))


def role(nest: Nest, axis: Axis) -> list[bool]:
    """Two axes can be merged if these are equal."""
    return [axis in reduce.axes for reduce in nest.reduces] + [axis in access.free for access in nest.accesses]


@lru_cache(1 << 12)
def step(offset: Index, axis: Axis) -> float:
    """How far the first step along an axis moves an offset. Infinite when data decide."""
    if any(axis in lookup.free for lookup in find([offset], Lookup)):
        return math.inf
    return abs(_evaluated(offset, axis) - _evaluated(offset, None))


def _evaluated(node: Index | Atom, stepped: Axis | None) -> int:
    """With one axis at one, the others at zero, and sizes at their typical values."""
    match node:
        case Index():
            return sum(factor * math.prod(_evaluated(atom, stepped) for atom in atoms) for atoms, factor in node.terms)
        case Division():
            return divmod(_evaluated(node.numerator, stepped), _evaluated(node.divisor, stepped))[node.sign == "%"]
        case Variable():
            return node.symbol.typical
    return int(node is stepped)


def _split_for_accesses(nest: Nest) -> dict[Axis, Index]:
    # A matmul's operands may be packed in panels, which is no reason to cut up its tile.
    return split_for(nest.epilogue, whole=nest.scanned) or _split_for_rows(nest)


def _split_for_rows(nest: Nest) -> dict[Axis, Index]:
    """A chain of single lines gains rows where several of its batch share their second operand."""
    if not nest.is_link or (outer := nest.matmuls[0]).rows:
        return {}
    return split_for(walk(second for _, second in outer.products), whole=outer.columns | outer.reduce.axes)


def _merge(nest: Nest) -> dict[Axis, Index]:
    def divisions(nest: Nest) -> int:
        return len(find([nest], Division))

    summed = _summed(nest)
    roles = {axis: role(nest, axis) for axis in nest.axes if axis not in summed}
    for outer, inner in permutations(roles, 2):
        is_alike = roles[outer] == roles[inner] and _step(nest, outer) >= _step(nest, inner)
        if is_alike and _are_adjacent(nest, outer, inner):
            change = merging(outer, inner)
            if divisions(nest.substituted(change)) <= divisions(nest):
                return change
    return {}


def _are_adjacent(nest: Nest, outer: Axis, inner: Axis) -> bool:
    """Whether every access that moves evenly along both has the outer begin where the inner ends."""
    strides = ((access.offset.stride(outer), access.offset.stride(inner)) for access in nest.accesses)
    return all(a is b * inner.extent for a, b in strides if a and b)


def _summed(nest: Nest) -> frozenset[Axis]:
    """The axes that a matmul, or its exact fallback, sums over."""
    return frozenset(nest.axes) - nest.matmuls[0].reduce.free if nest.matmuls else frozenset()


def _step(nest: Nest, axis: Axis) -> float:
    return next((step(access.offset, axis) for access in nest.accesses if axis in access.offset.free), math.inf)


def _band(nest: Nest, axis: Axis) -> int:
    """A matmul's axes go batch, rows, columns, depth."""
    for matmul in nest.matmuls[:1]:
        for number, band in enumerate((matmul.rows, matmul.columns), start=1):
            if axis in band:
                return number
    return 0
