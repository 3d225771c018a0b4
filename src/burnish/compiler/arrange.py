"""The choices that reach across regions. They are made on the whole graph, before it is cut."""

from __future__ import annotations

from burnish.compiler.layout import with_layouts
from burnish.compiler.projections import with_merged_projections
from burnish.compiler.repeats import without_repeats
from burnish.core.device import Device
from burnish.core.plan import Call, Plan


def arranged(plan: Plan, device: Device, frozen: bool = False, rewrites: bool = True) -> Plan:
    """A plan of PyTorch calls with the same inputs and results, whose other values may lie otherwise in memory."""
    plan = plan.pruned()
    if any(isinstance(call, Call) and _minds_memory(call, plan) for call in plan.steps):
        return plan
    plan = with_layouts(without_repeats(plan))
    # A CPU gains nothing from fewer and larger matmuls.
    return with_merged_projections(plan) if frozen and rewrites and device.kind == "cuda" else plan


def _minds_memory(call: Call, plan: Plan) -> bool:
    """Whether it addresses a storage, or writes in place anywhere but onto an input at the end."""
    is_closing = call.op == "aten.copy_.default" and call.reads[0] in plan.inputs
    return "as_strided" in call.op or (call.operator._schema.is_mutable and not is_closing)
