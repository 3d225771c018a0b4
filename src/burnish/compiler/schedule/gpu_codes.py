"""Schedules for a GPU's products of low-bit codes and a vector. Their instructions take longer than their bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.ir.nest import Nest
from burnish.compiler.matvec import streams_codes
from burnish.compiler.schedule.gpu_matvec import LOOPED, THREAD_BYTES, GpuMatvecs, Lines, with_threads
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, Schedule, power_of_two_above

MOST_PADDED = 1.25
WORDS_A_LOAD = 4  # With as many of the vector for each thread, the two are laid out alike, and no tile changes threads.
MOST_LINES = 4  # in a program. More leave too few programs to hide the waits of a long line.
MANY_LINES, SHORT_TRIP = 32, 64  # as many words for each thread as in the default
STAGES = 3
REGISTERS, REGISTER_STEP = 1 << 16, 8  # of a multiprocessor; and how finely a thread gets them
USUAL_REGISTERS = range(56, 128)  # fewer would not hold a thread's words and its part of the vector


class GpuCodes(GpuMatvecs):
    def _for_lines(self, nest: Nest, lines: Lines) -> Schedule:
        if not streams_codes(nest):
            return super()._for_lines(nest, lines)
        is_padded = lines.padded > MOST_PADDED * lines.terms  # idle lanes unpack all the same
        depth = min(lines.padded, LOOPED // 4) if is_padded else lines.depth
        most = THREAD_BYTES // 2 // (WORDS_A_LOAD * lines.term_bytes)  # unpacking takes as many registers again
        columns = min(max(power_of_two_above(most + 1) // 2, 1), MOST_LINES)  # rounded down
        return with_threads(self._filling(nest, columns, depth), depth // WORDS_A_LOAD)

    def _loop_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        if streams_codes(nest):
            yield from self._code_moves(nest, schedule)
        yield from super()._loop_moves(nest, schedule)

    def _code_moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        """Each is too many steps from the default for a search to find."""
        cores, lines = self.device.cores, Lines.of(nest)
        # With so few registers all programs start at once. A few too many would run nearly alone after the rest.
        threads = math.ceil(self._programs(nest, schedule) / cores) * schedule.warps * LANES_IN_A_WARP
        if (registers := REGISTERS // threads // REGISTER_STEP * REGISTER_STEP) in USUAL_REGISTERS:
            yield replace(schedule, registers=0 if schedule.registers else registers)
        if any(tiling.is_looped for tiling in self.tilings(nest, schedule).values()):
            yield replace(schedule, split=1, registers=0)
            yield replace(schedule, stages=STAGES if schedule.stages == 1 else 1, registers=0)
        # Many lines in short trips: hardly a lane is idle, and threads add up their sums once for all trips.
        wide = Schedule(
            columns=max(MANY_LINES // power_of_two_above(lines.matrices), 1), depth=SHORT_TRIP, lanewise=True
        )
        if lines.terms > SHORT_TRIP and self._programs(nest, wide) > cores:
            yield from (wide, replace(wide, columns=2 * wide.columns, stages=STAGES))
