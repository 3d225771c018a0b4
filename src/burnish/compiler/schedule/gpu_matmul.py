"""Schedules for a GPU's matmuls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load, Value
from burnish.compiler.schedule.boxes import box_of
from burnish.compiler.schedule.model import Model, scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Bands, Schedule, elements, programs

MOST_SUMS = 128  # in one thread's registers
LINE_OVERHEAD = 64  # loading a line of a tile takes as long as this many of its sums
DEEP = 4096  # from this depth on, a program's start and its epilogue take little of its time
SHORTEST_SHARE = 1024  # of a depth that is split
MANY_TURNS = 16  # of a resident program, for its one start to be worth a fixed order of tiles


class GpuMatmuls(Model):
    def _matmul_fits(self, nest: Nest, schedule: Schedule) -> bool:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        sums = elements(tilings, bands.rows + bands.columns) * min(len(nest.matmuls[0].products), 2)  # see `Dot`
        has_registers = schedule.warps <= 8 and sums <= MOST_SUMS * schedule.warps * LANES_IN_A_WARP
        has_engine = self._has_copy_engine or not schedule.tma
        return has_registers and has_engine and self._shared_bytes(nest, schedule) <= self.device.local_bytes

    @property
    def _has_copy_engine(self) -> bool:
        return int(self.device.arch.removeprefix("sm_")) >= 90

    def _shared_bytes(self, nest: Nest, schedule: Schedule) -> int:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns, depth = (elements(tilings, band) for band in (bands.rows, bands.columns, bands.depth))
        staged = schedule.stages * (rows + columns) * depth * operand_bytes(nest.matmuls[0])
        return staged + 4 * rows * columns * schedule.is_flattened  # the sums pass through on their way out

    def _for_matmul(self, nest: Nest) -> Schedule:
        matmul, schedule = nest.matmuls[0], self._split_in_depth(nest, self._best_matmul(nest, LINE_OVERHEAD))
        tilings, is_deep = self.tilings(nest, schedule), matmul.depth.extent.typical >= DEEP
        if tilings[matmul.depth].is_whole and self.fits(nest, small := self._for_writing(nest, schedule)):
            schedule = small
        if matmul.is_tf32:
            # Only the matrix unit's first operand may come from registers, where transposing it costs nothing.
            first, second = (_runs_along(operand, matmul.depth) for operand in matmul.products[0])
            return replace(schedule, swap=first and not second)
        overlap = len(matmul.products) > 1 and tilings[matmul.depth].is_looped
        # The copy engine is slow to start, and gains only where several products keep the threads busy.
        tma = overlap and is_deep and self._has_boxes(nest, schedule)
        is_resident = tma and schedule.warps == 8 and programs(tilings) >= MANY_TURNS * self.device.cores
        return replace(schedule, overlap=overlap, tma=tma, resident=self.device.cores * is_resident)

    def _split_in_depth(self, nest: Nest, whole: Schedule) -> Schedule:
        """A long depth lets several multiprocessors share a tile, so tiles are chosen as for that many times fewer."""
        depth, cores = nest.matmuls[0].depth, self.device.cores
        if depth not in nest.splittable or depth.extent.typical < DEEP:
            return whole
        fewer = replace(self.device, cores=math.ceil(cores * SHORTEST_SHARE / depth.extent.typical))
        schedule = replace(self, device=fewer)._best_matmul(nest, LINE_OVERHEAD)
        tiles = programs(self.tilings(nest, schedule))
        return self._split_to_fill(nest, schedule, cores // tiles * tiles) if 3 * tiles <= cores else whole

    def _for_writing(self, nest: Nest, schedule: Schedule) -> Schedule:
        """With little depth the stores are all that counts: many small programs at once, which write whole rows."""
        matmul = nest.matmuls[0]
        second = volume(matmul.columns | {matmul.depth}).typical * operand_bytes(matmul)
        group = 1 if 4 * second <= self.device.cache_bytes else schedule.group
        columns = min(schedule.columns, 128 // len(nest.matmuls))  # an exact fallback takes as many registers again
        return replace(schedule, rows=min(schedule.rows, 64), columns=columns, warps=4, group=group)

    def _has_boxes(self, nest: Nest, schedule: Schedule) -> bool:
        matmul, tilings = nest.matmuls[0], self.tilings(nest, schedule)
        return self._has_copy_engine and any(box_of(operand, matmul, tilings) for operand in matmul.products[0])

    def _matmul_options(self, nest: Nest) -> Iterator[Schedule]:
        matmul, bands = nest.matmuls[0], Bands.of(nest)
        on_tensor_cores = matmul.operands.itemsize == 2 or matmul.is_tf32
        sides = (256, 128, 64, 32, 16) if on_tensor_cores else (64, 32, 16)
        split = int(bool(nest.splittable - {matmul.depth}))
        depth = 64 if on_tensor_cores and operand_bytes(matmul) <= 4 else 32
        for rows in sides[-4:]:
            for columns in sides:
                option = Schedule(rows, columns, depth, split, group=8, stages=4)
                tilings = self.tilings(nest, option)
                area = elements(tilings, bands.rows + bands.columns)
                option = replace(option, warps=8 if area * len(matmul.products) > 128 * 128 else 4)
                yield option if self.fits(nest, option) else replace(option, stages=3)

    def _matmul_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        tilings = self.tilings(nest, schedule)
        is_looped = any(tilings[axis].is_looped for axis in nest.matmuls[0].reduce.axes)
        has_boxes = self._has_boxes(nest, schedule)
        resident = self.device.cores * max(8 // schedule.warps, 1)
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


def _runs_along(operand: Value, axis: Axis) -> bool:
    return any(step(load.offset, axis) == 1 for load in find([operand], Load))


def operand_bytes(matmul: Matmul) -> int:
    """Of one element of one side, in all its parts."""
    return len({left for left, _ in matmul.products}) * matmul.operands.itemsize
