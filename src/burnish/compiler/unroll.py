"""Writes windows out tap by tap, for a patch of results at once.

Equal expressions are one node, so what neighbouring windows have in common is then loaded and combined only once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

from burnish.compiler.ir.index import Axis, Index, unflatten
from burnish.compiler.ir.index import product as total_extent
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, replace_nodes, rewrite
from burnish.compiler.ir.reducers import State
from burnish.compiler.ir.values import Load, Mask, Op, Part, Reduce, const

# How many neighbouring results along each axis. The axes are in the order of the result's memory.
Patch = Mapping[Axis, int]

ROW = 24  # elements; loads that lie closer together than this read much the same lines


def without_taps(nest: Nest, taps: Sequence[Axis]) -> Nest:
    """With every reduction written out along these axes, the last of them innermost."""

    def written_out(node: Node) -> Node | None:
        if not isinstance(node, Part) or not (own := [axis for axis in taps if axis in node.reduce.axes]):
            return None
        state, looped = _combined(node.reduce, own), node.reduce.axes.difference(own)
        return (Reduce(node.reduce.reducer, looped, state).parts if looped else state)[node.number]

    return rewrite(nest, written_out)


def in_patches(nest: Nest, patch: Patch) -> Nest:
    """With one axis that counts the patches, laid end to end, and a store for each member of a patch."""
    counts = [axis.extent.ceil_over(size) for axis, size in patch.items()]
    number = total_extent(counts)
    corner = unflatten(Index.of(Axis(max(patch).path, number) if number.constant != 1 else 0), counts)
    stores: list[Store] = []
    guarded: dict[Node, Node] = {}
    for member in product(*map(range, patch.values())):
        point = {axis: i * patch[axis] + step for axis, i, step in zip(patch, corner, member, strict=True)}
        exists = Mask.of(axis.extent - 1 - i for axis, i in point.items())
        copy = rewrite(nest, lambda node, point=point: point.get(node) or _if_never_read(node))  # type: ignore[misc]
        for load in copy.loads:
            # Members may share a load only where the one that made it exists whenever the other does.
            made = guarded.get(load)
            if not (isinstance(made, Load) and _follows(made.mask, load.mask.meet(exists))):
                guarded[load] = Load(load.buffer, load.offset, load.mask.meet(exists))
        copy = replace_nodes(copy, {load: guarded[load] for load in copy.loads})
        stores += [Store(s.buffer, s.offset, s.value, None, s.mask.meet(exists)) for s in copy.stores]
    return Nest(tuple(store for store in stores if not _is_never(store.mask)))


def first_of_each_row(loads: Sequence[Load]) -> list[Load]:
    """Loads of the largest buffer that bring into the cache what the others read."""
    source = max((load.buffer for load in loads), key=lambda buffer: buffer.elements.typical, default=None)
    first: list[Load] = []
    for load in sorted((load for load in loads if load.buffer == source), key=lambda load: len(load.mask.margins)):
        gaps = ((load.offset - other.offset).constant for other in first)
        if all(gap is None or abs(gap) >= ROW for gap in gaps):
            first.append(load)
    return first


def _combined(whole: Reduce, taps: Sequence[Axis]) -> State:
    """Row by row, so that windows share their rows' results. Products share none, and a chain of them fuses best."""
    is_weighted = any(isinstance(value, Op) and value.name == "mul" for value in whole.state)
    states = list(_at_each(whole.state, taps))
    for length in [len(states)] if is_weighted else [axis.extent.typical for axis in reversed(taps)]:
        states = [reduce(whole.reducer.combine, states[i : i + length]) for i in range(0, len(states), length)]
    return states[0]


def _at_each(state: State, taps: Sequence[Axis]) -> Iterator[State]:
    for place in product(*(range(axis.extent.typical) for axis in taps)):
        point = dict(zip(taps, map(Index.of, place), strict=True))
        yield tuple(rewrite(value, point.get) for value in state)


def _if_never_read(node: Node) -> Node | None:
    match node:
        case Load() if _is_never(node.mask):
            return const(0, node.dtype)
        case Op("where", (Mask() as mask, _, otherwise)) if _is_never(mask):
            return otherwise
    return None


def _is_never(mask: Mask) -> bool:
    return any(margin.high < 0 for margin in mask.margins)


def _follows(mask: Mask, given: Mask) -> bool:
    return all(any((margin - known).low >= 0 for known in given.margins) for margin in mask.margins)
