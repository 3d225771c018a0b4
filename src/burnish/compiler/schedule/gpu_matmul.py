"""Schedules for a GPU's matmuls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import INT, Load, Value
from burnish.compiler.schedule.boxes import box_of
from burnish.compiler.schedule.model import Model, scaled
from burnish.compiler.schedule.tiling import (
    FULL_WIDTH,
    LANES_IN_A_WARP,
    SMALLEST_DOT,
    Bands,
    Schedule,
    elements,
    programs,
)

MOST_SUMS = 128  # in one thread's registers
PAIRED_REGISTERS = 128  # with which two programs of eight warps share a multiprocessor
LINE_OVERHEAD = 64  # loading a line of a tile takes as long as this many of its sums
DEEP = 4096  # from this depth on, a program's start and its epilogue take little of its time
FEW_TERMS = 512  # up to here the epilogue counts, and the widest tile leaves no room for a program to overlap it
SHORT = 1024  # and up to here it is best hidden behind another program's products
MOST_TERMS = 256  # of all products in one trip. Packed codes have one for each code of a unit.
UNPACKERS = 5  # programs that fit a multiprocessor
SHORTEST_SHARE = 1024  # of a depth that is split
MANY_TURNS = 16  # of a resident program, for its one start to be worth a fixed order of tiles
ENOUGH_STAGED = 1 << 17  # bytes on their way to one multiprocessor, to cover the wait for memory
# A clock's worth, from the datasheet: of a tile's cost in 16 bits, and of results that are stored and read again.
COST_A_CLOCK, STORED_A_CLOCK = 4096, 256
PLAIN_SLOWNESS = 8  # of multiply-adds outside the matrix unit, with the loading of lines as it is
LAUNCH_CLOCKS = 4000


class GpuMatmuls(Model):
    def _matmul_fits(self, nest: Nest, schedule: Schedule) -> bool:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        # See `Nest.sums_apart`.
        sums = elements(tilings, bands.rows + bands.columns) * min(len(nest.matmuls[0].products), 2)
        most = schedule.registers // 2 or MOST_SUMS
        has_registers = schedule.warps <= 8 and sums <= most * schedule.warps * LANES_IN_A_WARP
        has_engine = self._has_copy_engine or not schedule.tma
        return has_registers and has_engine and self._shared_bytes(nest, schedule) <= self.device.local_bytes

    @property
    def _has_copy_engine(self) -> bool:
        return self.device.capability >= 90

    def _shared_bytes(self, nest: Nest, schedule: Schedule) -> int:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns, depth = (elements(tilings, band) for band in (bands.rows, bands.columns, bands.depth))
        staged = schedule.stages * (rows + columns) * depth * operand_bytes(nest.matmuls[0])
        return staged + 4 * rows * columns * schedule.is_flattened  # the sums pass through on their way out

    def _fetched_bytes(self, nest: Nest, schedule: Schedule) -> int:
        """All that an operand is computed from waits in shared memory, in the type that it was stored as."""
        tilings, loads = self.tilings(nest, schedule), find([nest.matmuls[0].reduce], Load)
        return schedule.stages * sum(elements(tilings, load.free) * load.buffer.dtype.itemsize for load in loads)

    def _for_matmul(self, nest: Nest) -> Schedule:
        matmul, schedule = nest.matmuls[0], self._split_in_depth(nest, self._best_matmul(nest, LINE_OVERHEAD))
        tilings, is_deep = self.tilings(nest, schedule), matmul.depth.extent.typical >= DEEP
        if tilings[matmul.depth].is_whole and self.fits(nest, small := self._for_writing(nest, schedule)):
            schedule = small
        elif paired := self._in_pairs(nest, schedule):
            return paired
        if _unpacks(matmul) and volume(matmul.rows).typical <= SMALLEST_DOT:
            return self._for_few_rows_of_codes(nest, schedule)
        schedule = self._staged(nest, schedule)
        if matmul.is_tf32:
            # Only the matrix unit's first operand may come from registers, where transposing it costs nothing.
            first, second = (_runs_along(operand, matmul.depth) for operand in matmul.products[0])
            return replace(schedule, swap=first and not second)
        overlap = len(matmul.products) > 1 and tilings[matmul.depth].is_looped and not _unpacks(matmul)
        # The copy engine is slow to start, and gains only where several products keep the threads busy.
        tma = overlap and is_deep and self._has_boxes(nest, schedule)
        is_resident = tma and schedule.warps == 8 and programs(tilings) >= MANY_TURNS * self.device.cores
        return replace(schedule, overlap=overlap, tma=tma, resident=self.device.cores * is_resident)

    def _for_few_rows_of_codes(self, nest: Nest, schedule: Schedule) -> Schedule:
        """As the first operand, codes stay in registers. With two stages, more programs hide each other's waits.

        Two trips are too few to fetch ahead. Taken as one, all their loads start at once.
        """
        single = replace(scaled(schedule, columns=2, depth=2, warps=2), swap=True, split=1, stages=1)
        return single if schedule.split == 2 and self.fits(nest, single) else replace(schedule, swap=True, stages=2)

    def _in_pairs(self, nest: Nest, schedule: Schedule) -> Schedule | None:
        """Where the epilogue counts, two programs share a multiprocessor, and one multiplies while the other stores."""
        matmul, cores = nest.matmuls[0], self.device.cores
        is_plain = len(nest.matmuls) == len(matmul.products) == len(nest.reduces) == 1 and matmul.operands.itemsize == 2
        is_short = volume(matmul.reduce.axes).typical <= SHORT
        if not (is_plain and is_short and min(schedule.rows, schedule.columns) >= FULL_WIDTH):
            return None
        paired = replace(schedule, rows=FULL_WIDTH, columns=FULL_WIDTH, warps=8, stages=3)
        tiles = programs(self.tilings(nest, paired))
        if tiles <= cores or 2 * self._shared_bytes(nest, paired) > self.device.local_bytes:
            return None
        # Rows that are no whole vectors leave element by element. Only a resident program has the registers for that.
        if tiles >= MANY_TURNS * cores and _has_odd_rows(nest) and self._has_boxes(nest, paired):
            resident = replace(paired, warps=4, tma=True, resident=2 * cores)
            return resident if self.fits(nest, resident) else paired
        would_spill = _has_crowded_epilogue(nest) or _has_odd_rows(nest)
        return replace(paired, registers=0 if would_spill else PAIRED_REGISTERS)

    def _split_in_depth(self, nest: Nest, whole: Schedule) -> Schedule:
        """A long depth lets several multiprocessors share a tile, so tiles are chosen as for that many times fewer."""
        summed, cores = nest.matmuls[0].reduce.axes, self.device.cores
        if summed <= nest.splittable and _unpacks(nest.matmuls[0]):  # which takes several programs to keep one busy
            tiles = programs(self.tilings(nest, wide := replace(whole, columns=max(whole.columns, 64))))
            return self._split_to_fill(nest, wide, UNPACKERS * cores // tiles * tiles)
        if not summed <= nest.splittable or (terms := volume(summed).typical) < DEEP:
            return whole
        fewer = replace(self.device, cores=math.ceil(cores * SHORTEST_SHARE / terms))
        schedule = replace(self, device=fewer)._best_matmul(nest, LINE_OVERHEAD)
        tiles = programs(self.tilings(nest, schedule))
        return self._split_to_fill(nest, schedule, cores // tiles * tiles) if 3 * tiles <= cores else whole

    def _staged(self, nest: Nest, schedule: Schedule) -> Schedule:
        """Two programs on a multiprocessor hide each other's waits. A lone small one must ask for more at once."""
        matmul, room = nest.matmuls[0], self.device.local_bytes
        if not is_on_tensor_cores(matmul) or len(matmul.products) > 1 or schedule.split:
            return schedule
        if programs(self.tilings(nest, schedule)) > self.device.cores:
            shorter = replace(schedule, stages=3)
            makes_room = 2 * self._shared_bytes(nest, shorter) <= room < 2 * self._shared_bytes(nest, schedule)
            return shorter if makes_room and schedule.warps == 4 else schedule
        deeper = scaled(schedule, depth=2)
        is_even = matmul.depth.extent.exactly_over(deeper.depth) is not None
        has_trips = volume(matmul.reduce.axes).typical >= schedule.stages * deeper.depth
        has_room = max(self._shared_bytes(nest, deeper), self._fetched_bytes(nest, deeper)) <= min(ENOUGH_STAGED, room)
        return self._staged(nest, deeper) if is_even and has_trips and has_room else schedule

    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        """An epilogue is quicker in a kernel of its own if it scatters, or if it leaves too few programs."""
        if producer.matmuls and not kernel.prologue and (_scatters(kernel) or self._prevents_split(producer, kernel)):
            return False
        if producer.matmuls and not kernel.prologue and kernel.held:
            alone = self.arranged(producer)
            apart = LAUNCH_CLOCKS + volume(alone.matmuls[0].reduce.free).typical / STORED_A_CLOCK
            if self._clocks(kernel) > self._clocks(alone) + apart:
                return False
        return super()._pays(producer, kernel)

    def _prevents_split(self, producer: Nest, kernel: Nest) -> bool:
        """An epilogue that reduces needs whole sums, so multiprocessors could no longer share a long depth."""
        if len(kernel.reduces) <= len(producer.reduces):
            return False
        alone = self.arranged(producer)
        whole = self._best_matmul(alone, LINE_OVERHEAD)
        return self._split_in_depth(alone, whole).split != whole.split

    def _clocks(self, nest: Nest) -> float:
        """Roughly, of a matmul's main loop."""
        matmul = nest.matmuls[0]
        cost = self._matmul_cost(nest, self._best_matmul(nest, LINE_OVERHEAD), LINE_OVERHEAD)
        slowness = matmul.operands.itemsize / 2 if is_on_tensor_cores(matmul) else PLAIN_SLOWNESS
        return cost * volume(matmul.reduce.axes).typical * len(matmul.products) * slowness / COST_A_CLOCK

    def _for_writing(self, nest: Nest, schedule: Schedule) -> Schedule:
        """With little depth the stores are all that counts: many small programs at once, which write whole rows."""
        matmul = nest.matmuls[0]
        second = volume(matmul.columns | {matmul.depth}).typical * operand_bytes(matmul)
        group = 1 if 4 * second <= self.device.cache_bytes else schedule.group
        columns = min(schedule.columns, 128 // len(nest.matmuls))  # an exact fallback takes as many registers again
        return replace(schedule, rows=min(schedule.rows, 64), columns=columns, warps=4, group=group)

    def _has_boxes(self, nest: Nest, schedule: Schedule) -> bool:
        matmul, tilings = nest.matmuls[0], self.tilings(nest, schedule)
        boxes = (box_of(operand, matmul, tilings, in_program=bool(nest.inner)) for operand in matmul.products[0])
        return self._has_copy_engine and any(boxes)

    def _matmul_options(self, nest: Nest) -> Iterator[Schedule]:
        matmul, bands = nest.matmuls[0], Bands.of(nest)
        on_tensor_cores = is_on_tensor_cores(matmul)
        sides = (256, 128, 64, 32, 16) if on_tensor_cores else (64, 32, 16)
        split = int(bool(nest.splittable - matmul.reduce.axes))
        depth = 64 if on_tensor_cores and operand_bytes(matmul) <= 4 else 32
        depth = max(min(depth, MOST_TERMS // len(matmul.products)), SMALLEST_DOT)
        is_shallow = len(matmul.products) == 1 and volume(matmul.reduce.axes).typical <= FEW_TERMS
        is_crowded = _has_crowded_epilogue(nest)
        for rows in sides[-4:]:
            for columns in sides[-4:] if is_shallow or is_crowded else sides:
                option = Schedule(rows, columns, depth, split, group=8, stages=4)
                tilings = self.tilings(nest, option)
                area = elements(tilings, bands.rows + bands.columns)
                option = replace(option, warps=8 if area * max(len(matmul.products), 1 + is_crowded) > 128 * 128 else 4)
                yield option if self.fits(nest, option) else replace(option, stages=3)

    def _matmul_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        """A limit on registers suits one tile and one count of programs."""
        for move in self._turned_knobs(nest, schedule):
            is_alike = all(getattr(move, knob) == getattr(schedule, knob) for knob in ("rows", "columns", "warps"))
            yield move if is_alike and not move.resident else replace(move, registers=0)

    def _turned_knobs(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        tilings = self.tilings(nest, schedule)
        is_looped = any(tilings[axis].is_looped for axis in nest.matmuls[0].reduce.axes)
        has_boxes = self._has_boxes(nest, schedule)
        resident = self.device.cores * max(8 // schedule.warps, 1)
        if (schedule.rows, schedule.columns, schedule.warps, operand_bytes(nest.matmuls[0])) == (128, 128, 8, 2):
            yield replace(schedule, registers=0 if schedule.registers else PAIRED_REGISTERS)
            yield replace(schedule, warps=4, tma=has_boxes, resident=2 * self.device.cores)
            yield replace(schedule, columns=256, stages=4)
        if _unpacks(nest.matmuls[0]):  # few rows fill a warpgroup's instruction only as its second operand
            yield replace(schedule, swap=not schedule.swap)
        if has_boxes and is_looped:
            yield replace(schedule, tma=not schedule.tma)
        if schedule.resident or (is_looped and programs(tilings) > 2 * resident):
            yield replace(schedule, resident=0 if schedule.resident else resident, tma=has_boxes)
        yield from (replace(schedule, stages=schedule.stages + more) for more in (1, -1) if is_looped)
        for by in (2, 0.5):
            yield from (scaled(schedule, **{side: by, "warps": by}) for side in ("rows", "columns"))
            yield from (scaled(schedule, **{knob: by}) for knob in ("columns", "rows", "depth", "warps", "split"))
        yield replace(scaled(schedule, depth=0.5), stages=schedule.stages * 2)
        yield scaled(schedule, group=2)
        yield self._split_to_fill(nest, schedule, self.device.cores)


def is_on_tensor_cores(matmul: Matmul) -> bool:
    return matmul.operands.itemsize == 2 or matmul.is_tf32


def _unpacks(matmul: Matmul) -> bool:
    return any(load.dtype == INT and matmul.depth in load.free for load in find([matmul.products[0][1]], Load))


def _scatters(nest: Nest) -> bool:
    """Whether neighbours in memory are stored by many different programs, each an element at a time."""
    matmul = nest.matmuls[0]
    batch = [axis for axis in matmul.reduce.free - matmul.rows - matmul.columns if axis.extent.typical >= SMALLEST_DOT]
    whole = (store for store in nest.stores if store.free >= matmul.reduce.free)
    return any(step(store.offset, axis) == 1 for store in whole for axis in batch)


def _has_crowded_epilogue(nest: Nest) -> bool:
    """Whether it reads several tiles as large as its own. Those take the registers of as many sums again."""
    tile = nest.matmuls[0].rows | nest.matmuls[0].columns
    return sum(isinstance(node, Load) and node.free >= tile for node in nest.epilogue) > 1


def _has_odd_rows(nest: Nest) -> bool:
    steps = (step(store.offset, axis) for store in nest.stores for axis in nest.matmuls[0].rows)
    return any(1 < each < math.inf and each % 2 for each in steps)


def _runs_along(operand: Value, axis: Axis) -> bool:
    return any(step(load.offset, axis) == 1 for load in find([operand], Load))


def operand_bytes(matmul: Matmul) -> int:
    """Of one element of one side, in all its parts."""
    return len({left for left, _ in matmul.products}) * matmul.operands.itemsize
