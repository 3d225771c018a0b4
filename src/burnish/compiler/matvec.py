"""Fusion for products of a matrix and a vector. They are plain sums, so one kernel may hold several, and a norm too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from burnish.compiler.ir.index import Axis, Index, flatten, unflatten
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import Node, find, rewrite
from burnish.compiler.ir.values import INT, Code, Load, Mask, Op, Reduce, Repeated, const

MOST_PARTS = 8  # of an axis that is written out
LONGEST_REPEATED = 1 << 14  # elements that every program reads again

Point = dict[Axis, Index]


def in_parts(readers: Sequence[Nest], producer: Nest, point: Callable[[Nest, Load], Point]) -> dict[Nest, Nest]:
    """Each load computes its own elements, if together they take no more than there are.

    That serves readers of separate slices, and one that pairs elements, as a gate or a rotation does.
    """
    is_single = len(producer.reduces) == len(producer.stores) == 1
    if not (is_single and is_matrix_vector(producer)) or any(reader.matmuls or reader.scanned for reader in readers):
        return {}
    written = {reader: _written_out(reader, producer) for reader in readers}
    loads = [(nest, load) for nest in written.values() for load in nest.loads if load.buffer in producer.writes]
    is_plain = all(not load.mask.margins and nest.contexts[load] == load.free for nest, load in loads)
    if not is_plain or sum(volume(load.free).high for _, load in loads) > volume(producer.free).low:
        return {}

    def with_own_sums(reader: Nest) -> Nest:
        (own,) = producer.reduces
        others = [reduce.axes for reduce in reader.reduces if not reduce.axes & reader.free]
        shared = _same_axes(own.axes, [axes for axes in others if all(not axes & x.free for _, x in loads)])
        (store,) = producer.stores
        return rewrite(
            reader,
            lambda node: (
                rewrite(store.value, (point(producer, node) | shared).get)
                if isinstance(node, Load) and node.buffer == store.buffer
                else None
            ),
        )

    return {reader: with_own_sums(nest) for reader, nest in written.items()}


def in_every_program(readers: Sequence[Nest], producer: Nest) -> dict[Nest, Nest]:
    """The statistics of a vector, in the kernels that multiply matrices by it."""
    is_short = not producer.free and volume(producer.axes).high <= LONGEST_REPEATED and len(producer.reduces) == 1
    if not is_short or producer.matmuls or producer.scanned or not all(map(is_matrix_vector, readers)):
        return {}
    (own,), fused = producer.reduces, {}
    for reader in readers:
        loads = [load for load in reader.loads if load.buffer in producer.writes]
        shared = _same_axes(own.axes, [reduce.axes for reduce in reader.reduces])
        if not shared or any(load.mask.margins for load in loads):
            return {}
        moved = rewrite(producer.substituted(shared), _as_repeated)
        values = {store.buffer: store.value for store in moved.stores}
        fused[reader] = rewrite(reader, lambda node, of=values.get: of(node.buffer) if isinstance(node, Load) else None)  # type: ignore[misc]
    return fused


def is_matrix_vector(nest: Nest) -> bool:
    """Whether a plain sum in it multiplies what differs for each result by what many results share."""
    return not nest.matmuls and not nest.scanned and any(map(matrices_of, nest.reduces))


def matrices_of(reduce: Reduce) -> list[Load]:
    """What a product of a matrix and a vector reads only once. Empty for any other reduction."""
    if len(reduce.state) > 1 or not isinstance(term := reduce.state[0], Op) or term.name != "mul" or not reduce.free:
        return []
    loads = [load for load in find([term], Load) if reduce.axes <= load.free and not find([load], Code)]
    widest = max((load.free for load in loads), key=lambda axes: volume(axes).typical, default=frozenset())
    has_vector = any(not widest <= load.free for load in loads)
    return [load for load in loads if load.free == widest] if has_vector and widest == term.free else []


def streams_codes(nest: Nest) -> bool:
    """Whether its matrices are words, each with many codes."""
    return any(matrix.dtype == INT for reduce in nest.reduces for matrix in matrices_of(reduce))


def scales_of(nest: Nest) -> list[Load]:
    """Of its matrices of words: what differs for each line, and for each group of its codes but not within one."""
    return [
        load
        for reduce in nest.reduces
        if any(matrix.dtype == INT for matrix in matrices_of(reduce))
        for load in find(reduce.state, Load)
        if load.free & reduce.free and not load.free >= reduce.axes and not find([load], Code)
    ]


def _as_repeated(node: Node) -> Node | None:
    return Repeated(node.reducer, node.axes, node.state) if isinstance(node, Reduce) else None


def _same_axes(own: frozenset[Axis], options: Sequence[frozenset[Axis]]) -> Point:
    """These axes in terms of the first option that has as many points."""
    for axes in (sorted(axes) for axes in options if volume(axes) is volume(own)):
        flat = flatten(list(map(Index.of, axes)), [axis.extent for axis in axes])
        return dict(zip(sorted(own), unflatten(flat, [axis.extent for axis in sorted(own)]), strict=True))
    return {}


def _written_out(reader: Nest, producer: Nest) -> Nest:
    """With a store for each stretch of an axis along which a join takes the producer's elements from another place."""
    margins = {margin for load in reader.loads if load.buffer in producer.writes for margin in load.mask.margins}
    axes = frozenset().union(*(margin.free for margin in margins))
    if len(axes) != 1 or not axes <= reader.parallel or not (extent := (axis := min(axes)).extent.constant):
        return reader
    # Where each margin changes its sign.
    cuts = [(Index.of(axis) - m if m.stride(axis) is Index.of(1) else m + axis + 1).constant for m in margins]
    length = math.gcd(extent, *(1 if cut is None else cut for cut in cuts))
    if extent // length > MOST_PARTS:
        return reader
    inner = Index.of(Axis((*axis.path, 1), Index.of(length)) if length > 1 else 0)
    parts = (reader.substituted({axis: inner + start}) for start in range(0, extent, length))
    return rewrite(Nest(tuple(dict.fromkeys(store for part in parts for store in part.stores))), _without_dead_loads)


def _without_dead_loads(node: Node) -> Node | None:
    def is_never(mask: Node) -> bool:
        return isinstance(mask, Mask) and any(margin.high < 0 for margin in mask.margins)

    if isinstance(node, Load) and is_never(node.mask):
        return const(0, node.dtype)
    return node.args[2] if isinstance(node, Op) and node.name == "where" and is_never(node.args[0]) else None
