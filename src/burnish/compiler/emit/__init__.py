"""From a tile program to a launch of a kernel."""

from __future__ import annotations

from burnish.compiler.emit import cpp, triton, triton_meeting
from burnish.compiler.emit.writer import variables
from burnish.compiler.ir.reducers import Extreme, OnlineSoftmax, Plain, Welford
from burnish.compiler.ir.values import Scan
from burnish.compiler.meeting import Meeting
from burnish.compiler.skipping import without_discarded_tiles
from burnish.compiler.tiles import Program
from burnish.core.device import Device
from burnish.core.plan import Kernel, Launch

_LABELS = {Plain: "reduce", Extreme: "extreme", Welford: "moments", OnlineSoftmax: "softmax"}


def launch_of(program: Program, device: Device) -> Launch:
    nest, schedule = program.nest, program.schedule
    labels = ("scan" if isinstance(r, Scan) else _LABELS.get(type(r.reducer), "matmul") for r in nest.reduces)
    name = "_".join(dict.fromkeys(labels)) or "elementwise"
    name += "_kernel"
    if device.kind == "cuda":
        program = without_discarded_tiles(program)
        source = triton_meeting.emit(program, name) if isinstance(program, Meeting) else triton.emit(program, name)
        kernel = Kernel(name, "triton", source, schedule.warps, schedule.stages, registers=schedule.registers)
    else:
        kernel = Kernel(name, "cpp", cpp.emit(program, name, device))
    return Launch(
        kernel,
        reads=tuple(buffer.name for buffer in nest.reads),
        writes=tuple(buffer.name for buffer in nest.writes),
        sizes=tuple(variable.symbol.name for variable in variables(program)),
        grid=schedule.resident or program.number.extent.size,
        zeroed=tuple(store.buffer.name for store in nest.stores if store.accumulate),
    )
