"""Schedules for a CPU's convolutions. One tile holds all phases, whole windows of a pool, and all taps if it can."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from burnish.compiler.axes import normalized, step
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.ir.values import Load
from burnish.compiler.lower.sliding import Sliding
from burnish.compiler.schedule.cpu import MOST_TILE_BYTES, Cpu, constant_strides, in_order, vector_axis
from burnish.compiler.schedule.model import scaled
from burnish.compiler.schedule.tiling import LONGEST_WINDOW, Schedule, Tilings, divided, elements, evenly, programs

AREA = 1 << 15  # sums in a tile
TERMS = 2048  # in a tile's table
BLOCK_ROWS = 8  # the microkernel's, or a multiple of them
MOST_PHASES = 32  # in a tile


@dataclass(frozen=True)
class Strips:
    """How a tile of sums is cut into vectors, and laid out: by `batch`, `rows`, `lines` and then along the `run`.

    The axes of the run keep the strides that the pixels have, so one vector may span several rows of an image. The
    sums in the gaps between those rows are computed and never read.
    """

    batch: tuple[Axis, ...]  # one product for each point: phases, groups
    rows: tuple[Axis, ...]
    lines: tuple[Axis, ...]
    run: dict[Axis, int]
    row_stride: int  # of the weights
    line_pitch: int
    row_pitch: int

    @staticmethod
    def of(matmul: Matmul, tilings: Tilings, lanes: int) -> Strips:
        weight, pixel = loads_of(matmul)
        tiled = [axis for axis in sorted(matmul.reduce.free) if tilings[axis].tile > 1]
        strides = constant_strides(pixel.offset, [axis for axis in tiled if axis in matmul.columns])
        columns = elements(tilings, matmul.columns)

        def pitch(run: Sequence[Axis]) -> int:
            return (sum(strides[axis] * (tilings[axis].tile - 1) for axis in run) // lanes + 1) * lanes

        runs = [list(strides)[:count] for count in range(len(strides) + 1)]
        run = min(runs, key=lambda run: pitch(run) * columns // elements(tilings, run))
        rows: list[Axis] = []
        row_strides = constant_strides(weight.offset, [axis for axis in tiled if axis in matmul.rows])
        row_stride = min(row_strides.values(), default=0)
        for axis, stride in row_strides.items():
            if stride == row_stride * elements(tilings, rows) and not any(tilings[a].is_ragged for a in rows):
                rows.insert(0, axis)
        lines = tuple(axis for axis in tiled if axis in matmul.columns and axis not in run)
        batch = tuple(axis for axis in tiled if axis not in {*rows, *matmul.columns})
        vectors = elements(tilings, lines) * pitch(run) // lanes | 1  # rows an even number apart share few cache sets
        return Strips(batch, tuple(rows), lines, {a: strides[a] for a in run}, row_stride, pitch(run), vectors * lanes)

    def size(self, tilings: Tilings) -> int:
        return elements(tilings, self.batch + self.rows) * self.row_pitch


class CpuConvolutions(Cpu):
    def arranged(self, nest: Nest) -> Nest:
        """The epilogue's loops follow its largest store, and run in vectors along the rows of the image."""
        if not slides(nest):
            return super().arranged(nest)
        nest = normalized(nest)
        matmul = nest.matmuls[0]
        offset = max((store.offset for store in nest.stores), key=lambda offset: volume(offset.free).typical)
        along = vector_axis(loads_of(matmul)[1].offset, matmul.columns, self.device.lanes)
        free = sorted(sorted(matmul.reduce.free), key=lambda axis: (axis is along, -step(offset, axis)))
        return in_order(nest, [*free, *sorted(matmul.reduce.axes)])

    def tilings(self, nest: Nest, schedule: Schedule) -> Tilings:
        if not slides(nest):
            return super().tilings(nest, schedule)
        matmul = nest.matmuls[0]
        pixels, along, lanes = loads_of(matmul)[1].offset, max(matmul.reduce.free), self.device.lanes
        columns = sorted(sorted(matmul.columns), key=lambda axis: -step(pixels, axis))
        whole = nest.held.union(columns[columns.index(along) + 1 :])
        tiles = {axis: axis.extent.high if axis in whole else 1 for axis in nest.axes}
        batch = sorted(matmul.reduce.free - matmul.rows - matmul.columns, reverse=True)
        for axis in batch:
            if (
                axis.extent.high <= LONGEST_WINDOW
                and axis.extent.high * math.prod(tiles[a] for a in batch) <= MOST_PHASES
            ):
                tiles[axis] = axis.extent.high

        def fill(band: Collection[Axis], axes: Sequence[Axis], count: int, multiple: int = 1) -> None:
            taken, rest = math.prod(tiles[axis] for axis in band), [axis for axis in axes if axis not in whole]
            tiles.update(evenly(rest, count // taken, (), multiple))

        fill(matmul.rows, sorted(matmul.rows), schedule.rows, BLOCK_ROWS)
        fill(columns, [along], schedule.columns, lanes)
        fill(columns, columns[: columns.index(along)], schedule.columns)
        fill(matmul.reduce.axes, sorted(matmul.reduce.axes), schedule.depth)
        return divided(nest, tiles, schedule.split)

    def fits(self, nest: Nest, schedule: Schedule) -> bool:
        if not slides(nest):
            return super().fits(nest, schedule)
        matmul, tilings = nest.matmuls[0], self.tilings(nest, schedule)
        floats = Strips.of(matmul, tilings, self.device.lanes).size(tilings) + 4 * elements(tilings, matmul.reduce.axes)
        return 4 * floats <= MOST_TILE_BYTES

    def _has_room_for_epilogue(self, nest: Nest) -> bool:
        return self.fits(nest, self.default(nest)) if slides(nest) else super()._has_room_for_epilogue(nest)

    def _for_matmul(self, nest: Nest) -> Schedule:
        if not slides(nest):
            return super()._for_matmul(nest)
        matmul = nest.matmuls[0]
        # Filters that the epilogue combines are best all in one tile.
        rows = 128 if matmul.rows & nest.reduced - nest.splittable else 16
        schedule = Schedule(rows, 2048, TERMS, group=volume(matmul.rows).typical)

        def is_too_large(schedule: Schedule) -> bool:
            tilings = self.tilings(nest, schedule)
            tiles = math.prod(tilings[axis].tiles.typical for axis in matmul.reduce.free)
            return elements(tilings, matmul.reduce.free) > AREA or tiles < 4 * self.device.cores

        while (schedule.columns > 128 and is_too_large(schedule)) or (
            schedule.columns > 1 and not self.fits(nest, schedule)
        ):
            schedule = scaled(schedule, columns=0.5)
        tilings = self.tilings(nest, schedule)
        schedule = replace(schedule, group=math.prod(tilings[axis].tiles.typical for axis in matmul.rows))
        trips = math.prod(tilings[axis].tiles.typical for axis in nest.splittable - matmul.reduce.axes)
        if trips > 256 or (trips > 1 and programs(tilings) < 4 * self.device.cores):
            return replace(schedule, split=max(1, min(64, trips * programs(tilings) // (4 * self.device.cores))))
        return schedule

    def _moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if slides(nest):
            yield scaled(schedule, rows=2, columns=0.5)
            yield scaled(schedule, rows=0.5, columns=2, group=2)
        yield from super()._moves(nest, schedule)


def slides(nest: Nest) -> bool:
    return bool(nest.matmuls) and isinstance(nest.matmuls[0].reduce.reducer, Sliding)


def loads_of(matmul: Matmul) -> tuple[Load, Load]:
    """The weight and the pixel."""
    ((weight, pixel),) = matmul.products
    assert isinstance(weight, Load) and isinstance(pixel, Load)
    return weight, pixel
