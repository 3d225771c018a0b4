"""A GPU operator may take a number in a CPU tensor, which no kernel can read. One made of constants is made twice."""

from __future__ import annotations

from dataclasses import replace

import torch

from burnish.compiler.ir.values import COMPUTED_AS
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, Step

_FILLS = ("aten.full.default", "aten.scalar_tensor.default", "aten.zeros.default", "aten.ones.default")


def with_scalars_on(device: Device, plan: Plan) -> Plan:
    """The plan in which elementwise calls on the device read twins of constant CPU scalars, made on that device."""
    twins: dict[str, str] = {}
    made: list[Step] = []
    steps: list[Step] = []
    specs = dict(plan.specs)
    for call in plan.steps:
        if device.kind == "cuda" and isinstance(call, Call) and _is_elementwise(call, plan):
            result = specs[name := call.writes[0]]
            if result.device == "cpu" and not result.shape and all(read in twins for read in call.reads):
                twins[name] = f"{name}_twin"
                specs[twins[name]] = replace(result, device=str(device))
                place = {"device": torch.device(str(device))} if call.op in _FILLS else {}
                twin = call.renamed(twins.__getitem__)
                made.append(replace(twin, kwargs=twin.kwargs | place))
            elif result.device == str(device) and not _would_round(call, plan, twins):
                call = call.renamed(lambda name: twins.get(name, name))
        steps.append(call)
    # They come first, so that a reader joins the region of its other operands.
    return replace(plan, steps=(*made, *steps), specs=specs).pruned() if made else plan


def _is_elementwise(call: Call, plan: Plan) -> bool:
    typed = all(name in plan.specs and plan.specs[name].dtype in COMPUTED_AS for name in call.reads + call.writes)
    is_known = call.op in _FILLS or torch.Tag.pointwise in call.operator.tags
    return typed and is_known and len(call.writes) == 1 and not call.has_effects


def _would_round(call: Call, plan: Plan, twins: dict[str, str]) -> bool:
    """Beside 16-bit floats, PyTorch keeps a CPU scalar in float32, but rounds one that is on the device."""
    narrow = {plan.specs[name].dtype for name in call.reads} & {torch.float16, torch.bfloat16}
    return any({plan.specs[name].dtype} != narrow for name in call.reads if narrow and name in twins)
