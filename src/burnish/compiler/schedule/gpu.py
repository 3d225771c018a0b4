"""The model of a GPU, which hands each nest to the part that knows its kind."""

from __future__ import annotations

from collections.abc import Iterator

from burnish.compiler.ir.nest import Nest
from burnish.compiler.schedule.gpu_chain import GpuChains
from burnish.compiler.schedule.gpu_codes import GpuCodes
from burnish.compiler.schedule.gpu_statistics import GpuStatistics
from burnish.compiler.schedule.gpu_windows import GpuWindows
from burnish.compiler.schedule.tiling import Schedule


class Gpu(GpuChains, GpuStatistics, GpuWindows, GpuCodes):
    terms_for_a_store = 600

    def fits(self, nest: Nest, schedule: Schedule) -> bool:
        if nest.prologue:
            return self._chain_fits(nest, schedule)
        if nest.matmuls:
            return not schedule.unroll and self._matmul_fits(nest, schedule)
        return self._loops_fit(nest, schedule)

    def _moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if nest.prologue:
            return self._chain_moves(nest, schedule)
        return self._matmul_moves(nest, schedule) if nest.matmuls else self._loop_moves(nest, schedule)
