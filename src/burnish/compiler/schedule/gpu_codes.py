"""Schedules for a GPU's products of low-bit codes and a vector. Their instructions take longer than their bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Op
from burnish.compiler.matvec import streams_codes
from burnish.compiler.schedule.gpu_matvec import LOOPED, THREAD_BYTES, GpuMatvecs, Lines, with_threads
from burnish.compiler.schedule.model import scaled
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Schedule, power_of_two_above

MOST_PADDED = 1.25
WORDS_A_LOAD = 4  # With as many of the vector for each thread, the two are laid out alike, and no tile changes threads.
MOST_LINES = 4  # in a program, or twice as many of integers, which are cheap to unpack
LONG_LINES = 2  # More leave too few programs to hide the waits of a loop.
THREAD_INTEGERS = 256
FULL_WORDS, FULL_REGISTERS = 32, 80  # of a thread. Unasked, it would take a few more, and one program less would fit.
MANY_LINES, SHORT_TRIP = 32, 64  # as many words for each thread as in the default
REGISTERS = 1 << 16  # of a multiprocessor


class GpuCodes(GpuMatvecs):
    def _for_lines(self, nest: Nest, lines: Lines) -> Schedule:
        if not streams_codes(nest):
            return super()._for_lines(nest, lines)
        is_padded = lines.padded > MOST_PADDED * lines.terms  # idle lanes unpack all the same
        depth = min(lines.padded, LOOPED // 4) if is_padded else lines.depth
        integers = sum(each.name == "level" for each in find(nest.reduces, Op))  # in a term
        if integers:
            most = min(THREAD_INTEGERS // (WORDS_A_LOAD * integers), 2 * MOST_LINES)
        else:  # unpacking takes as many registers again as the words
            most = min(THREAD_BYTES // 2 // (WORDS_A_LOAD * lines.term_bytes), MOST_LINES)
        most = min(most, LONG_LINES) if depth < lines.terms else most
        columns = max(power_of_two_above(most + 1) // 2, 1)  # rounded down
        schedule = with_threads(self._filling(nest, columns, depth), depth // WORDS_A_LOAD)
        is_full = integers and schedule.columns * lines.matrices * WORDS_A_LOAD == FULL_WORDS
        threads = math.ceil(self._programs(nest, schedule) / self.device.cores) * schedule.warps * LANES_IN_A_WARP
        take_turns = threads * FULL_REGISTERS > REGISTERS
        return replace(schedule, registers=FULL_REGISTERS if is_full and take_turns else 0)

    def _loop_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if streams_codes(nest):
            schedule = replace(schedule, registers=0)  # the limit suits one tile alone
            yield schedule
            yield from self._code_moves(nest, schedule)
        yield from super()._loop_moves(nest, schedule)

    def _code_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        """Each is too many steps from the default for a search to find."""
        lines = Lines.of(nest)
        if any(tiling.is_looped for tiling in self.tilings(nest, schedule).values()):
            yield scaled(replace(schedule, split=1), columns=4)
        # Many lines in short trips: hardly a lane is idle, and threads add up their sums once for all trips.
        columns = max(MANY_LINES // power_of_two_above(lines.matrices), 1)
        wide = Schedule(columns=columns, depth=SHORT_TRIP, lanewise=True)
        if lines.terms > SHORT_TRIP and self._programs(nest, wide) > self.device.cores:
            yield wide
