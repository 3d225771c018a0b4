"""Schedules for GPUs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.schedule.model import SMALL_KERNEL, Model, scaled
from burnish.compiler.schedule.tiling import Bands, Schedule, elements, power_of_two_above, programs

LANES_IN_A_WARP = 32
MOST_SUMS = 128  # of a matmul, in one thread's registers
MOST_ELEMENTS = 64  # of any other tile, in one thread's registers
LONGEST_HELD_ROW = 16384  # a row that is used twice stays in registers up to this length
LINE_OVERHEAD = 64  # loading a line of a matmul's tile takes as long as this many of its sums


class Gpu(Model):
    def fits(self, nest: Nest, schedule: Schedule) -> bool:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns, depth = (elements(tilings, band) for band in (bands.rows, bands.columns, bands.depth))
        threads = schedule.warps * LANES_IN_A_WARP
        if not nest.matmuls:
            return schedule.warps <= 32 and rows * columns * depth <= MOST_ELEMENTS * threads
        matmul = nest.matmuls[0]
        sums = rows * columns * min(len(matmul.products), 2)  # several products are summed apart, then added
        staged = schedule.stages * (rows + columns) * depth * _operand_bytes(matmul)
        return schedule.warps <= 8 and sums <= MOST_SUMS * threads and staged <= self.device.local_bytes

    def _for_matmul(self, nest: Nest) -> Schedule:
        schedule = self._best_matmul(nest, LINE_OVERHEAD)
        if nest.matmuls[0].depth in nest.splittable and nest.matmuls[0].depth.extent.typical >= 4096:
            return self._split_to_fill(nest, schedule, self.device.cores // 2)
        return schedule

    def _matmul_options(self, nest: Nest) -> Iterator[Schedule]:
        matmul, bands = nest.matmuls[0], Bands.of(nest)
        on_tensor_cores = matmul.operands.itemsize == 2
        sides = (256, 128, 64, 32, 16) if on_tensor_cores else (64, 32, 16)
        split = int(bool(nest.splittable - {matmul.depth}))
        for rows in sides[-4:]:
            for columns in sides:
                option = Schedule(rows, columns, 64 if on_tensor_cores else 32, split, group=8, stages=4)
                tilings = self.tilings(nest, option)
                area = elements(tilings, bands.rows + bands.columns)
                option = replace(option, warps=8 if area * len(matmul.products) > 128 * 128 else 4)
                yield option if self.fits(nest, option) else replace(option, stages=3)

    def _for_loops(self, nest: Nest) -> Schedule:
        bands = Bands.of(nest)
        schedule = self._for_reduction(nest, bands) if bands.depth else self._for_elementwise(nest, bands)
        cores, points = self.device.cores, volume(nest.axes).typical
        while schedule.columns > 1 and self._size(nest, schedule) > 256:
            possible = points // self._size(nest, schedule) if nest.splittable else self._programs(nest, schedule)
            if possible >= cores:
                break
            schedule = scaled(schedule, columns=0.5)
        if points > SMALL_KERNEL and self._programs(nest, schedule) < 2 * cores:
            schedule = self._split_to_fill(nest, schedule, 8 * cores)
        per_thread = 16 if bands.depth or bands.rows else max(schedule.columns // 128, 1)
        return replace(schedule, warps=min(max(self._size(nest, schedule) // (LANES_IN_A_WARP * per_thread), 1), 16))

    def _for_elementwise(self, nest: Nest, bands: Bands) -> Schedule:
        if bands.rows:
            return Schedule(rows=64, columns=64)
        return Schedule(columns=1024 if nest.accesses[0].buffer.dtype.itemsize >= 4 else 2048)

    def _for_reduction(self, nest: Nest, bands: Bands) -> Schedule:
        length = math.prod(power_of_two_above(axis.extent.typical) for axis in bands.depth)
        if nest.axes[-1] in bands.columns and nest.axes[-1].extent.typical >= 8:  # contiguous across the reduction
            depth = length if length <= (512 if nest.shared else 64) else 32
            return Schedule(columns=max(4096 // depth, 32), depth=depth)
        held = math.prod(power_of_two_above(axis.extent.typical) for axis in nest.shared)
        # A longer row takes tiles so large that one program fills a multiprocessor: fewer rows then share the cache.
        depth = min(max(held, min(length, 4096)), LONGEST_HELD_ROW)
        return Schedule(columns=max(2048 // depth, 1), depth=depth, lanewise=True)

    def _programs(self, nest: Nest, schedule: Schedule) -> int:
        return programs(self.tilings(nest, schedule))

    def _size(self, nest: Nest, schedule: Schedule) -> int:
        return elements(self.tilings(nest, schedule), nest.axes)

    def _moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if nest.matmuls:
            yield replace(scaled(schedule, depth=0.5), stages=schedule.stages * 2)
            yield from (replace(schedule, stages=schedule.stages + more) for more in (1, -1))
            for by in (2, 0.5):
                yield from (scaled(schedule, **{side: by, "warps": by}) for side in ("rows", "columns"))
                yield from (scaled(schedule, **{knob: by}) for knob in ("columns", "rows", "depth", "warps", "split"))
            yield scaled(schedule, group=2)
            yield self._split_to_fill(nest, schedule, self.device.cores)
            return
        for by in (2, 0.5):
            yield from (scaled(schedule, **{knob: by, "warps": by}) for knob in ("depth", "columns"))
            yield from (scaled(schedule, **{knob: by}) for knob in ("warps", "depth", "columns", "rows"))
            if Bands.of(nest).depth:
                yield scaled(schedule, columns=by, depth=1 / by)
            yield scaled(schedule, split=by**2)
        yield replace(schedule, lanewise=not schedule.lanewise)
        yield self._split_to_fill(nest, schedule, 32 * self.device.cores)


def _operand_bytes(matmul: Matmul) -> int:
    """Of one element of one side, in all its parts."""
    return len({left for left, _ in matmul.products}) * matmul.operands.itemsize
