"""Lets a sum across rows ride along with another kernel that reads the same rows.

That is the shape of a norm's backward pass: a result for each row, and the weights' gradients summed over all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.values import Load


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


def _is_plain(nest: Nest) -> bool:
    is_special = nest.matmuls or nest.scanned or nest.bases or any(store.accumulate for store in nest.stores)
    return type(nest) is Nest and len(nest.axes) == 2 and not is_special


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
