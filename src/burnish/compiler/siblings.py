"""Lets a kernel ride along with another that reads the same, though neither needs the other.

That is the shape of backward passes. A gate's has a gradient for each factor. A norm's has a result for each row, and
the weights' gradients summed over all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis, Division, Index
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load

MOST_STORES = 4  # of elementwise kernels that become one


def with_elements_beside(kernels: Sequence[Nest], is_wanted: Callable[[Nest, Nest], bool]) -> list[Nest]:
    """Elementwise kernels join, if their results lie alike. `is_wanted` is asked about the earlier and the later."""
    kernels = list(kernels)
    for guest in list(filter(_is_elementwise, kernels)):
        for host in filter(_is_elementwise, kernels[: kernels.index(guest)]):
            both = _at_the_same_places(host, guest)
            if both and (order := _in_order(kernels, host, guest, both)) and is_wanted(host, guest):
                kernels = order
                break
    return kernels


def with_sums_beside(kernels: Sequence[Nest], is_wanted: Callable[[Nest, Nest], bool]) -> list[Nest]:
    """`is_wanted` is asked about a sum, and the kernel that would have it."""
    kernels = list(kernels)
    for guest in list(filter(_sums_across_rows, kernels)):
        hosts = sorted((host for host in kernels if host is not guest), key=_sums_across_rows)
        for host in hosts if guest in kernels else ():
            both = _beside(host, guest)
            if both and (order := _in_order(kernels, host, guest, both)) and is_wanted(guest, both):
                kernels = order
                break
    return kernels


def _is_special(nest: Nest) -> bool:
    is_added = any(store.accumulate for store in nest.stores)
    return type(nest) is not Nest or bool(nest.matmuls or nest.scanned or nest.bases) or is_added


def _is_elementwise(nest: Nest) -> bool:
    """Whether it fills its results, in the same order, with no reduction."""
    offset, count = nest.stores[0].offset, volume(nest.axes)
    fills = all(s.offset is offset and s.buffer.elements is count and not s.mask.margins for s in nest.stores)
    return fills and not nest.reduces and not _is_special(nest) and all(map(offset.stride, nest.axes))


def _at_the_same_places(host: Nest, guest: Nest) -> Nest | None:
    """Both as one nest, if they then read a whole tensor alike and need no more divisions."""
    is_alike = volume(host.axes) is volume(guest.axes) and not set(host.reads).isdisjoint(guest.reads)
    if not is_alike or len(host.stores) + len(guest.stores) > MOST_STORES or _needs(guest, host):
        return None
    offset, own = host.stores[0].offset, guest.stores[0].offset
    moved = guest.substituted({axis: offset // (own.stride(axis) or 1) % axis.extent for axis in guest.axes})
    is_shared = any(_is_whole(load, host.axes) for load in set(host.loads) & set(moved.loads))
    is_simple = moved.stores[0].offset is offset and len(find([moved], Division)) <= len(find([guest], Division))
    return Nest(host.stores + moved.stores) if is_shared and is_simple else None


def _is_plain(nest: Nest) -> bool:
    return len(nest.axes) == 2 and not _is_special(nest)


def _sums_across_rows(nest: Nest) -> bool:
    if not _is_plain(nest) or nest.shared or nest.reduced != {nest.axes[0]}:
        return False
    return step(nest.accesses[0].offset, nest.axes[1]) == 1


def _beside(host: Nest, guest: Nest) -> Nest | None:
    """Both as one nest, if they read a whole matrix in the same way."""
    if not _is_plain(host) or host.shared - {host.axes[1]}:
        return None
    pairs = list(zip(guest.axes, host.axes, strict=True))
    if any(own.extent is not other.extent for own, other in pairs):
        return None
    moved = guest.substituted({own: Index.of(other) for own, other in pairs})
    both = Nest(host.stores + moved.stores)
    is_shared = any(_is_whole(load, host.axes) for load in set(host.loads) & set(moved.loads))
    return both if is_shared and both.loop_order is not None and both.splittable == {host.axes[0]} else None


def _is_whole(load: Load, axes: Sequence[Axis]) -> bool:
    return load.offset.free == set(axes)


def _in_order(kernels: Sequence[Nest], host: Nest, guest: Nest, both: Nest) -> list[Nest] | None:
    """With `both` in the place of one of the two, if the other can move there."""
    first, last = sorted(map(kernels.index, (host, guest)))
    before, between, after = kernels[:first], kernels[first + 1 : last], kernels[last + 1 :]
    if not any(_needs(kernel, kernels[first]) for kernel in (*between, kernels[last])):
        return [*before, *between, both, *after]
    if not any(_needs(kernels[last], kernel) for kernel in (kernels[first], *between)):
        return [*before, both, *between, *after]
    return None


def _needs(reader: Nest, writer: Nest) -> bool:
    written = {buffer.name for buffer in writer.writes}
    return bool(written.intersection([*(buffer.name for buffer in (*reader.reads, *reader.writes)), *reader.bases]))
