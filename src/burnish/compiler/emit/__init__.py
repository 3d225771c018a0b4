"""From a tile program to a launch of a kernel."""

from __future__ import annotations

from burnish.compiler.abreast import Row
from burnish.compiler.emit import cpp, cpp_recurrence, triton, triton_abreast, triton_meeting, triton_recurrence
from burnish.compiler.emit.writer import variables
from burnish.compiler.ir.reducers import Extreme, OnlineSoftmax, Plain, Welford
from burnish.compiler.ir.values import Buffer, Scan
from burnish.compiler.meeting import Meeting
from burnish.compiler.skipping import without_discarded_tiles
from burnish.compiler.stepping import InMemory, InRegisters
from burnish.compiler.tiles import Program
from burnish.core.device import Device
from burnish.core.plan import Kernel, Launch
from burnish.core.rounding import rounding_as_on

_LABELS = {Plain: "reduce", Extreme: "extreme", Welford: "moments", OnlineSoftmax: "softmax"}


def launch_of(program: Program, device: Device) -> Launch:
    nest, schedule, name = program.nest, program.schedule, _name(program)
    if device.kind == "cuda":
        program = program if isinstance(program, InRegisters) else without_discarded_tiles(program)
        source = rounding_as_on(device, _triton(program, name))
        if device.is_amd:  # its libdevice has the same function under another name
            source = source.replace("libdevice.rint(", "libdevice.nearbyint(")
        kernel = Kernel(name, "triton", source, schedule.warps, schedule.stages, registers=schedule.registers)
    else:
        kernel = Kernel(name, "cpp", _cpp(program, name, device))
    return Launch(
        kernel,
        reads=(*(buffer.name for buffer in nest.reads), *nest.bases),
        writes=tuple(buffer.name for buffer in nest.writes),
        sizes=tuple(variable.symbol.name for variable in variables(program)),
        grid=schedule.resident or program.number.extent.size,
        zeroed=tuple(buffer.name for buffer in _zeroed(program)),
        resumed=tuple((buffer.name, buffer.base) for buffer in nest.writes if buffer.base),
    )


def _name(program: Program) -> str:
    if isinstance(program, InMemory | InRegisters):
        return "recurrence_kernel"
    labels = ("scan" if isinstance(r, Scan) else _LABELS.get(type(r.reducer), "matmul") for r in program.nest.reduces)
    return f"{'_'.join(dict.fromkeys(labels)) or 'elementwise'}_kernel"


def _triton(program: Program, name: str) -> str:
    if isinstance(program, InRegisters):
        return triton_recurrence.emit(program, name)
    if isinstance(program, Row):
        return triton_abreast.emit(program, name)
    return triton_meeting.emit(program, name) if isinstance(program, Meeting) else triton.emit(program, name)


def _cpp(program: Program, name: str, device: Device) -> str:
    if isinstance(program, InMemory):
        return cpp_recurrence.emit(program, name, device)
    return cpp.emit(program, name, device)


def _zeroed(program: Program) -> list[Buffer]:
    """What it adds to, and what it waits on."""
    awaited = program.awaited.values() if isinstance(program, InRegisters) else ()
    accesses = [*(store for store in program.nest.stores if store.accumulate), *awaited]
    return list(dict.fromkeys(access.buffer for access in accesses))
