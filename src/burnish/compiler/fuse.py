"""Joins nests into kernels, by one move: a load becomes the expression that was stored.

The same move makes prologues, epilogues and epilogues that reduce. When a reduction is broadcast back over as many
points as it reduced, the two share their axes, and what both read is then one node, computed once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from burnish.compiler.axes import split_for, step, stretched
from burnish.compiler.ir.index import Axis, Index, flatten, unflatten
from burnish.compiler.ir.nest import Nest, Store, volume
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.values import Buffer, Fallback, Load, Reduce, Value, padded
from burnish.compiler.lining import turned, unpadded
from burnish.compiler.matvec import in_every_program, in_parts
from burnish.compiler.online import with_online_softmax
from burnish.compiler.siblings import (
    with_elements_beside,
    with_finishes_behind,
    with_reductions_together,
    with_sums_beside,
)
from burnish.compiler.spans import hidden_terms, looks_holed, stored_mask, with_spans

Point = dict[Axis, Index]

TWICE = "_twice"  # after a nest's name: the choice between storing it and computing it for each reader
SPANS = "_spans"  # and for a chain, whether it leaves out the terms that are hidden
BESIDE = "_beside"  # whether it joins a kernel that only reads the same
HOLES = "_holes"  # also between the first that counts and the last
CLEAR = "_clear"  # whether it reads a stored mask only at the ends of the spans


class Advisor(Protocol):
    """What fusion asks a model of the device."""

    def arranged(self, nest: Nest) -> Nest:
        """With the axes by which it will be scheduled."""

    def pays(self, producer: Nest, kernels: Sequence[Nest], below: Nest | None) -> bool | None:
        """Whether to make these kernels, or None if they do not fit. `below` is a matmul that may yet join them."""

    def repeats(self, producer: Nest, readers: int) -> bool:
        """Whether a matmul is sooner computed for each reader than stored."""

    def has_room(self, kernel: Nest) -> bool:
        """For sums across its rows, beside its own work."""

    def skips(self, hidden: Value, chain: Nest) -> bool:
        """Whether finding a chain's hidden terms is likely to cost less than leaving them out saves."""

    def spares_mask(self, chain: Nest) -> bool | None:
        """Whether a loop of their own pays for the tiles that a stored mask leaves alone. None if it cannot."""


@dataclass(frozen=True)
class Fusion:
    kernels: tuple[Nest, ...]
    choices: tuple[str, ...]  # the nests that could have gone either way


def fuse(
    nests: Sequence[Nest],
    outputs: Collection[str],
    apart: Collection[str],
    advisor: Advisor,
    against: Collection[str] = (),
) -> Fusion:
    """`apart` names nests that stay kernels of their own, and `against` the choices where the advisor is overruled."""
    kernels: list[Nest] = []
    choices = []
    below = _matmuls_below(nests, apart)
    outputs = {*outputs, *(base for nest in nests for base in nest.bases)}

    def offer(producer: Nest, fused: dict[Nest, Nest], nest: Nest) -> bool | None:
        return advisor.pays(producer, list(map(advisor.arranged, fused.values())), below.get(nest)) if fused else None

    def is_chosen(name: str, advice: bool) -> bool:
        choices.append(name)
        return advice != (name in against)

    def joins(host: Nest, guest: Nest) -> bool:
        return host.name not in apart and guest.name not in apart and is_chosen(guest.name + BESIDE, True)

    for nest in reversed(nests):
        if nest.reduces:  # it moves into one reader and is stored for the rest, so they had best be one
            kernels = with_elements_beside(kernels, joins)
        if nest.matmuls or nest in below:
            kernels = with_reductions_together(kernels, nest, joins)
        readers = [kernel for kernel in kernels if set(kernel.reads) & set(nest.writes)]
        producer = Nest(_needed(nest.stores, readers, outputs))
        is_free = bool(readers) and nest.name not in apart
        fused = _twice(producer, readers, outputs) if is_free else {}
        if not (offer(producer, fused, nest) and is_chosen(nest.name + TWICE, advisor.repeats(producer, len(readers)))):
            fused = _around_a_vector(producer, readers, outputs) if is_free else {}
            fused = fused or (_fused(producer, readers, outputs) if is_free else {})
            advice = offer(producer, fused, nest)
            if advice and producer.matmuls and _become_one_kernel(readers, advisor):
                advice = False  # an epilogue that did the work of the first would save no pass
            fused = fused if advice is not None and is_chosen(nest.name, advice) else {}
        if fused:
            kernels = [fused.get(kernel, kernel) for kernel in kernels]
        elif producer.stores:
            kernels.insert(0, producer)
    finished: list[Nest] = []
    arranged = [advisor.arranged(with_online_softmax(kernel)) for kernel in with_elements_beside(kernels, joins)]
    arranged = with_sums_beside(
        arranged, lambda sums, both: advisor.has_room(both) and is_chosen(sums.name + BESIDE, True)
    )
    for kernel in with_finishes_behind(arranged, outputs):
        hidden = hidden_terms(kernel) if kernel.prologue else None
        if hidden and is_chosen(kernel.name + SPANS, advisor.skips(hidden, kernel)):
            has_holes = is_chosen(kernel.name + HOLES, looks_holed(kernel, hidden))
            advice = None if has_holes else advisor.spares_mask(kernel)
            mask = stored_mask(kernel, hidden)
            is_spared = mask and advice is not None and is_chosen(kernel.name + CLEAR, advice)
            finder, chain = with_spans(kernel, hidden, has_holes, mask if is_spared else None)
            finished += [advisor.arranged(finder), chain]
        else:
            finished.append(kernel)
    return Fusion(tuple(finished), tuple(dict.fromkeys(choices)))


def _matmuls_below(nests: Sequence[Nest], apart: Collection[str]) -> dict[Nest, Nest]:
    """For each nest that may become part of a matmul's epilogue, that matmul."""
    below: dict[Nest, Nest] = {}
    sources: dict[Buffer, Nest] = {}
    for nest in (nest for nest in nests if not nest.scanned):
        if found := next((sources[buffer] for buffer in nest.reads if buffer in sources), None):
            below[nest] = found
        if (source := nest if nest.matmuls else found) and nest.name not in apart:
            sources.update(dict.fromkeys(nest.writes, source))
    return below


def _become_one_kernel(readers: Sequence[Nest], advisor: Advisor) -> bool:
    if len(readers) < 2:
        return False
    arranged = list(map(advisor.arranged, readers))
    return len(with_sums_beside(arranged, lambda _, both: advisor.has_room(both))) == 1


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


def _around_a_vector(producer: Nest, readers: Sequence[Nest], outputs: Collection[str]) -> dict[Nest, Nest]:
    if _needed(producer.stores, [], outputs):
        return {}
    loads = sum(load.buffer in producer.writes for reader in readers for load in reader.loads)
    fused = in_every_program(readers, producer) or (in_parts(readers, producer, _point) if loads > 1 else {})
    return fused if all(map(_is_legal, fused.values())) else {}


def _twice(producer: Nest, readers: Sequence[Nest], outputs: Collection[str]) -> dict[Nest, Nest]:
    """What the readers of a matmul would become if each did it again, so that its result is never stored."""
    if len(readers) < 2 or not producer.matmuls or _needed(producer.stores, [], outputs):
        return {}
    fused = {reader: _moved_into(reader, producer, also_store=()) for reader in readers}
    legal = {reader: kernel for reader, kernel in fused.items() if kernel and _is_legal(kernel)}
    return legal if len(legal) == len(readers) else {}


def _repeated_in(reader: Nest, producer: Nest) -> Nest:
    """Elementwise work is done again at every load."""

    def computed(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in producer.writes:
            store = producer.stores[producer.writes.index(node.buffer)]
            return padded(rewrite(store.value, _point(producer, node).get), node.mask, 0)
        return None

    return rewrite(reader, computed)


def _moved_into(reader: Nest, producer: Nest, also_store: Sequence[Store]) -> Nest | None:
    """Costly work is done once, so the reader must load all at the same point, and each element once if at all."""
    if producer.scanned:
        reader = turned(reader, producer)
        reader, producer = (reader, producer) if also_store else unpadded(reader, producer)
    while True:
        loads = [load for load in reader.loads if load.buffer in producer.writes]
        points = [_point(producer, load) for load in loads]
        indices = list(walk(index for point in points for index in point.values()))
        if change := split_for(indices, whole=reader.scanned):
            reader = reader.substituted(change)
        elif not reader.matmuls and (change := split_for(indices, ragged=True, whole=reader.scanned)):
            reader = stretched(reader, change, unmasked=producer.writes)
        else:
            break
    point = points[0]
    if any(other != point for other in points) or any(load.mask.margins for load in loads):
        return None
    if not _is_one_to_one(point) and (also_store or not _never_repeats(point)):
        return None
    if not all(isinstance(point[axis].atom, Axis) for axis in producer.scanned):
        return None
    moved = producer.substituted(point | _shared_axes(reader, producer, loads))
    pairs = zip(producer.matmuls, moved.matmuls, strict=False)
    if len(moved.matmuls) != len(producer.matmuls) or any(old.rows and not new.rows for old, new in pairs):
        return None  # a single line of a matmul is no work for a matrix unit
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


def _never_repeats(point: Point) -> bool:
    """As a pool's windows do not, though they may leave out the last few elements."""
    seen: set[Axis] = set()
    for index in point.values():
        strides = {axis: stride for axis in index.free if (stride := index.stride(axis))}
        if len(strides) < len(index.free) or seen & index.free:
            return False
        seen |= index.free
        span = Index.of(0)
        for axis in sorted(strides, key=lambda axis: strides[axis].typical):
            if (strides[axis] - span).low <= 0:
                return False
            span += strides[axis] * (axis.extent - 1)
    return True


def _shared_axes(reader: Nest, producer: Nest, loads: Sequence[Load]) -> Point:
    """The producer's reduced axes in terms of the reader's: those it is broadcast over, or another reduction's."""
    is_outer = producer.is_link and not reader.matmuls
    if (producer.matmuls and not is_outer) or producer.scanned or not producer.reduced:
        return {}
    context = frozenset().union(*(reader.contexts[load] for load in loads))
    options = [reduce.axes for reduce in reader.reduces if not reduce.axes & context]
    own = _as_read(producer.reduced, producer, reader)
    broadcast = context - loads[0].free
    if not is_outer:
        summed = [matmul.reduce.axes for matmul in reader.matmuls if not matmul.reduce.axes & loads[0].free]
        rows = [broadcast & matmul.rows for matmul in reader.matmuls]
        options = [*(summed + rows) * reader.is_link, broadcast, broadcast & reader.reduced, *options]
    for axes in options:
        if volume(axes) is volume(own):
            flat = _flattened(_as_read(axes, reader, producer))
            return dict(zip(own, unflatten(flat, [axis.extent for axis in own]), strict=True))
    return {}


def _as_read(axes: frozenset[Axis], nest: Nest, other: Nest) -> list[Axis]:
    """In the order of a buffer that both nests read, so that their loads of it come out the same."""
    common = (load.offset for load in nest.loads if load.buffer in other.reads and axes <= load.offset.free)
    offset = next(common, Index.of(0))
    return sorted(sorted(axes), key=lambda axis: -step(offset, axis))


def _flattened(axes: Sequence[Axis]) -> Index:
    return flatten([Index.of(axis) for axis in axes], [axis.extent for axis in axes])


def _is_legal(kernel: Nest) -> bool:
    """Whether loops can be made of it. A matmul's tile is the whole kernel's, and only a chain's operand reduces."""
    if kernel.loop_order is None or (kernel.scanned and kernel.matmuls):
        return False
    if any(buffer.name in kernel.bases for buffer in kernel.reads):
        return False
    if not kernel.matmuls:
        return True
    if kernel.prologue:
        return _is_legal_chain(kernel)
    product = kernel.matmuls[0].reduce
    exact = find((fallback.exact for fallback in find([kernel], Fallback)), Reduce)
    summed = product.axes.union(*(reduce.axes for reduce in exact))
    return (
        set(kernel.axes) == product.free | summed
        and not summed & kernel.free
        and not any(find(matmul.reduce.state, Reduce) for matmul in kernel.matmuls)
    )


def _is_legal_chain(kernel: Nest) -> bool:
    """Each inner matmul makes a tile of the outer one's rows by its depth."""
    outer, *others = kernel.matmuls
    own = outer.reduce.free | outer.reduce.axes
    return (
        not others
        and set(kernel.axes) == own.union(*(inner.reduce.axes for inner in kernel.inner))
        and kernel.free <= outer.reduce.free
        and not find((second for _, second in outer.products), Reduce)
        and all(
            (outer.depth in inner.rows | inner.columns)
            and not inner.reduce.axes & own
            and not find(inner.reduce.state, Reduce)
            for inner in kernel.inner
        )
    )
