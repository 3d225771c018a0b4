"""Lets a kernel ride along with another that has the same values at hand, since it reads them or makes them.

That is the shape of training. A gate's backward pass has a gradient for each factor. A norm's has a result for each
row, and the weights' gradients summed over all of them. Its forward pass also returns its statistics.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Division, Index
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import find, replace_nodes
from burnish.compiler.ir.values import EVERYWHERE, Load, narrow

MOST_STORES = 4  # of elementwise kernels that become one
MOST_REDUCTIONS = 4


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
    """`is_wanted` is asked about a sum, and the kernel that would have it. Elementwise work may then come along."""
    kernels = list(kernels)
    for guest in [*filter(_sums_across_rows, kernels), *filter(_is_plain, filter(_is_elementwise, kernels))]:
        hosts = [host for host in kernels if host is not guest and (guest.reduces or host.shared)]
        hosts.sort(key=lambda host: (_sums_across_rows(host), not host.shared))
        for host in hosts if guest in kernels else ():
            both = _beside(host, guest)
            if both and (order := _in_order(kernels, host, guest, both)) and is_wanted(guest, both):
                kernels = order
                break
    return kernels


def with_reductions_together(kernels: Sequence[Nest], of: Nest, is_wanted: Callable[[Nest, Nest], bool]) -> list[Nest]:
    """Those that reduce a nest's results alike join, as a norm's backward sums do. One epilogue then has all."""
    kernels = list(kernels)
    readers = [each for each in kernels if _only_reduces(each) and _needs(each, of)]
    for guest in readers:
        for host in (each for each in kernels[: kernels.index(guest)] if _only_reduces(each) and _needs(each, of)):
            both = _reducing_alike(host, guest, of)
            if both and (order := _in_order(kernels, host, guest, both)) and is_wanted(host, guest):
                kernels = order
                break
    return kernels


def with_finishes_behind(kernels: Sequence[Nest], kept: Collection[str]) -> list[Nest]:
    """Elementwise work on a reduction's results joins it. Of those, only what is `kept` or still read is stored."""
    kernels = list(kernels)
    for guest in list(filter(_is_elementwise, kernels)):
        at = kernels.index(guest)
        host = next((kernel for kernel in reversed(kernels[:at]) if _needs(guest, kernel)), None)
        if host and (both := _behind(host, guest)) and (order := _in_order(kernels, host, guest, both)):
            needed = {*kept, *(buffer.name for kernel in order for buffer in kernel.reads)}
            stores = (store for store in both.stores if store.buffer.name in needed)
            kernels = [Nest(tuple(stores)) if kernel is both else kernel for kernel in order]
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
    moved = _storing_at(host.stores[0].offset, guest)
    return Nest(host.stores + moved.stores) if moved and _has_at_hand(host, moved) else None


def _only_reduces(nest: Nest) -> bool:
    is_flat = all(reduce.axes == nest.reduced for reduce in nest.reduces) and not nest.shared
    return bool(nest.reduces) and is_flat and not _is_special(nest)


def _reducing_alike(host: Nest, guest: Nest, of: Nest) -> Nest | None:
    """Both as one nest, if they then read the same elements of that one's results, and reduce the same axes."""
    own, other = (sorted(nest.axes, key=nest.reduced.__contains__) for nest in (guest, host))
    if [axis.extent for axis in own] != [axis.extent for axis in other] or _needs(guest, host):
        return None
    moved = guest.substituted(dict(zip(own, map(Index.of, other), strict=True)))
    ours, theirs = ({load for load in nest.loads if load.buffer in of.writes} for nest in (host, moved))
    both = Nest(host.stores + moved.stores)
    return both if ours == theirs and host.reduced == moved.reduced and len(both.reduces) <= MOST_REDUCTIONS else None


def _behind(host: Nest, guest: Nest) -> Nest | None:
    """Both as one nest, if the guest takes each result of a reduction where that is stored."""
    store = next((store for store in host.stores if store.buffer in guest.reads), None)
    whole = host.matmuls[0].reduce.free if host.matmuls else frozenset(host.axes)
    can_host = type(host) is Nest and not (host.scanned or host.bases or host.prologue)
    if not (store and can_host and store.free < whole and volume(store.free) is volume(guest.axes)):
        return None
    moved = _storing_at(store.offset, guest)
    return _joined(host, moved) if moved else None


def _storing_at(offset: Index, nest: Nest) -> Nest | None:
    """An elementwise nest in another's axes, if that needs no more divisions."""
    own = nest.stores[0].offset
    moved = nest.substituted({axis: offset // (own.stride(axis) or 1) % axis.extent for axis in nest.axes})
    is_simple = moved.stores[0].offset is offset and len(find([moved], Division)) <= len(find([nest], Division))
    return moved if is_simple else None


def _joined(host: Nest, moved: Nest) -> Nest | None:
    """The guest is handed what it would load from the host's results, unless some of that is stored at other points."""
    plain = (store for store in host.stores if not (store.accumulate or store.mask.margins))
    handed = {Load(each.buffer, each.offset, EVERYWHERE): narrow(each.value, each.buffer.dtype) for each in plain}
    both = Nest(host.stores + replace_nodes(moved, handed).stores)
    return both if set(both.reads).isdisjoint(both.writes) else None


def _is_plain(nest: Nest) -> bool:
    return len(nest.axes) == 2 and not _is_special(nest)


def _sums_across_rows(nest: Nest) -> bool:
    if not _is_plain(nest) or nest.shared or nest.reduced != {nest.axes[0]}:
        return False
    return step(nest.accesses[0].offset, nest.axes[1]) == 1


def _beside(host: Nest, guest: Nest) -> Nest | None:
    """Both as one nest, if the guest reads a whole matrix as the host reads or writes it."""
    if not _is_plain(host) or host.shared - {host.axes[1]}:
        return None
    pairs = list(zip(guest.axes, host.axes, strict=True))
    if any(own.extent is not other.extent for own, other in pairs):
        return None
    moved = guest.substituted({own: Index.of(other) for own, other in pairs})
    both = _joined(host, moved) if _has_at_hand(host, moved) else None
    return both if both and both.loop_order is not None and both.splittable == {host.axes[0]} else None


def _has_at_hand(host: Nest, moved: Nest) -> bool:
    """Whether the host has at hand an element of some tensor at each point, which the guest loads there."""
    at_hand = {*host.loads, *(Load(store.buffer, store.offset, EVERYWHERE) for store in host.stores)}
    return any(load.offset.free == set(host.axes) for load in at_hand.intersection(moved.loads))


def _in_order(kernels: Sequence[Nest], host: Nest, guest: Nest, both: Nest) -> list[Nest] | None:
    """With `both` in the place of one of the two, if the other can pass the kernels between them."""
    first, last = sorted(map(kernels.index, (host, guest)))
    before, between, after = kernels[:first], kernels[first + 1 : last], kernels[last + 1 :]
    if not any(_needs(kernel, kernels[first]) for kernel in between):
        return [*before, *between, both, *after]
    if not any(_needs(kernels[last], kernel) for kernel in between):
        return [*before, both, *between, *after]
    return None


def _needs(reader: Nest, writer: Nest) -> bool:
    written = {buffer.name for buffer in writer.writes}
    return bool(written.intersection([*(buffer.name for buffer in (*reader.reads, *reader.writes)), *reader.bases]))
