"""Chooses a nest's axes: split where an index divides one, merged where two always move together, in memory order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import permutations

from burnish.compiler.ir.index import Axis, Division, Index
from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.values import Lookup


def normalized(nest: Nest) -> Nest:
    while change := _split_for_accesses(nest) or _merge(nest):
        nest = nest.substituted(change)
    order = sorted(nest.axes, key=lambda axis: (_band(nest, axis), -_step(nest, axis)))
    return nest.substituted({axis: Index.of(Axis((n,), axis.extent)) for n, axis in enumerate(order)})


def split_for(nodes: Iterable[Node]) -> dict[Axis, Index]:
    """A split of one axis that takes a division out of these nodes. Empty when none does."""
    for division in nodes:
        if not isinstance(division, Division):
            continue
        for axis in sorted(division.numerator.free):
            stride = division.numerator.stride(axis)
            inner = stride and division.divisor.exactly_over(stride)
            outer = inner and axis.extent.exactly_over(inner)
            if inner and outer and inner.low > 1 and outer.low > 0 and outer.constant != 1:
                return {axis: inner * Axis((*axis.path, 0), outer) + Axis((*axis.path, 1), inner)}
    return {}


def step(offset: Index, axis: Axis) -> float:
    """How far the first step along an axis moves an offset. Infinite when data decide."""
    if any(axis in lookup.free for lookup in find([offset], Lookup)):
        return math.inf

    def at(position: int) -> Index:
        def pinned(node: Node) -> Index | None:
            return Index.of(position if node is axis else 0) if isinstance(node, Axis | Lookup) else None

        return rewrite(offset, pinned)

    return abs((at(1) - at(0)).typical)


def _split_for_accesses(nest: Nest) -> dict[Axis, Index]:
    # A matmul's operands may be packed in panels, which is no reason to cut up its tile.
    opaque = {matmul.reduce for matmul in nest.matmuls}
    return split_for(walk([nest], lambda node: () if node in opaque else node.children))


def _merge(nest: Nest) -> dict[Axis, Index]:
    def role(axis: Axis) -> list[bool]:
        return [axis in reduce.axes for reduce in nest.reduces] + [axis in a.free for a in nest.accesses]

    def divisions(nest: Nest) -> int:
        return len(find([nest], Division))

    for outer, inner in permutations(nest.axes, 2):
        if role(outer) == role(inner) and _step(nest, outer) >= _step(nest, inner):
            both = Index.of(Axis(outer.path, outer.extent * inner.extent))
            change = dict(zip((outer, inner), divmod(both, inner.extent), strict=True))
            if divisions(nest.substituted(change)) <= divisions(nest):
                return change
    return {}


def _step(nest: Nest, axis: Axis) -> float:
    return next((step(access.offset, axis) for access in nest.accesses if axis in access.offset.free), math.inf)


def _band(nest: Nest, axis: Axis) -> int:
    """A matmul's axes go batch, rows, columns, depth."""
    for matmul in nest.matmuls:
        for number, band in enumerate((matmul.rows, matmul.columns, {matmul.depth}), start=1):
            if axis in band:
                return number
    return 0
