"""Lines a scan up with its reader, which may walk it from the far end or put padding around it."""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, replace_nodes, rewrite
from burnish.compiler.ir.values import EVERYWHERE, Buffer, Load, Scan, masked, where


def turned(reader: Nest, scan: Nest) -> Nest:
    """With each axis along which it reads the scan backwards run the other way."""
    offset = next(load.offset for load in reader.loads if load.buffer in scan.writes)
    backwards = [axis for axis in offset.free - reader.scanned if (by := offset.stride(axis)) and by.high < 0]
    return reader.substituted({axis: axis.extent - 1 - axis for axis in backwards})


def unpadded(reader: Nest, scan: Nest) -> tuple[Nest, Nest]:
    """Both, once the scan runs over the reader's padding too, where it takes in nothing and gives zero."""
    loads = [load for load in reader.loads if load.buffer in scan.writes]
    offset, mask, (own,) = loads[0].offset, loads[0].mask, scan.scanned
    if len(mask.free) != 1 or any((load.offset, load.mask) != (offset, mask) for load in loads):
        return reader, scan
    (axis,), stride = mask.free, scan.stores[0].offset.stride(own)
    start = next((-rest for margin in mask.margins if not (rest := margin - axis).free), Index.of(0))
    stop = next((rest + 1 for margin in mask.margins if not (rest := margin + axis).free), axis.extent)
    if any(margin.stride(axis) not in (Index.of(1), Index.of(-1)) for margin in mask.margins):
        return reader, scan
    if stride is None or offset.stride(axis) is not stride or (own.extent - (stop - start)).low < 0:
        return reader, scan
    row = offset - stride * (Index.of(axis) - start)
    if row.low < 0 or (row // stride % own.extent).terms:
        return reader, scan
    longer = Axis(own.path, axis.extent)
    inside, size = rewrite(mask, {axis: Index.of(longer)}.get), scan.writes[0].elements
    (old,) = scan.reduces
    state = [masked(rewrite(value, {own: Index.of(longer) - start}.get), inside) for value in old.state]
    pairs = zip(state, old.reducer.identity(old.state), strict=True)
    new = Scan(old.reducer, frozenset([longer]), tuple(where(inside, *pair) for pair in pairs))
    buffers: dict[Buffer, Buffer] = {buffer: replace(buffer, name=f"{buffer.name}_padded") for buffer in scan.writes}
    stores = tuple(
        Store(buffers[s.buffer], s.offset - stride * own + size * longer, where(inside, part, 0), None, EVERYWHERE)
        for s in scan.stores
        for part in [replace_nodes(s.value, {old: new})]
    )
    whole: dict[Node, Node] = {load: Load(buffers[load.buffer], row + size * axis, EVERYWHERE) for load in loads}
    return replace_nodes(reader, whole), Nest(stores)
