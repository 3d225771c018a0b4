"""Schedules for a GPU's chains. `depth` is the tile of the inner matmul's columns, which the outer one sums over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.ir.nest import Nest, Spanned, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load
from burnish.compiler.schedule.gpu_matmul import GpuMatmuls, operand_bytes
from burnish.compiler.schedule.model import scaled
from burnish.compiler.schedule.tiling import (
    FULL_WIDTH,
    LANES_IN_A_WARP,
    WIDEST_LINK,
    Schedule,
    Tilings,
    elements,
    power_of_two_above,
    programs,
)

MOST_SUMS = 192  # of both matmuls, in one thread's registers
WARPGROUP_ROWS = 64
SHORTEST_SHARED = 512  # terms; fewer take less time than a second kernel
SHORTEST_BOXED = 2048  # terms; with fewer, a program is too brief to wait for the copy engine to start
SHORTEST_SPARED = 2048  # terms; with fewer, too many tiles lie at the end of a span, where nothing is fetched ahead


class GpuChains(GpuMatmuls):
    def spares_mask(self, chain: Nest) -> bool | None:
        outer = chain.matmuls[0]
        return outer.depth.extent.typical >= SHORTEST_SPARED if volume(outer.rows).typical >= WARPGROUP_ROWS else None

    def _for_chain(self, nest: Nest) -> Schedule:
        """The largest tile that fits and leaves no multiprocessor idle, or else the least that a warp group takes."""
        options = [option for option in self._chain_options(nest) if self._chain_fits(nest, option)]
        for option in options:
            if option.rows <= WARPGROUP_ROWS or programs(self.tilings(nest, option)) >= self.device.cores:
                return self._with_copy_engine(nest, self._over_all_cores(nest, option))
        return Schedule(16, 16, 16)

    def _over_all_cores(self, nest: Nest, schedule: Schedule) -> Schedule:
        """Few queries leave most of a card idle, unless programs share their keys."""
        is_long = nest.matmuls[0].depth.extent.typical >= SHORTEST_SHARED
        is_idle = 2 * programs(self.tilings(nest, schedule)) <= self.device.cores
        return self._split_to_fill(nest, schedule, self.device.cores) if is_long and is_idle else schedule

    def _with_copy_engine(self, nest: Nest, schedule: Schedule) -> Schedule:
        """It gains where a warp group would otherwise fetch many wide tiles by itself."""
        outer, tilings = nest.matmuls[0], self.tilings(nest, schedule)
        is_wide = outer.operands.itemsize == 2 and elements(tilings, outer.columns) == FULL_WIDTH
        is_long = outer.depth.extent.typical >= SHORTEST_BOXED and not tilings[outer.depth].block
        has_rows = elements(tilings, outer.rows) == WARPGROUP_ROWS
        return replace(schedule, tma=is_wide and is_long and has_rows and self._has_boxes(nest, schedule))

    def _chain_options(self, nest: Nest) -> Iterator[Schedule]:
        outer = nest.matmuls[0]
        columns, split = power_of_two_above(volume(outer.columns).high), int(bool(nest.splittable - {outer.depth}))
        # In 16 bits the matrix unit waits for the work between. Small programs fill each other's waits.
        for rows in (128, 64, 32) if nest.sums_apart(outer) else (64, 32):
            for depth, stages in ((64, 3), (64, 2), (32, 3), (32, 2)) if rows > 32 else ((32, 2), (16, 1)):
                option = Schedule(rows, min(columns, 256), depth, split, stages=stages)
                is_tall = elements(self.tilings(nest, option), outer.rows) > WARPGROUP_ROWS
                yield replace(option, warps=8 if is_tall else 4)

    def _chain_fits(self, nest: Nest, schedule: Schedule) -> bool:
        outer, tilings = nest.matmuls[0], self.tilings(nest, schedule)
        rows, columns, depth = (elements(tilings, band) for band in (outer.rows, outer.columns, [outer.depth]))
        width = sum(tilings[inner.depth].tile for inner in nest.inner)
        sums = rows * (columns + depth) * (1 + nest.sums_apart(outer))
        stages = schedule.stages + (self.device.capability >= 100)  # there the matrix unit works a turn behind
        staged = (rows * width + stages * depth * (width + columns)) * operand_bytes(outer)
        staged += max(schedule.stages - 1, 1) * sum(
            elements(tilings, load.free) * load.buffer.dtype.itemsize for load in _beside_the_scores(nest, tilings)
        )
        is_plain = not (schedule.unroll or schedule.swap or schedule.overlap) and schedule.warps <= 8
        is_plain &= self._has_copy_engine or not schedule.tma
        # Triton 3.6 has miscompiled part of the columns with all of the depth, into an access out of bounds.
        is_plain &= tilings[outer.depth].is_looped or columns >= min(volume(outer.columns).high, WIDEST_LINK)
        return is_plain and sums <= MOST_SUMS * schedule.warps * LANES_IN_A_WARP and staged <= self.device.local_bytes

    def _chain_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        yield replace(scaled(schedule, depth=2), stages=min(schedule.stages, 2))
        is_tall = schedule.rows > WARPGROUP_ROWS
        yield scaled(schedule, rows=0.5, warps=0.5) if is_tall else scaled(schedule, rows=2)
        yield scaled(schedule, warps=0.5) if is_tall else scaled(schedule, depth=0.5)
        yield from (replace(schedule, stages=schedule.stages + more) for more in (-1, 1))
        if self._has_boxes(nest, schedule) and nest.matmuls[0].depth.extent.typical >= SHORTEST_SHARED:
            yield replace(schedule, tma=not schedule.tma)
        yield from (scaled(schedule, rows=by, warps=by) for by in (2, 0.5))
        yield from (scaled(schedule, **{knob: 0.5}) for knob in ("depth", "warps", "rows", "columns", "split"))
        yield from (scaled(schedule, **{knob: 2}) for knob in ("rows", "warps", "split"))
        yield self._split_to_fill(nest, schedule, 2 * self.device.cores)


def _beside_the_scores(chain: Nest, tilings: Tilings) -> set[Load]:
    """Masks and biases. Their tiles are fetched ahead into shared memory, as the operands' are."""
    outer = chain.matmuls[0]
    operands = find([*(inner.reduce for inner in chain.inner), *(second for _, second in outer.products)], Load)
    clear = isinstance(chain, Spanned) and chain.clear_unless(is_shared=bool(tilings[outer.depth].block))
    spared = [load for load in chain.loads if clear and load.buffer == clear.mask]
    return {load for load in chain.loads if outer.depth in load.free}.difference(operands, spared)
