"""Schedules for a GPU's matmuls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.ir.nest import Matmul, Nest
from burnish.compiler.schedule.model import Model, scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Bands, Schedule, elements

MOST_SUMS = 128  # in one thread's registers
LINE_OVERHEAD = 64  # loading a line of a tile takes as long as this many of its sums


class GpuMatmuls(Model):
    def _matmul_fits(self, nest: Nest, schedule: Schedule) -> bool:
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns, depth = (elements(tilings, band) for band in (bands.rows, bands.columns, bands.depth))
        threads = schedule.warps * LANES_IN_A_WARP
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
        on_tensor_cores = matmul.operands.itemsize == 2 or matmul.is_tf32
        sides = (256, 128, 64, 32, 16) if on_tensor_cores else (64, 32, 16)
        split = int(bool(nest.splittable - {matmul.depth}))
        for rows in sides[-4:]:
            for columns in sides:
                option = Schedule(rows, columns, 64 if on_tensor_cores else 32, split, group=8, stages=4)
                tilings = self.tilings(nest, option)
                area = elements(tilings, bands.rows + bands.columns)
                option = replace(option, warps=8 if area * len(matmul.products) > 128 * 128 else 4)
                yield option if self.fits(nest, option) else replace(option, stages=3)

    def _matmul_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        yield replace(scaled(schedule, depth=0.5), stages=schedule.stages * 2)
        yield from (replace(schedule, stages=schedule.stages + more) for more in (1, -1))
        for by in (2, 0.5):
            yield from (scaled(schedule, **{side: by, "warps": by}) for side in ("rows", "columns"))
            yield from (scaled(schedule, **{knob: by}) for knob in ("columns", "rows", "depth", "warps", "split"))
        yield scaled(schedule, group=2)
        yield self._split_to_fill(nest, schedule, self.device.cores)


def _operand_bytes(matmul: Matmul) -> int:
    """Of one element of one side, in all its parts."""
    return len({left for left, _ in matmul.products}) * matmul.operands.itemsize
