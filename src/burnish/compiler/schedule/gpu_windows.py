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

from burnish.compiler.axes import split_for, step
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import find, walk
from burnish.compiler.ir.values import Load, Lookup, Reduce
from burnish.compiler.schedule.gpu_loops import GpuLoops
from burnish.compiler.schedule.model import SMALL_KERNEL, scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Schedule, power_of_two_above
from burnish.compiler.unroll import ROW, Patch, in_patches, without_taps

MOST_TAPS = 32  # that are written out; loops walk the rest
MOST_RESULTS = 32  # in one lane's registers
MOST_TERMS = 1024  # of a patch, written out; with more a kernel takes too long to compile
WIDEST_STEP = 16  # from one lane's window to the next
SHORTEST_SHARED_RUN = 8  # of a window, from which on several lanes had better share it
LANES_TO_FILL = 256  # for each multiprocessor
BYTES_IN_FLIGHT = 32  # for each lane, to keep memory busy
TERMS_FOR_A_LOAD = 6  # whose arithmetic hides it; so does each byte to or from memory
VECTOR_BYTES = 8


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
        if _has_windows(nest) and (any(map(_overlaps, nest.reduces)) or 1 < _run(nest) < SHORTEST_SHARED_RUN):
            return self._for_windows(nest)
        if _has_windows(nest) and _run(nest) > 1 and len(nest.reduced) > 1:  # lanes share each row of a window
            depth = power_of_two_above(_run(nest))
            return Schedule(columns=1024 // depth, depth=depth, lanewise=True)
        if _is_small_plane(nest) and volume(nest.parallel).typical >= LANES_TO_FILL * self.device.cores:
            return Schedule(columns=64, depth=16, lanewise=True)
        return super()._for_loops(nest)

    def _for_windows(self, nest: Nest) -> Schedule:
        """The smallest patch that keeps memory busy and shares enough. With larger ones the nearest cache overflows."""
        vector, taps, size = _vector(nest), volume(nest.reduced).typical, nest.stores[0].buffer.dtype.itemsize
        vector = min(vector, 2) if taps > MOST_TAPS else vector
        results = volume(nest.parallel).typical
        allowed = size * (1 + min(_source(nest).buffer.elements.typical / results, taps)) + taps / TERMS_FOR_A_LOAD
        most = min(max(results // (vector * LANES_TO_FILL * self.device.cores), 1), MOST_RESULTS // vector)
        # Rows that are asked for ahead wait in the cache, which costs a small window of floats more than it gains.
        stages = 1 if vector == 1 and size >= 4 and len(nest.reduced) > 1 and taps <= MOST_TAPS // 2 else 2
        warps = 4 if vector > 1 or taps > MOST_TAPS or (stages == 1 and _lane_step(nest) == 1) else 8
        first = Schedule(1, warps * LANES_IN_A_WARP * vector, warps=warps, stages=stages, unroll=MOST_TAPS)
        options = [replace(first, rows=rows) for rows in (1, 2, 4, 8, 16, 32) if rows <= most]
        options += [replace(first, rows=10, group=5)] * (most >= 10 and len(nest.reduced) == 1)
        options = [option for option in options if self._loops_fit(nest, option)]

        def is_enough(option: Schedule) -> bool:
            is_busy = option.rows >= 8 if vector > 1 else _bytes_asked(nest, option) >= BYTES_IN_FLIGHT
            return is_busy and _loads(nest, option, _patch(nest, option)) <= allowed

        return next(filter(is_enough, options), options[-1])

    def _loops_fit(self, nest: Nest, schedule: Schedule) -> bool:
        if not schedule.unroll:
            return super()._loops_fit(nest, schedule)
        if not _has_windows(nest) or schedule.depth > 1 or schedule.split or schedule.meet or schedule.group < 1:
            return False
        vector = math.ceil(schedule.columns / (schedule.warps * LANES_IN_A_WARP))
        terms = math.prod(_patch(nest, schedule).values()) * volume(_taps(nest, schedule)).typical
        return schedule.warps <= self.device.most_warps and terms * vector <= MOST_TERMS

    def _loop_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if not _has_windows(nest):
            yield from super()._loop_moves(nest, schedule)
        elif not schedule.unroll:
            yield self._for_windows(nest)
            yield from super()._loop_moves(nest, schedule)
        else:
            yield from (scaled(schedule, rows=by) for by in (0.5, 2))
            yield replace(schedule, stages=3 - min(schedule.stages, 2))
            yield from (scaled(schedule, columns=by, warps=by) for by in (0.5, 2))
            if _vector(nest) > 1:
                yield from (scaled(schedule, columns=by, rows=1 / by) for by in (0.5, 2))
            else:
                for group in (1, 3, 5):  # odd, so that lanes meet in no bank of the cache
                    yield replace(schedule, group=group, rows=group * max(schedule.rows // max(group, 2), 1))
            yield from (scaled(schedule, unroll=by) for by in (0.25, 2))
            yield super()._for_loops(nest)

    def _effect(self, nest: Nest, schedule: Schedule) -> object:
        if not schedule.unroll:
            return super()._effect(nest, schedule)
        return *_taps(nest, schedule), *_patch(nest, schedule).values(), replace(schedule, rows=1, unroll=1)


@lru_cache(maxsize=64)
def _has_windows(nest: Nest) -> bool:
    """Whether each result is a function of reductions over a few elements, which lie near those of the next."""
    if nest.matmuls or nest.scanned or not nest.parallel or not nest.reduces or nest.reduces != nest.outermost:
        return False
    if any(store.accumulate or store.free != nest.parallel for store in nest.stores) or find([nest], Lookup):
        return False
    if not all(axis.extent.constant for axis in nest.reduced) or not nest.loads:
        return False
    return any(map(_overlaps, nest.reduces)) or (_is_near(nest) and volume(nest.reduced).typical <= WIDEST_STEP**2)


def _is_small_plane(nest: Nest) -> bool:
    """Whether it reduces rows that fill two warps badly, as a global pool of 7 by 7 does. Fewer lanes trade less."""
    if len(nest.reduced) != 1 or nest.shared or nest.scanned or not nest.loads:
        return False
    return LANES_IN_A_WARP < _run(nest) < 2 * LANES_IN_A_WARP


def _is_near(nest: Nest) -> bool:
    return _lane_step(nest) <= WIDEST_STEP


def _lane_step(nest: Nest) -> float:
    return step(_source(nest).offset, _in_order(nest)[-1])


def _run(nest: Nest) -> int:
    """How many of a window's elements lie side by side."""
    return max(axis.extent.typical if step(_source(nest).offset, axis) == 1 else 1 for axis in nest.reduced)


def _overlaps(reduce: Reduce) -> bool:
    """Whether a window reaches past the start of the next."""
    if find(reduce.state, Reduce):
        return False
    for load in find(reduce.state, Load):
        steps = sorted((by, axis) for axis in load.offset.free if 0 < (by := step(load.offset, axis)) < math.inf)
        for (short, inner), (long, outer) in pairwise(steps):
            if short * (_length_read(load, inner) - 1) >= long and (inner in reduce.axes) != (outer in reduce.axes):
                return True
    return False


def _length_read(load: Load, axis: Axis) -> int:
    """Of an axis. A part of a `cat` is masked to its own stretch."""
    firsts = (-bound for margin in load.mask.margins if (bound := (margin - axis).constant) is not None)
    lasts = (bound for margin in load.mask.margins if (bound := (margin + axis).constant) is not None)
    return min([axis.extent.typical - 1, *lasts]) - max([0, *firsts]) + 1


def _source(nest: Nest) -> Load:
    return next(access for access in nest.accesses if isinstance(access, Load))


@lru_cache(maxsize=64)
def _in_rows(nest: Nest) -> Nest:
    """Rows that were merged into one axis are parted again where taps step from one to the next."""
    for tap in sorted(nest.reduced):
        last, gap = _in_order(nest)[-1], step(_source(nest).offset, tap)
        if step(_source(nest).offset, last) == 1 and gap >= LANES_IN_A_WARP:
            nest = nest.substituted(split_for(walk([Index.of(last) // int(gap)])))
    return nest


def _in_order(nest: Nest) -> list[Axis]:
    return sorted(nest.parallel, key=lambda axis: (-step(nest.stores[0].offset, axis), axis))


def _vector(nest: Nest) -> int:
    """How many neighbours a lane takes in one access. Windows that slide along the lanes are not aligned for any."""
    source, last = _source(nest).offset, _in_order(nest)[-1]
    width = math.gcd(VECTOR_BYTES // nest.stores[0].buffer.dtype.itemsize, last.extent.constant or 1)
    return width if (source - last).exactly_over(width) is not None else 1


def _taps(nest: Nest, schedule: Schedule) -> list[Axis]:
    """The outer ones first, which a patch's rows share. But what lanes far apart bring in must be used at once."""
    taps: list[Axis] = []
    for axis in sorted(nest.reduced, reverse=_lane_step(nest) > 2):
        if volume([*taps, axis]).typical <= schedule.unroll:
            taps.append(axis)
    return sorted(taps)


@lru_cache(maxsize=256)
def _patch(nest: Nest, schedule: Schedule) -> Patch:
    """Grows along whichever axis leaves the fewest loads for each result."""
    nest = _in_rows(nest)
    *outer, last = _in_order(nest)
    patch = dict.fromkeys(outer, 1) | {last: min(schedule.group, last.extent.high)}
    # Lanes must cover a run of memory, whatever axes that takes.
    free = [axis for axis in reversed(outer) if step(nest.stores[0].offset, axis) >= LANES_IN_A_WARP // 4]

    def grown(axis: Axis) -> dict[Axis, int]:
        room = schedule.rows * patch[axis] // math.prod(patch.values())
        return patch | {axis: min(2 * patch[axis], room, axis.extent.typical)}

    while options := [grown(axis) for axis in free if grown(axis)[axis] > patch[axis]]:
        patch = min(options, key=lambda option: _loads(nest, schedule, option))
    return {a: math.ceil(a.extent.typical / math.ceil(a.extent.typical / size)) for a, size in patch.items()}


def _loads(nest: Nest, schedule: Schedule, patch: Patch) -> float:
    """For each result, counting those that overhang as lost."""
    taps = _taps(nest, schedule)
    counts = {**patch, **{axis: axis.extent.typical for axis in taps}}
    loads = sum(
        _distinct(load.offset, counts) * volume(load.free & nest.reduced - {*taps}).typical
        for load in _in_rows(nest).loads
    )
    return loads / math.prod(a.extent.typical / math.ceil(a.extent.typical / size) for a, size in patch.items())


def _bytes_asked(nest: Nest, schedule: Schedule) -> float:
    """By one lane at once, apart from what its neighbours ask for too."""
    source, patch = _source(_in_rows(nest)), _patch(nest, schedule)
    counts = {**patch, **{axis: axis.extent.typical for axis in _taps(nest, schedule)}}
    rows = _distinct(source.offset, {axis: n for axis, n in counts.items() if step(source.offset, axis) >= ROW})
    return rows * max(_lane_step(nest), 1) * schedule.group * source.buffer.dtype.itemsize


def _distinct(offset: Index, counts: Mapping[Axis, int]) -> int:
    reached = {0.0}
    for axis, count in counts.items():
        reached = {start + i * step(offset, axis) for start in reached for i in range(count)}
    return len(reached)
