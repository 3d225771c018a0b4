"""Schedules for CPUs. A tile is what stays in a core's cache, and the emitter walks it a vector at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from burnish.compiler.axes import normalized
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Nest, Spanned, volume
from burnish.compiler.matvec import is_matrix_vector, streams_codes
from burnish.compiler.schedule.model import SMALL_KERNEL, Model, scaled
from burnish.compiler.schedule.tiling import Bands, Schedule, elements, programs

TILE = 8192  # elements; a few such arrays fill the nearest cache
TOO_FEW_TO_PACK = 12  # rows, for which a tile of the second operand is not worth transposing
LINES = 32  # of a matrix, for which a program makes their vector ready once
LONGEST_SUM = 512  # terms added one after another; beyond it, rounding errors outgrow PyTorch's blocked sums
LINE_OVERHEAD = 4  # fetching a line of a matmul's tile takes as long as this many of its sums
MOST_TILE_BYTES = 1 << 19  # tiles live on the threads' stacks


class Cpu(Model):
    terms_for_a_store = 32

    def arranged(self, nest: Nest) -> Nest:
        """Vectors run across a pool's windows, where one window would not fill them."""
        nest = normalized(nest)
        if nest.matmuls or not nest.reduces or not nest.axes or nest.axes[-1] in nest.parallel:
            return nest
        along = vector_axis(nest.accesses[0].offset, nest.axes, self.device.lanes)
        # Shuffles for a wide step pay only where most vectors are whole.
        widest = widest_step(self.device.lanes) if along.extent.typical >= 2 * self.device.lanes else 4
        for access in (access for access in nest.accesses if along in access.offset.free):
            stride = constant_strides(access.offset, [along]).get(along, 0)
            if not 0 < stride <= (widest if access in nest.loads else 1):
                return nest
        return in_order(nest, sorted(nest.axes, key=lambda axis: axis is along))

    def fits(self, nest: Nest, schedule: Schedule) -> bool:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns, depth = (elements(tilings, band) for band in (bands.rows, bands.columns, bands.depth))
        held = max(rows, 6) * max(columns, depth) if nest.matmuls else rows * columns * depth
        return 4 * held <= min(self.device.local_bytes // 2, MOST_TILE_BYTES)

    def _for_matmul(self, nest: Nest) -> Schedule:
        return self._best_matmul(nest, LINE_OVERHEAD)

    def _for_chain(self, nest: Nest) -> Schedule:
        """A tile of the inner product stays near the core, and all of the other operands pass by it."""
        outer = nest.matmuls[0]
        # Few rows only read their keys, so what counts is to read few that are hidden.
        depth = 64 if isinstance(nest, Spanned) and volume(outer.rows).typical <= TOO_FEW_TO_PACK else 256
        schedule = Schedule(96, volume(outer.columns).high, depth, split=int(bool(nest.splittable - {outer.depth})))
        while schedule.rows > 24 and programs(self.tilings(nest, schedule)) < 4 * self.device.cores:
            schedule = scaled(schedule, rows=0.5)
        return self._split_to_fill(nest, schedule, self.device.cores)

    def _matmul_options(self, nest: Nest) -> Iterator[Schedule]:
        split = int(bool(nest.splittable - {nest.matmuls[0].depth}))
        for rows in (128, 64, 32, 12, 6):
            for columns in (192, 128, 64, 32):
                option = Schedule(rows, columns, LONGEST_SUM, group=64)
                is_spread = programs(self.tilings(nest, option)) >= 4 * self.device.cores
                yield option if is_spread else replace(option, split=split)

    def _for_loops(self, nest: Nest) -> Schedule:
        bands, work = Bands.of(nest), volume(nest.axes).typical
        length = volume(bands.depth).typical
        if bands.rows:
            schedule = Schedule(rows=32, columns=64)
        elif streams_codes(nest):
            schedule = Schedule(columns=2 * LINES, depth=min(length, LONGEST_SUM))
        elif nest.axes and nest.axes[-1] in bands.columns:
            depth = min(length, 256 if nest.shared else 32)
            schedule = Schedule(columns=max(TILE // depth, 64), depth=depth)
        else:
            held = volume(nest.shared).typical
            depth = max(held if held <= 4 * TILE else 1, min(length, LONGEST_SUM * self.device.lanes // 2))
            schedule = Schedule(columns=max(TILE // depth, LINES if is_matrix_vector(nest) else 1), depth=depth)
        if work <= SMALL_KERNEL:
            return schedule
        # A long reduction is split even when there are programs enough, since two short sums are more exact.
        tilings = self.tilings(nest, schedule)
        trips = math.prod(tilings[axis].tiles.typical for axis in nest.splittable)
        return replace(schedule, split=64) if trips > 256 else self._split_to_fill(nest, schedule, self.device.cores)

    def _moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        for by in (2, 0.5):
            yield from (scaled(schedule, **{knob: by}) for knob in ("rows", "columns", "depth", "split"))
        if nest.matmuls:
            yield replace(schedule, group=1 if schedule.group > 1 else 64)
        yield self._split_to_fill(nest, schedule, 4 * self.device.cores)


def widest_step(lanes: int) -> int:
    """Up to this stride, whole vectors are loaded and shuffled. Beyond it, elements are gathered."""
    return max(4, lanes // 2)


def vector_axis(offset: Index, axes: Collection[Axis], lanes: int) -> Axis:
    """The axis along which an access fills the most lanes, at the least stride."""
    near = [
        axis for axis, stride in constant_strides(offset, sorted(axes)[::-1]).items() if stride <= widest_step(lanes)
    ]
    return max(near, key=lambda axis: min(axis.extent.typical, widest_step(lanes) + 1), default=max(axes))


def constant_strides(offset: Index, axes: Iterable[Axis]) -> dict[Axis, int]:
    """Those that are positive, the least first."""
    strides = {axis: stride.constant or 0 for axis in axes if (stride := offset.stride(axis))}
    return {axis: strides[axis] for axis in sorted(strides, key=strides.__getitem__) if strides[axis] > 0}


def in_order(nest: Nest, axes: Iterable[Axis]) -> Nest:
    return nest.substituted({axis: Index.of(Axis((n,), axis.extent)) for n, axis in enumerate(axes)})
