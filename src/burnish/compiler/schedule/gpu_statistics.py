"""Schedules for a matmul that stores its tile and reduces it down the rows, for a batch norm or a bias's gradient.

Such an epilogue takes as many registers again as the sums, so tiles are half the usual size for each thread.
"""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.ir.values import Load
from burnish.compiler.schedule.gpu_convolution import WARPGROUP_ROWS, GpuConvolutions
from burnish.compiler.schedule.gpu_matmul import PAIRED_REGISTERS
from burnish.compiler.schedule.tiling import FULL_WIDTH, Schedule, elements

HALF_WIDTH = FULL_WIDTH // 2
BOUND_BY_MEMORY = 256  # terms, up to which many small programs are best, to hide each other's waits


class GpuStatistics(GpuConvolutions):
    def _for_matmul(self, nest: Nest) -> Schedule:
        usual, matmul = super()._for_matmul(nest), nest.matmuls[0]
        if not _has_statistics(nest):
            return usual
        loaded = sum(isinstance(node, Load) and node.free >= matmul.rows | matmul.columns for node in nest.epilogue)
        is_small = loaded > 1 and volume(matmul.reduce.axes).typical <= BOUND_BY_MEMORY
        columns = min(elements(self.tilings(nest, usual), matmul.columns), HALF_WIDTH if loaded > 1 else FULL_WIDTH)
        has_many_tiles = volume(matmul.reduce.free).typical >= 2 * self.device.cores * FULL_WIDTH**2
        rows = min(FULL_WIDTH if has_many_tiles and not loaded else usual.rows, HALF_WIDTH if is_small else FULL_WIDTH)
        # Swapped, a thread holds a run of rows and reduces it alone. But a large tile that is loaded is slow to turn.
        swap = (is_small or not loaded) and columns >= WARPGROUP_ROWS
        depth = max(usual.depth, HALF_WIDTH) if matmul.depth.extent.exactly_over(HALF_WIDTH) else usual.depth
        schedule = replace(usual, rows=rows, columns=columns, depth=depth, swap=swap, registers=0)
        if rows * columns == FULL_WIDTH**2:
            schedule = replace(schedule, warps=8, stages=3, registers=PAIRED_REGISTERS)
        elif rows * columns >= HALF_WIDTH**2:
            schedule = replace(schedule, warps=4, stages=3)
        return schedule if self.fits(nest, schedule) else usual


def _has_statistics(nest: Nest) -> bool:
    matmul, tile = nest.matmuls[0], nest.matmuls[0].reduce.free
    stored = [store.buffer.dtype.itemsize for store in nest.stores if store.free >= tile]
    is_plain = len(nest.matmuls) == len(matmul.products) == 1 and matmul.operands.itemsize == 2 and not nest.held
    is_down_the_rows = bool(matmul.rows) and matmul.rows <= nest.reduced and not matmul.columns & nest.reduced
    return is_plain and is_down_the_rows and 2 in stored
