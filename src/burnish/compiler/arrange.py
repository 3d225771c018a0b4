"""The choices that reach across regions. They are made on the whole graph, before it is cut."""

from __future__ import annotations

from burnish.compiler.copies import without_needless_copies
from burnish.compiler.layout import with_channels_last, with_streams_in_rows
from burnish.compiler.masks import with_least_masks
from burnish.compiler.picking import with_picks_first
from burnish.compiler.projections import with_merged_projections
from burnish.compiler.recurrent_loops import rolled
from burnish.compiler.repeats import with_short_joins, without_repeats
from burnish.compiler.sorts import with_short_sorts
from burnish.core.device import Device
from burnish.core.plan import Call, Plan


def arranged(plan: Plan, device: Device, frozen: bool = False, rewrites: bool = True) -> Plan:
    """A plan of PyTorch calls with the same inputs and results, whose other values may lie otherwise in memory."""
    plan = plan.pruned()
    if minds_memory(plan):
        return plan
    plan = without_needless_copies(with_least_masks(plan, device))
    plan = with_picks_first(plan) if rewrites else plan
    plan = with_short_sorts(plan) if rewrites and device.kind == "cuda" else plan
    # Both make a loop's first turn unlike the others, and it gains far more from being rolled.
    tidied = with_streams_in_rows(without_repeats(plan))
    plan = plan if tidied is not plan and rewrites and any(rolled(plan, device)) else tidied
    plan = with_channels_last(with_short_joins(plan))
    # A CPU gains nothing from fewer and larger matmuls.
    return with_merged_projections(plan) if frozen and rewrites and device.kind == "cuda" else plan


def minds_memory(plan: Plan) -> bool:
    """Then none of its values may lie otherwise."""
    return any(isinstance(call, Call) and _minds_memory(call, plan) for call in plan.steps)


def _minds_memory(call: Call, plan: Plan) -> bool:
    """Whether it addresses a storage, or writes in place anywhere but onto an input at the end."""
    is_closing = call.op == "aten.copy_.default" and call.reads[0] in plan.inputs
    return "as_strided" in call.op or (call.operator._schema.is_mutable and not is_closing)
