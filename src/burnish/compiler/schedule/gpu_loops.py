"""Schedules for a GPU's kernels that have no matmul."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Variable
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import SUM
from burnish.compiler.ir.values import Load, Reduce
from burnish.compiler.lower.operands import VECTOR_BYTES
from burnish.compiler.pairs import is_pairwise
from burnish.compiler.schedule.model import SMALL_KERNEL, Model, scaled
from burnish.compiler.schedule.tiling import (
    FULL_WIDTH,
    LANES_IN_A_WARP,
    Bands,
    Schedule,
    elements,
    power_of_two_above,
    programs,
)

USUAL_ELEMENTS, MOST_ELEMENTS = 16, 64  # of a tile, in one thread's registers
LONGEST_HELD_ROW = 16384  # a row that is used twice stays in registers up to this length
LONGEST_COLUMN = 1024  # and a column up to this
WHOLE_COLUMN = 64  # one that is used once fits an ordinary tile up to this
TILE_ACROSS, DEEPEST_ACROSS = 4096, 512  # the elements and the most rows in a tile of a reduction across rows
MOST_SHARES = 8  # programs for each multiprocessor, among which a reduction is split
BRIEF_KERNEL = 1 << 19  # elements, which the card reads in about the time of a launch
SHORTEST_RUN = 32  # elements that a program should read side by side
RESIDENT_WARPS = 16  # on a multiprocessor, even at 128 registers a thread
SPARE_REGISTERS = 16  # beside a held tile
WARPS_ROW = 1024  # the longest that one warp holds, with the sums across it
FEWEST_TRIPS = 3  # of a loop, for its tiles to be fetched ahead
MEETINGS = [
    Schedule(depth=4096, warps=4, meet=True),
    Schedule(depth=8192, warps=8, meet=True),
    # Left alone it takes twice the registers, and with two on a multiprocessor, memory idles while they wait.
    Schedule(depth=16384, warps=8, meet=True, registers=MOST_ELEMENTS + SPARE_REGISTERS),
]


class GpuLoops(Model):
    def has_meeting(self, nest: Nest, schedule: Schedule) -> bool:
        return schedule.meet and schedule.depth > 1 and _has_plain_rows(nest) and self._shares(nest, schedule) > 1

    def _shares(self, nest: Nest, schedule: Schedule) -> int:
        tilings = self.tilings(nest, schedule)
        return math.prod(tilings[axis].tiles.typical for axis in nest.shared)

    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        # A batch norm with its channels last: few programs could each read runs of them, and all else is one sum.
        is_across = producer.reduces and kernel.shared and not kernel.matmuls and kernel.axes[-1] in kernel.parallel
        is_narrow = volume(kernel.parallel).typical < SHORTEST_RUN * self.device.cores // 2
        if is_across and is_narrow and volume(kernel.shared).typical > LONGEST_COLUMN:
            return False
        return bool(self._for_meeting(kernel)) or super()._pays(producer, kernel)

    def _for_meeting(self, nest: Nest) -> Schedule | None:
        """If a row is too long for the registers of one program, and short enough for those of all."""
        is_long = volume(nest.shared).typical > LONGEST_HELD_ROW and volume(nest.axes).typical > SMALL_KERNEL
        if not (is_long and _has_plain_rows(nest)):
            return None
        ways = MEETINGS[1:] if nest.axes[-1].extent.typical % 16 else MEETINGS  # unaligned rows want larger shares
        # However many registers a program takes, each multiprocessor has room for one.
        return next((way for way in ways if self._shares(nest, way) <= self.device.cores), None)

    def _loops_fit(self, nest: Nest, schedule: Schedule) -> bool:
        meeting_warps = self.has_meeting(nest, schedule) and self._shares(nest, schedule) * schedule.warps
        if meeting_warps > RESIDENT_WARPS * self.device.cores:
            return False
        has_registers = self._size(nest, schedule) <= MOST_ELEMENTS * schedule.warps * LANES_IN_A_WARP
        has_room = self._fetched_ahead(nest, schedule) <= self.device.local_bytes
        return schedule.warps <= self.device.most_warps and has_registers and has_room

    def _for_loops(self, nest: Nest) -> Schedule:
        special = self._for_meeting(nest) or self._for_short_columns(nest) or self._for_long_columns(nest)
        return special or self._for_tiles(nest)

    def _for_long_columns(self, nest: Nest) -> Schedule | None:
        """Sums down many rows, as of a weight's gradient. Few programs each take many tiles, and fetch them ahead.

        Each lane keeps a sum of its own, so no thread waits for another before the end.
        """
        across, cores = [reduce for reduce in nest.reduces if reduce.axes <= nest.splittable], self.device.cores
        is_down = bool(across) and all(reduce.reducer == SUM and nest.axes[-1] in reduce.free for reduce in across)
        if not is_down or nest.scanned or volume(nest.parallel).typical >= FULL_WIDTH * cores:
            return None
        last = nest.axes[-1]
        if not any(load.free == set(nest.axes) and step(load.offset, last) == 1 for load in nest.loads):
            return None  # it streams no matrix, as a sum over pairs does not
        if nest.held == {last}:  # a warp takes a short row alone
            row = power_of_two_above(last.extent.high)
            shared = Schedule(depth=row, warps=row // (LANES_IN_A_WARP * USUAL_ELEMENTS))
            schedule = Schedule(depth=TILE_ACROSS) if row <= WARPS_ROW else shared
        elif not nest.held and last in nest.parallel and last.extent.typical >= SHORTEST_RUN:
            columns = min(power_of_two_above(volume(nest.parallel).typical), FULL_WIDTH)
            schedule = Schedule(columns=columns, depth=TILE_ACROSS // 2 // columns)
        else:
            return None
        wanted = cores * (2 if nest.held else 4)  # as many as have registers at once
        schedule = self._split_to_fill(nest, replace(schedule, stages=3, lanewise=True), wanted)
        if schedule.split < FEWEST_TRIPS:
            return None
        has_room = 2 * self._fetched_ahead(nest, schedule) <= self.device.local_bytes
        return schedule if has_room else replace(schedule, stages=1)

    def _fetched_ahead(self, nest: Nest, schedule: Schedule) -> int:
        """The bytes that wait in shared memory."""
        tilings = self.tilings(nest, schedule)
        return (schedule.stages - 1) * sum(elements(tilings, x.free) * x.buffer.dtype.itemsize for x in nest.loads)

    def _for_short_columns(self, nest: Nest) -> Schedule | None:
        """A few narrow programs combine stored values, as partial states are, sooner than another stage starts."""
        bands, points = Bands.of(nest), volume(nest.axes).typical
        is_across = bands.depth and nest.axes[-1] in bands.columns and not (nest.shared or nest.scanned)
        only_combines = all(isinstance(value, Load) for reduce in nest.reduces for value in reduce.state)
        if not (is_across and only_combines and SMALL_KERNEL < points <= BRIEF_KERNEL):
            return None
        length = volume(bands.depth)
        if length.typical <= WHOLE_COLUMN or length.high > MOST_SHARES * self.device.cores:  # a state for each share
            return None
        depth = min(power_of_two_above(length.typical), DEEPEST_ACROSS)
        return Schedule(columns=TILE_ACROSS // depth, depth=depth, warps=8, lanewise=length.high > depth)

    def _for_tiles(self, nest: Nest) -> Schedule:
        bands = Bands.of(nest)
        schedule = self._for_reduction(nest, bands) if bands.depth else self._for_elementwise(nest, bands)
        cores, points = self.device.cores, volume(nest.axes).typical
        while schedule.columns > 1 and self._size(nest, schedule) > 256:
            possible = points // self._size(nest, schedule) if nest.splittable else self._programs(nest, schedule)
            if possible >= cores:
                break
            schedule = scaled(schedule, columns=0.5)
        if points > SMALL_KERNEL and self._programs(nest, schedule) < 2 * cores:
            wanted = MOST_SHARES * cores // (2 if nest.held else 1)  # fewer if each leaves a whole row
            schedule = self._split_to_fill(nest, schedule, wanted)
        per_thread = USUAL_ELEMENTS if bands.depth or bands.rows else max(schedule.columns // 128, 1)
        warps = min(max(self._size(nest, schedule) // (LANES_IN_A_WARP * per_thread), 1), 16)
        return replace(schedule, warps=min(warps, self._warps_across(nest, schedule) or warps))

    def _warps_across(self, nest: Nest, schedule: Schedule) -> int:
        """As many as a tile's columns fill, if a thread can hold their whole depth. More would trade partial sums."""
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        if not bands.depth or nest.axes[-1] not in bands.columns or nest.shared or nest.scanned:
            return 0
        last, vector = nest.axes[-1], VECTOR_BYTES // nest.accesses[0].buffer.dtype.itemsize
        is_held = last.extent.exactly_over(vector) and vector * elements(tilings, bands.depth) <= MOST_ELEMENTS
        is_filled = tilings[last].tile >= vector * LANES_IN_A_WARP
        return elements(tilings, bands.columns) // (vector * LANES_IN_A_WARP) if is_held and is_filled else 0

    def _for_elementwise(self, nest: Nest, bands: Bands) -> Schedule:
        if bands.rows:
            return Schedule(rows=64, columns=64)
        return Schedule(columns=1024 if nest.accesses[0].buffer.dtype.itemsize >= 4 else 2048)

    def _for_reduction(self, nest: Nest, bands: Bands) -> Schedule:
        if is_pairwise(nest) and not nest.shared:  # each element that is loaded then serves a whole side of the tile
            return Schedule(columns=16, depth=128, lanewise=True)
        length = math.prod(power_of_two_above(axis.extent.typical) for axis in bands.depth)
        if nest.axes[-1] in bands.columns and nest.axes[-1].extent.typical >= 8:  # contiguous across the reduction
            whole, part = (LONGEST_COLUMN, DEEPEST_ACROSS) if nest.shared else (WHOLE_COLUMN, 32)
            depth = length if length <= whole else part
            return Schedule(columns=max(TILE_ACROSS // depth, 32), depth=depth)
        held = math.prod(power_of_two_above(axis.extent.typical) for axis in nest.shared)
        # A longer row takes tiles so large that one program fills a multiprocessor: fewer rows then share the cache.
        depth = min(max(held, min(length, 4096)), LONGEST_HELD_ROW)
        return Schedule(columns=max(2048 // depth, 1), depth=depth, lanewise=True)

    def _programs(self, nest: Nest, schedule: Schedule) -> int:
        return programs(self.tilings(nest, schedule))

    def _size(self, nest: Nest, schedule: Schedule) -> int:
        return elements(self.tilings(nest, schedule), nest.axes)

    def _loop_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if self.has_meeting(nest, schedule):
            tight = max(schedule.depth // (schedule.warps * LANES_IN_A_WARP), SPARE_REGISTERS) + SPARE_REGISTERS
            yield replace(schedule, registers=0 if schedule.registers else tight)
            for by in (2, 0.5):
                yield scaled(schedule, depth=by, warps=by)
                yield from (scaled(schedule, registers=0, **{knob: by}) for knob in ("depth", "warps"))
            yield self._for_tiles(nest)
            return
        if schedule.split >= FEWEST_TRIPS:
            yield replace(schedule, stages=1 if schedule.stages > 1 else 3)
        yield from (way for way in MEETINGS[:2] if self.has_meeting(nest, way))
        for by in (2, 0.5):
            yield from (scaled(schedule, **{knob: by, "warps": by}) for knob in ("depth", "columns"))
            yield from (scaled(schedule, **{knob: by}) for knob in ("warps", "depth", "columns", "rows"))
            if Bands.of(nest).depth:
                yield scaled(schedule, columns=by, depth=1 / by)
            yield scaled(schedule, split=by**2)
        yield replace(schedule, lanewise=not schedule.lanewise)
        yield self._split_to_fill(nest, schedule, 32 * self.device.cores)


def _has_plain_rows(nest: Nest) -> bool:
    """Whether it reduces whole rows of a fixed size, each a run of memory, and then uses the results all along them."""
    row = nest.shared
    if nest.matmuls or not row or nest.scanned or find([nest, *(axis.extent for axis in nest.axes)], Variable):
        return False
    return (
        nest.axes == [*sorted(nest.parallel), *sorted(row)]
        and not any(find(reduce.state, Reduce) for reduce in nest.reduces)
        and all((reduce.axes, reduce.free) == (row, nest.parallel) for reduce in nest.reduces)
        and all(store.free in (nest.free, nest.parallel) and not store.accumulate for store in nest.stores)
        and all(step(access.offset, nest.axes[-1]) <= 1 for access in nest.accesses)
    )
