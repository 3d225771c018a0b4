"""Schedules for a GPU's pools and for convolutions that use no matrix unit.

Each lane computes a patch of results by itself, in registers, and neighbouring lanes take neighbouring patches. So the
knobs are `unroll` for the taps that are written out, `rows` for the results of a patch, and `group` for how many of
those lie side by side in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from burnish.compiler import axes
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import find, walk
from burnish.compiler.ir.values import Load, Lookup, Reduce
from burnish.compiler.schedule.gpu_loops import GpuLoops
from burnish.compiler.schedule.model import SMALL_KERNEL, scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Schedule
from burnish.compiler.unroll import Patch, in_patches, without_taps

MOST_TAPS = 64  # that are written out; loops walk the rest
MOST_TERMS = 1024  # of a patch, written out; with more a kernel takes too long to compile
WIDEST_STEP = 16  # from one lane's window to the next, beyond which lanes had better share a window
LANES_TO_FILL = 1024  # for each multiprocessor
VECTOR_BYTES = 8

step = lru_cache(maxsize=1024)(axes.step)


class GpuWindows(GpuLoops):
    def unrolled(self, nest: Nest, schedule: Schedule) -> Nest:
        if not (schedule.unroll and _has_windows(nest)):
            return nest
        return in_patches(without_taps(_in_rows(nest), _taps(nest, schedule)), _patch(nest, schedule))

    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        """Windows that overlap lose more with their patches, or with lanes across the grain, than a store costs."""
        is_large = producer.reduces and not kernel.matmuls and volume(kernel.axes).typical > 32 * SMALL_KERNEL
        if is_large and any(map(_overlaps, kernel.reduces)) and not (_has_windows(kernel) and _is_near(kernel)):
            return False
        return super()._pays(producer, kernel)

    def _for_loops(self, nest: Nest) -> Schedule:
        return self._for_windows(nest) if _has_windows(nest) and _fills_no_tile(nest) else super()._for_loops(nest)

    def _for_windows(self, nest: Nest) -> Schedule:
        taps, vector = volume(nest.reduced).typical, _vector(nest)
        rows = 8 if taps <= 32 or vector > 1 else 16 if taps <= 4 * MOST_TAPS else 32
        while rows > 1 and volume(nest.parallel).typical < rows * vector * LANES_TO_FILL * self.device.cores // 4:
            rows //= 2
        schedule = Schedule(rows, 4 * LANES_IN_A_WARP * vector, stages=2, unroll=MOST_TAPS // vector)
        while not self._loops_fit(nest, schedule) and schedule.rows > 1:
            schedule = scaled(schedule, rows=0.5)
        return schedule

    def _loops_fit(self, nest: Nest, schedule: Schedule) -> bool:
        if not (schedule.unroll and _has_windows(nest)):
            return super()._loops_fit(nest, schedule)
        vector = math.ceil(schedule.columns / (schedule.warps * LANES_IN_A_WARP))
        terms = math.prod(_patch(nest, schedule).values()) * volume(_taps(nest, schedule)).typical
        return schedule.warps <= 32 and schedule.depth == 1 and not schedule.split and terms * vector <= MOST_TERMS

    def _loop_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if not _has_windows(nest):
            yield from super()._loop_moves(nest, schedule)
        elif not schedule.unroll:
            yield self._for_windows(nest)
            yield from super()._loop_moves(nest, schedule)
        else:
            yield from (scaled(schedule, rows=by) for by in (2, 0.5))
            yield from (scaled(schedule, columns=by, warps=by) for by in (2, 0.5))
            yield super()._for_loops(nest)

    def _effect(self, nest: Nest, schedule: Schedule) -> object:
        if not (schedule.unroll and _has_windows(nest)):
            return super()._effect(nest, schedule)
        return *_taps(nest, schedule), *_patch(nest, schedule).values(), replace(schedule, rows=1, unroll=1)


@lru_cache(maxsize=64)
def _has_windows(nest: Nest) -> bool:
    """Whether each result is a function of reductions over a few elements, which lie near those of the next."""
    if nest.matmuls or not nest.parallel or not nest.reduces or nest.reduces != nest.outermost:
        return False
    if any(store.accumulate or store.free != nest.parallel for store in nest.stores) or find([nest], Lookup):
        return False
    if not all(axis.extent.constant for axis in nest.reduced) or not nest.loads:
        return False
    return any(map(_overlaps, nest.reduces)) or (_is_near(nest) and volume(nest.reduced).typical <= 2 * MOST_TAPS)


def _is_near(nest: Nest) -> bool:
    return step(_source(nest), _in_order(nest)[-1]) <= WIDEST_STEP


def _fills_no_tile(nest: Nest) -> bool:
    runs = [axis.extent.typical for axis in nest.reduced if step(_source(nest), axis) == 1]
    return any(map(_overlaps, nest.reduces)) or any(run.bit_count() > 1 for run in runs)


def _overlaps(reduce: Reduce) -> bool:
    """Whether a window reaches past the start of the next."""
    if find(reduce.state, Reduce):
        return False
    for load in find(reduce.state, Load):
        steps = sorted((by, axis) for axis in load.offset.free if 0 < (by := step(load.offset, axis)) < math.inf)
        for (short, inner), (long, outer) in pairwise(steps):
            if short * (inner.extent.typical - 1) >= long and (inner in reduce.axes) != (outer in reduce.axes):
                return True
    return False


def _source(nest: Nest) -> Index:
    return next(access.offset for access in nest.accesses if isinstance(access, Load))


def _in_rows(nest: Nest) -> Nest:
    """Rows that were merged into one axis are parted again where taps step from one to the next."""
    for tap in sorted(nest.reduced):
        last, gap = _in_order(nest)[-1], step(_source(nest), tap)
        if step(_source(nest), last) == 1 and gap >= LANES_IN_A_WARP:
            nest = nest.substituted(axes.split_for(walk([Index.of(last) // int(gap)])))
    return nest


def _in_order(nest: Nest) -> list[Axis]:
    return sorted(nest.parallel, key=lambda axis: (-step(nest.stores[0].offset, axis), axis))


def _vector(nest: Nest) -> int:
    """How many neighbours a lane takes in one access. Windows that slide along the lanes are not aligned for any."""
    source, last = _source(nest), _in_order(nest)[-1]
    width = math.gcd(VECTOR_BYTES // nest.stores[0].buffer.dtype.itemsize, last.extent.constant or 1)
    return width if (source - last).exactly_over(width) is not None else 1


def _taps(nest: Nest, schedule: Schedule) -> list[Axis]:
    """The outer ones first, since patches run along those."""
    taps: list[Axis] = []
    for axis in sorted(nest.reduced):
        if volume([*taps, axis]).typical <= schedule.unroll:
            taps.append(axis)
    return taps


@lru_cache(maxsize=256)
def _patch(nest: Nest, schedule: Schedule) -> Patch:
    """Grows along whichever axis leaves the fewest loads for each result."""
    nest = _in_rows(nest)
    *outer, last = _in_order(nest)
    taps = {axis: axis.extent.typical for axis in _taps(nest, schedule)}
    patch = dict.fromkeys(outer, 1) | {last: min(schedule.group, last.extent.high)}
    # Lanes must cover a run of memory, whatever axes that takes.
    free = [axis for axis in reversed(outer) if step(nest.stores[0].offset, axis) >= LANES_IN_A_WARP // 4]

    def grown(axis: Axis) -> dict[Axis, int]:
        room = schedule.rows * patch[axis] // math.prod(patch.values())
        return patch | {axis: min(2 * patch[axis], room, axis.extent.typical)}

    def cost(patch: Mapping[Axis, int]) -> float:
        results = math.prod(a.extent.typical / math.ceil(a.extent.typical / size) for a, size in patch.items())
        return sum(_distinct(load.offset, {**patch, **taps}) for load in nest.loads) / results

    while options := [grown(axis) for axis in free if grown(axis)[axis] > patch[axis]]:
        patch = min(options, key=cost)
    return {a: math.ceil(a.extent.typical / math.ceil(a.extent.typical / size)) for a, size in patch.items()}


def _distinct(offset: Index, counts: Mapping[Axis, int]) -> int:
    reached = {0.0}
    for axis, count in counts.items():
        reached = {start + i * step(offset, axis) for start in reached for i in range(count)}
    return len(reached)
