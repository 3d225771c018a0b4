"""Kernels that visit every pair of two sets of points, as forces and distances do, with no matmul to make of it."""

from __future__ import annotations

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.unroll import without_taps

FEWEST_USES = 64  # of each element that is loaded or stored
MOST_COORDINATES = 4


def is_pairwise(nest: Nest) -> bool:
    if nest.matmuls or nest.scanned or not nest.reduces or any(store.accumulate for store in nest.stores):
        return False
    return volume(nest.axes).typical >= FEWEST_USES * max(volume(access.free).typical for access in nest.accesses)


def with_coordinates_written_out(nest: Nest) -> Nest:
    """Each lane then has all of a pair's in registers, and trades none with its neighbours."""
    short = [axis for axis in nest.axes if 1 < (axis.extent.constant or 0) <= MOST_COORDINATES]
    for axis in [axis for axis in short if axis in nest.reduced][:1]:
        nest = without_taps(nest, [axis])
        copies = (nest.substituted({axis: Index.of(number)}) for number in range(axis.extent.high))
        nest = Nest(tuple(dict.fromkeys(store for copy in copies for store in copy.stores)))
    return nest
