"""Prints a recurrence as C++: one team of threads for all of time, which shares out the programs of each step."""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.emit.arrays import with_arrays
from burnish.compiler.emit.cpp import Cpp
from burnish.compiler.ir.nest import volume
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.schedule.model import SMALL_KERNEL
from burnish.compiler.stepping import InMemory
from burnish.core.device import Device


def emit(program: InMemory, name: str, device: Device) -> str:
    step = with_arrays(replace(program, body=program.step)).body
    return _Recurrence(replace(program, step=step), device).source(name)


class _Recurrence(Cpp):
    program: InMemory

    def _programs(self) -> None:
        """Static loops of one length give each thread the same programs, so only those that meet need to wait."""
        program, loop = self.program, self.program.nest
        assert isinstance(loop, Recurrence)
        is_shared = program.number.extent.high > 1 and volume(self.tilings).high > SMALL_KERNEL
        share = [f"#pragma omp for schedule(static){'' if program.schedule.meet else ' nowait'}"] * is_shared
        self.lines += ["#pragma omp parallel num_threads(threads)"] * is_shared
        with self.block("{", "}"):
            self.lines += share
            self._each_program(program.begin)
            with self.block(f"for (int64_t step = 0; step < {self.index(loop.time.extent)}; step++) {{", "}"):
                self._enter(loop.time, "step")
                self.lines += share
                self._each_program(program.step)
