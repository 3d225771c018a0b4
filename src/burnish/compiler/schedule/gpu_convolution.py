"""Schedules for a GPU's convolutions: matmuls of many rows, few columns, and so little depth that the epilogue counts.

Tiles are kept small enough for several programs to share a multiprocessor, so that one multiplies while another stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from burnish.compiler.axes import merging, normalized, role
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Buffer, Load
from burnish.compiler.pairs import is_pairwise, with_coordinates_written_out
from burnish.compiler.schedule.gpu_matmul import GpuMatmuls, is_on_tensor_cores
from burnish.compiler.schedule.model import scaled
from burnish.compiler.schedule.tiling import FULL_WIDTH, SMALLEST_DOT, Bands, Schedule, elements, programs, windows

AREA = FULL_WIDTH**2
WARPGROUP_ROWS = 64  # the fewest that the fastest instruction takes
MOST_ROWS = 256  # and the most along its other side
LINE_BYTES = 128  # of a tile's depth: one line of the cache
SHALLOW = 64  # terms; the epilogue is then nearly all of the work
LONGEST_UNSPLIT = 64  # points of a reduction in the epilogue
NEGLIGIBLY_RAGGED = 4096  # an axis so long wastes little of its last tile


class GpuConvolutions(GpuMatmuls):
    def arranged(self, nest: Nest) -> Nest:
        """Rows of pixels that fill no power of two are laid end to end, so that no tile is left partly empty."""
        nest = normalized(nest)
        if is_pairwise(nest):
            nest = normalized(with_coordinates_written_out(nest))
        while nest.matmuls and (change := _end_to_end(nest)):
            nest = nest.substituted(change)
        return nest.substituted({axis: Index.of(Axis((n,), axis.extent)) for n, axis in enumerate(nest.axes)})

    def _for_matmul(self, nest: Nest) -> Schedule:
        if not _is_windowed(nest):
            return super()._for_matmul(nest)
        schedule = self._filled(nest)
        if 2 * programs(self.tilings(nest, schedule)) < self.device.cores:  # few pixels, as at the end of a network
            return super()._for_matmul(nest)
        matmul, bands, tilings = nest.matmuls[0], Bands.of(nest), self.tilings(nest, schedule)
        rows, columns = elements(tilings, bands.rows), schedule.columns
        # A thread holds a run of the unit's columns, so those are the side to reduce along, or else the longer.
        folded = [elements(tilings, nest.reduced.intersection(band)) for band in (bands.rows, bands.columns)]
        swap = columns >= WARPGROUP_ROWS and (folded[0], rows) > (folded[1], columns)
        schedule = replace(schedule, warps=8 if rows * columns > _area(matmul) else 4, swap=swap)
        staged = schedule.stages * (rows + columns) * schedule.depth * matmul.operands.itemsize
        if 2 * staged > self.device.local_bytes:
            schedule = replace(scaled(schedule, depth=0.5), stages=4)
        return schedule if self.fits(nest, schedule) else super()._for_matmul(nest)

    def _filled(self, nest: Nest) -> Schedule:
        """All the columns that a tile can take, and then rows, as far as registers and the count of programs allow."""
        matmul = nest.matmuls[0]
        length, depth, area = matmul.depth.extent.typical, LINE_BYTES // matmul.operands.itemsize, _area(matmul)
        if -length % depth > length // 8:
            depth //= 2
        is_split = volume(nest.splittable - matmul.reduce.axes).typical > LONGEST_UNSPLIT
        # Where the channels must all be in the tile, a pair of phases still has to fit beside them.
        width = FULL_WIDTH * (2 if nest.held & matmul.columns and area == AREA else 1)
        schedule = Schedule(WARPGROUP_ROWS, width, depth, split=int(is_split), stages=3)
        columns = elements(self.tilings(nest, schedule), matmul.columns)
        schedule = replace(schedule, rows=max(min(area // columns, MOST_ROWS), SMALLEST_DOT), columns=columns)
        if self._is_crowded(nest, schedule) and schedule.rows * columns >= area and schedule.rows > WARPGROUP_ROWS:
            schedule = scaled(schedule, rows=0.5)
        while schedule.rows > WARPGROUP_ROWS and programs(self.tilings(nest, schedule)) < self.device.cores:
            schedule = scaled(schedule, rows=0.5)
        return schedule

    def repeats(self, producer: Nest, readers: int) -> bool:
        """With few columns, a tile's time goes into loading its rows, and is no less than a full tile's."""
        matmul = producer.matmuls[0]
        narrowness = max(1, FULL_WIDTH // volume(matmul.columns).typical)
        operands = {load.buffer for load in find([matmul.reduce], Load)}
        moves_less = (readers - 1) * _bytes(operands) <= (readers + 1) * _bytes(producer.writes)
        return moves_less and super().repeats(producer, 1 + (readers - 1) * narrowness)

    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        """Each part of a joined operand takes a whole tile of shared memory."""
        is_joined = not producer.reduces and sum(bool(load.mask.margins) for load in producer.loads) > 1
        is_fetched = is_joined and kernel.matmuls and not kernel.prologue
        if is_fetched and self._fetched_bytes(kernel, self._for_matmul(kernel)) > self.device.local_bytes:
            return False
        return super()._pays(producer, kernel)

    def _is_crowded(self, nest: Nest, schedule: Schedule) -> bool:
        """Whether registers run short: a loop of the epilogue holds a second tile, or phases are interleaved."""
        tilings, matmul = self.tilings(nest, schedule), nest.matmuls[0]
        is_stored = any(store.free >= matmul.reduce.free for store in nest.stores)
        is_shallow = volume(matmul.reduce.axes).typical <= SHALLOW
        has_phases = nest.matmuls[-1].columns != matmul.columns and schedule.columns >= FULL_WIDTH
        interleaves = has_phases and (is_stored or is_shallow)
        return interleaves or any(tilings[axis].is_looped for axis in matmul.reduce.free)

    def _matmul_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if _is_windowed(nest):
            yield scaled(schedule, rows=0.5)
            yield replace(schedule, swap=not schedule.swap)
            yield scaled(schedule, warps=2)
            yield scaled(schedule, rows=2, warps=2)
        yield from super()._matmul_moves(nest, schedule)


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.elements.typical * buffer.dtype.itemsize for buffer in buffers)


def _area(matmul: Matmul) -> int:
    return AREA if is_on_tensor_cores(matmul) else AREA // 4


def _is_windowed(nest: Nest) -> bool:
    """Whether its rows run over several axes, or read elements that other rows read too."""
    matmul = nest.matmuls[0]
    loads = find([matmul.products[0][0]], Load)
    overlaps = any(volume(load.free).typical > load.buffer.elements.typical for load in loads)
    return overlaps or len(matmul.rows) > 1


def _end_to_end(nest: Nest) -> dict[Axis, Index]:
    rows = nest.matmuls[0].rows
    for outer, inner in reversed(list(pairwise(sorted(rows.difference(windows(nest, rows)))))):
        extent = inner.extent.constant
        is_ragged = extent and extent < NEGLIGIBLY_RAGGED and extent % MOST_ROWS and extent.bit_count() > 1
        if is_ragged and role(nest, outer) == role(nest, inner):
            return merging(outer, inner)
    return {}
