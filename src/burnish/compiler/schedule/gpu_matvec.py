"""Schedules for a GPU's products of a matrix and a vector, which only have to keep memory busy."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from burnish.compiler.axes import step
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.matvec import is_matrix_vector, matrices_of
from burnish.compiler.schedule.gpu_loops import GpuLoops
from burnish.compiler.schedule.model import SMALL_KERNEL, reads_rows_once, scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Schedule, power_of_two_above

THREAD_BYTES = 256  # of the matrices, that one thread asks for at once
TILE_BYTES = 1 << 15  # so that several programs share a multiprocessor, and some load while others add
LONGEST_WHOLE = 1 << 16  # bytes of a line. A tile of whole ones can be fetched before the vector is known.
LOOPED = 2048  # terms
FEWEST_LINES = 2  # of the matrices, that share each element of the vector


class Lines(NamedTuple):
    """What one result is summed from."""

    matrices: int
    term_bytes: int  # of them all
    terms: int
    padded: int  # to fill a tile

    @staticmethod
    def of(nest: Nest) -> Lines:
        matrices = [matrix for reduce in nest.reduces for matrix in matrices_of(reduce)]
        summed = next(reduce.axes for reduce in nest.reduces if matrices_of(reduce))
        padded = math.prod(power_of_two_above(axis.extent.high) for axis in summed)
        return Lines(len(matrices), sum(each.buffer.dtype.itemsize for each in matrices), volume(summed).high, padded)

    @property
    def depth(self) -> int:
        return self.padded if self.padded * self.term_bytes <= LONGEST_WHOLE else min(self.padded, LOOPED)


class GpuMatvecs(GpuLoops):
    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        """An epilogue that reduces many lines would leave few programs to read the matrix."""
        is_large = is_matrix_vector(producer) and volume(producer.axes).typical > SMALL_KERNEL
        is_reduced = volume(kernel.reduced).typical > volume(producer.reduced).typical and not reads_rows_once(kernel)
        if is_large and is_reduced and volume(kernel.parallel).typical < self.device.cores:
            return False
        return super()._pays(producer, kernel)

    def _loops_fit(self, nest: Nest, schedule: Schedule) -> bool:
        """Whole lines are used as they arrive, so only their stored bytes wait in registers."""
        matrices = [matrix for reduce in nest.reduces for matrix in matrices_of(reduce)]
        if not is_matrix_vector(nest) or any(each.is_looped for each in self.tilings(nest, schedule).values()):
            return super()._loops_fit(nest, schedule)
        held = self._size(nest, schedule) * sum(matrix.buffer.dtype.itemsize for matrix in matrices)
        is_held = held <= THREAD_BYTES * schedule.warps * LANES_IN_A_WARP and schedule.warps <= self.device.most_warps
        return is_held or super()._loops_fit(nest, schedule)

    def _for_tiles(self, nest: Nest) -> Schedule:
        matrices = [matrix for reduce in nest.reduces for matrix in matrices_of(reduce)]
        is_in_rows = all(step(matrix.offset, nest.axes[-1]) == 1 for matrix in matrices)
        if not (is_matrix_vector(nest) and is_in_rows and nest.axes[-1] in nest.reduced):
            return super()._for_tiles(nest)
        if volume(nest.parallel).typical < self.device.cores:
            return super()._for_tiles(nest)
        return self._for_lines(nest, Lines.of(nest))

    def _for_lines(self, nest: Nest, lines: Lines) -> Schedule:
        line_bytes = lines.depth * lines.term_bytes
        columns = max(TILE_BYTES // line_bytes, FEWEST_LINES // lines.matrices, 1)
        schedule = self._filling(nest, power_of_two_above(columns), lines.depth)
        thread_bytes = THREAD_BYTES // (1 if lines.depth == lines.padded else 4)
        return with_threads(schedule, schedule.columns * line_bytes // thread_bytes)

    def _filling(self, nest: Nest, columns: int, depth: int) -> Schedule:
        """With fewer columns, if the card would not be full."""
        schedule = Schedule(columns=columns, depth=depth, lanewise=True)
        while schedule.columns > 1 and self._programs(nest, schedule) < 2 * self.device.cores:
            schedule = scaled(schedule, columns=0.5)
        return schedule


def with_threads(schedule: Schedule, threads: int) -> Schedule:
    return replace(schedule, warps=min(power_of_two_above(max(threads // LANES_IN_A_WARP, 1)), 16))
