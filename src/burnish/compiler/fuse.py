"""Joins nests into kernels, by one move: a load becomes the expression that was stored.

The same move makes prologues, epilogues and epilogues that reduce. When a reduction is broadcast back over as many
points as it reduced, the two share their axes, and what both read is then one node, computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from burnish.compiler.axes import normalized, split_for
from burnish.compiler.ir.index import Axis, Index, flatten, unflatten
from burnish.compiler.ir.nest import Nest, Store, volume
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.values import Load, Reduce, padded

Point = dict[Axis, Index]

# Asked of a producer and the kernels that it would become part of. None: they cannot be scheduled on this device.
Pays = Callable[[Nest, Sequence[Nest]], bool | None]


@dataclass(frozen=True)
class Fusion:
    kernels: tuple[Nest, ...]
    choices: tuple[str, ...]  # the nests that could have gone either way


def fuse(
    nests: Sequence[Nest], outputs: Collection[str], apart: Collection[str], pays: Pays, against: Collection[str] = ()
) -> Fusion:
    """`apart` names nests that stay kernels of their own, and `against` those where `pays` is overruled."""
    kernels: list[Nest] = []
    choices = []
    for nest in reversed(nests):
        readers = [kernel for kernel in kernels if set(kernel.reads) & set(nest.writes)]
        producer = Nest(_needed(nest.stores, readers, outputs))
        fused = _fused(producer, readers, outputs) if readers and nest.name not in apart else {}
        verdict = pays(producer, [normalized(kernel) for kernel in fused.values()]) if fused else None
        if verdict is not None:
            choices.append(nest.name)
        if verdict is not None and verdict != (nest.name in against):
            kernels = [fused.get(kernel, kernel) for kernel in kernels]
        elif producer.stores:
            kernels.insert(0, producer)
    return Fusion(tuple(map(normalized, kernels)), tuple(choices))


def _needed(stores: Sequence[Store], readers: Sequence[Nest], outputs: Collection[str]) -> tuple[Store, ...]:
    return tuple(s for s in stores if s.buffer.name in outputs or any(s.buffer in r.reads for r in readers))


def _fused(producer: Nest, readers: Sequence[Nest], outputs: Collection[str]) -> dict[Nest, Nest]:
    """What each reader would become. Empty when the producer must stay a kernel of its own."""
    if any(store.accumulate for store in producer.stores):
        return {}
    if not producer.reduces and not _needed(producer.stores, [], outputs):
        fused = {reader: _repeated_in(reader, producer) for reader in readers}
    elif moved := _moved_into(readers[0], producer, also_store=_needed(producer.stores, readers[1:], outputs)):
        fused = {readers[0]: moved}
    else:
        return {}
    return fused if all(map(_is_legal, fused.values())) else {}


def _repeated_in(reader: Nest, producer: Nest) -> Nest:
    """Elementwise work is done again at every load."""

    def computed(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in producer.writes:
            store = producer.stores[producer.writes.index(node.buffer)]
            return padded(rewrite(store.value, _point(producer, node).get), node.mask, 0)
        return None

    return rewrite(reader, computed)


def _moved_into(reader: Nest, producer: Nest, also_store: Sequence[Store]) -> Nest | None:
    """Costly work is done once, so the reader must load each element, and all at the same point."""
    while True:
        loads = [load for load in reader.loads if load.buffer in producer.writes]
        points = [_point(producer, load) for load in loads]
        if not (change := split_for(walk(index for point in points for index in point.values()))):
            break
        reader = reader.substituted(change)
    point = points[0]
    if any(other != point for other in points) or any(load.mask.margins for load in loads) or not _is_one_to_one(point):
        return None
    moved = producer.substituted(point | _shared_axes(reader, producer, loads))
    values = {store.buffer: store.value for store in moved.stores}
    reader = rewrite(reader, lambda node: values.get(node.buffer) if isinstance(node, Load) else None)
    kept = {store.buffer for store in also_store}
    return Nest(reader.stores + tuple(store for store in moved.stores if store.buffer in kept))


def _point(producer: Nest, load: Load) -> Point:
    """Where the producer stood when it stored what `load` reads."""
    offset = producer.stores[producer.writes.index(load.buffer)].offset
    return {axis: load.offset // (offset.stride(axis) or 1) % axis.extent for axis in sorted(offset.free)}


def _is_one_to_one(point: Point) -> bool:
    flat = flatten(list(point.values()), [axis.extent for axis in point])
    strides = {axis: stride for axis in flat.free if (stride := flat.stride(axis))}
    order = sorted(strides, key=lambda axis: -strides[axis].typical)
    return flat is _flattened(order) and volume(order) is volume(point)


def _shared_axes(reader: Nest, producer: Nest, loads: Sequence[Load]) -> Point:
    """The producer's reduced axes in terms of the reader's: those it is broadcast over, or another reduction's."""
    if producer.matmuls or not producer.reduced:
        return {}
    context = frozenset().union(*(reader.contexts[load] for load in loads))
    siblings = (reduce.axes for reduce in reader.reduces if not reduce.axes & context)
    own = sorted(producer.reduced)
    broadcast = context - loads[0].free
    for axes in (broadcast, broadcast & reader.reduced, *siblings):
        if volume(axes) is volume(own):
            return dict(zip(own, unflatten(_flattened(sorted(axes)), [axis.extent for axis in own]), strict=True))
    return {}


def _flattened(axes: Sequence[Axis]) -> Index:
    return flatten([Index.of(axis) for axis in axes], [axis.extent for axis in axes])


def _is_legal(kernel: Nest) -> bool:
    """Whether loops can be made of it. A matmul's tile is the whole kernel's, and its operands are elementwise."""
    if kernel.loop_order is None:
        return False
    if not kernel.matmuls:
        return True
    depths = {matmul.depth for matmul in kernel.matmuls}
    return (
        set(kernel.axes) == kernel.matmuls[0].reduce.free | depths
        and not depths & kernel.free
        and not any(find(matmul.reduce.state, Reduce) for matmul in kernel.matmuls)
    )
