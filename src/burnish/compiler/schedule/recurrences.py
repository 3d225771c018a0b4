"""Schedules for a loop over time. A program takes `rows` sequences and `columns` units of one lane."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from burnish.compiler.ir.values import FLOAT
from burnish.compiler.lower.matmul import panel_width
from burnish.compiler.lower.site import Unsupported
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.schedule.cpu import LONGEST_SUM, MOST_TILE_BYTES
from burnish.compiler.schedule.tiling import (
    LANES_IN_A_WARP,
    SMALLEST_DOT,
    Schedule,
    Tiling,
    Tilings,
    evenly,
    power_of_two_above,
)
from burnish.core.device import Device

MOST_NEIGHBOURS = 12


@dataclass(frozen=True)
class Recurrences:
    """The choices are few, so a model ranks them all: the first is the default, and the next are its neighbours."""

    device: Device

    def default(self, loop: Recurrence) -> Schedule:
        if not (ranked := self._ranked(loop)):
            raise Unsupported
        return ranked[0]

    def neighbours(self, loop: Recurrence, schedule: Schedule) -> list[Schedule]:
        return [other for other in self._ranked(loop) if other != schedule][:MOST_NEIGHBOURS]

    def beats_launches(self, loop: Recurrence) -> bool:
        """Whether it is likely quicker than kernels of their own for each step."""
        return bool(self._ranked(loop))

    def fits(self, loop: Recurrence, schedule: Schedule) -> bool:
        raise NotImplementedError

    def _options(self, loop: Recurrence) -> Iterator[Schedule]:
        raise NotImplementedError

    def _cycles(self, loop: Recurrence, schedule: Schedule) -> float:
        """Of one step of all the sequences, roughly."""
        raise NotImplementedError

    def _ranked(self, loop: Recurrence) -> list[Schedule]:
        options = (option for option in dict.fromkeys(self._options(loop)) if self.fits(loop, option))
        return sorted(options, key=lambda option: self._cycles(loop, option))


def _products(loop: Recurrence) -> int:
    return sum(len(matmul.products) for matmul in loop.matmuls)


BARRIER_CYCLES = 2000  # of a CPU's threads


class CpuRecurrences(Recurrences):
    """Threads that `meet` divide the units among them, and wait for each other after every step."""

    def tilings(self, loop: Recurrence, schedule: Schedule) -> Tilings:
        tiles = evenly([loop.row], schedule.rows, (), 1) | evenly([loop.depth], schedule.depth, (), 1)
        tiles |= evenly([loop.unit], schedule.columns, (), panel_width(self.device))
        divided = {loop.lane, loop.row, *[loop.unit] * schedule.meet}
        return {axis: Tiling(axis, tiles.get(axis, 1), 1 if axis in divided else None) for axis in loop.axes}

    def fits(self, loop: Recurrence, schedule: Schedule) -> bool:
        tilings = self.tilings(loop, schedule)
        arrays = len(loop.matmuls) + 2 * len(loop.carried)
        return 4 * arrays * tilings[loop.row].tile * tilings[loop.unit].tile <= MOST_TILE_BYTES // 2

    def _options(self, loop: Recurrence) -> Iterator[Schedule]:
        batch, units, cores = loop.row.extent.typical, loop.unit.extent.high, self.device.cores
        counts = {1, math.ceil(cores / loop.lane.extent.high), cores}
        heights = sorted({min(math.ceil(batch / count), most) for count in counts for most in (24, 96)})
        for rows, columns, meet in product(heights[::-1], (64, 32, 128), (False, True)):
            option = Schedule(rows, min(columns, units), LONGEST_SUM)
            yield replace(option, meet=meet and cores > 1 and columns < units)

    def _cycles(self, loop: Recurrence, schedule: Schedule) -> float:
        tilings, cores = self.tilings(loop, schedule), self.device.cores
        count = math.prod(tiling.block.extent.typical for tiling in tilings.values() if tiling.block)
        turns, units = math.ceil(count / cores), loop.unit.extent.high
        weights = _products(loop) * units * (tilings[loop.unit].tile if schedule.meet else units)
        kept = weights * math.ceil(turns / tilings[loop.row].tiles.typical)
        loading = 4 * weights / (32 if 4 * kept <= self.device.local_bytes else 16)  # at so many bytes a cycle
        multiplying = weights * tilings[loop.row].tile / (2 * self.device.lanes)
        return turns * math.hypot(loading, multiplying) + BARRIER_CYCLES * schedule.meet


FEWEST_MATRIX_ROWS = 8
MOST_PLAIN_ROWS = 4  # that one thread multiplies by the weights that it holds
SPARE_REGISTERS = 32  # of a thread, for addresses and the cell
LAUNCHES_CYCLES = 8000  # of two small kernels in a CUDA graph
STEP_CYCLES, RELAY_CYCLES = 400, 1200  # that any step takes, and that it takes more to pass a state through the cache


@dataclass(frozen=True)
class Team:
    """The programs that take a tile of rows through time together, and how each of them multiplies."""

    loop: Recurrence
    schedule: Schedule

    @property
    def width(self) -> int:
        """Of a tile that holds a whole state."""
        return max(power_of_two_above(self.loop.unit.extent.high), SMALLEST_DOT)

    @property
    def shares(self) -> int:
        return math.ceil(self.loop.unit.extent.high / self.schedule.columns)

    @property
    def size(self) -> int:
        return self.shares * self.loop.lane.extent.high

    @property
    def relays(self) -> bool:
        """Whether its programs need each other's states."""
        return self.schedule.columns < self.width or self.loop.below is not None

    @property
    def has_matrix_unit(self) -> bool:
        matmul = self.loop.matmuls[0]
        return self.schedule.rows >= FEWEST_MATRIX_ROWS and (matmul.is_tf32 or matmul.operands != FLOAT)

    @property
    def operands(self) -> torch.dtype:
        return self.loop.matmuls[0].operands if self.has_matrix_unit else FLOAT

    @property
    def is_tf32(self) -> bool:
        return self.has_matrix_unit and self.loop.matmuls[0].is_tf32

    @property
    def slices(self) -> int:
        """Of the depth, which are multiplied side by side and then added."""
        return self.width // self.schedule.depth

    @property
    def threads(self) -> int:
        return self.schedule.warps * LANES_IN_A_WARP

    @property
    def weights(self) -> int:
        """The elements that one program holds. So too below."""
        return _products(self.loop) * self.schedule.columns * self.width

    @property
    def states(self) -> int:
        return (1 + (self.loop.below is not None)) * self.schedule.rows * self.width

    @property
    def sums(self) -> int:
        return len(self.loop.matmuls) * self.slices * self.schedule.rows * self.schedule.columns


class GpuRecurrences(Recurrences):
    """Weights stay in registers. A team has no more programs than the card has multiprocessors."""

    def tilings(self, loop: Recurrence, schedule: Schedule) -> Tilings:
        tiles = {loop.lane: 1, loop.row: schedule.rows, loop.unit: schedule.columns}
        walked = {loop.time: Tiling(loop.time, 1), loop.depth: Tiling(loop.depth, Team(loop, schedule).width)}
        return {axis: Tiling(axis, tile, 1) for axis, tile in tiles.items()} | walked

    def beats_launches(self, loop: Recurrence) -> bool:
        return self._cycles(loop, self.default(loop)) < LAUNCHES_CYCLES

    def teams(self, team: Team) -> int:
        """How many run at once."""
        return max(1, self.device.cores // team.size)

    def fits(self, loop: Recurrence, schedule: Schedule) -> bool:
        team, sizes = Team(loop, schedule), (schedule.rows, schedule.columns, schedule.depth, schedule.warps)
        if any(size.bit_count() != 1 for size in sizes) or max(schedule.columns, schedule.depth) > team.width:
            return False
        # Two threads that awaited the same word might see it differently.
        is_awaited_twice = schedule.rows * team.width < schedule.warps * self.device.warp
        if team.relays and (team.size > self.device.cores or is_awaited_twice):
            return False
        if schedule.depth < SMALLEST_DOT or (team.has_matrix_unit and schedule.columns < SMALLEST_DOT):
            return False
        has_registers = self._registers(team) + SPARE_REGISTERS <= min(256, 65536 // team.threads)
        return has_registers and self._shared_bytes(team) <= self.device.local_bytes

    def _registers(self, team: Team) -> float:
        loop, schedule = team.loop, team.schedule
        words, sums = team.states / team.threads * team.relays, team.sums / team.threads
        if team.has_matrix_unit:
            return team.weights * team.operands.itemsize / 4 / team.threads + words + 2 * sums
        # Triton gives a thread as many units as rows.
        units = max(schedule.rows, team.slices * schedule.columns / team.threads)
        return _products(loop) * schedule.depth * units + words + sums

    def _shared_bytes(self, team: Team) -> int:
        """Weights pass through on their way to the registers, and the rest at each step."""
        return (team.weights + team.states) * team.operands.itemsize + 4 * team.sums

    def _options(self, loop: Recurrence) -> Iterator[Schedule]:
        most_rows = power_of_two_above(loop.row.extent.typical)
        for rows, columns, warps in product((1, 2, 4, 8, 16, 32), (1 << n for n in range(2, 9)), (8, 4, 16, 2, 1)):
            team = Team(loop, option := Schedule(rows, columns, warps=warps))
            if team.has_matrix_unit and rows <= max(most_rows, FEWEST_MATRIX_ROWS):
                yield replace(option, depth=team.width // warps)
                if columns >= SMALLEST_DOT * warps:
                    yield replace(option, depth=team.width)
            elif rows <= min(most_rows, MOST_PLAIN_ROWS):
                depth = team.width * columns // (rows * team.threads)
                yield replace(option, depth=max(depth, SMALLEST_DOT) if warps == 1 else depth)

    def _cycles(self, loop: Recurrence, schedule: Schedule) -> float:
        team = Team(loop, schedule)
        terms = team.weights * schedule.rows
        if team.has_matrix_unit:
            work = STEP_CYCLES / 2 + terms * team.operands.itemsize / (512 * min(schedule.warps, 4))
        else:
            work = terms / min(team.threads, 128)
        trading = (team.sums + team.states) / 16 + 8 * team.slices
        waiting = (RELAY_CYCLES + team.states / 16 + 2 * team.size) * team.relays
        tiles = loop.row.extent.ceil_over(schedule.rows).typical
        return math.ceil(tiles / self.teams(team)) * (STEP_CYCLES + work + trading + waiting)


def recurrences_on(device: Device) -> CpuRecurrences | GpuRecurrences:
    return GpuRecurrences(device) if device.kind == "cuda" else CpuRecurrences(device)
