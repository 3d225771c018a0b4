"""Moves the backward of a chunked product into the forward pass, so that the product is not computed twice.

The gradient of a loss is one number, and the backward pass is linear in it. So each chunk can go back at once, as if
that number were one, and what it leaves is scaled when the true one arrives.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.training.chunks import Chunking, Inseparable
from burnish.core.joint import Joint, following
from burnish.core.plan import Call, Plan, Ref

# Linear in any one of these arguments, while the others stay.
_LINEAR: dict[str, tuple[int, ...]] = dict.fromkeys(("mul", "mm"), (0, 1))
_LINEAR |= dict.fromkeys(
    ("div", "neg", "sum", "clone", "zeros_like", "_to_copy", "slice_backward", "tanh_backward"), (0,)
)
_LINEAR |= dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), (0,))
# Linear in all of these together.
_ADDITIVE = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "masked_fill": (0, 2), "scatter_add": (0, 3)}
# Float16 is left out: it needs the scale that a loss is given, or its gradients underflow.
_WIDE_IN_RANGE = (torch.float32, torch.bfloat16, torch.float64)


def run_ahead(joint: Joint, product: str) -> tuple[Joint, list[str]]:
    """With the values that the forward pass must then compute and save. There are none if it cannot be done."""
    plan, tangents = joint.plan, list(joint.tangents.values())
    if len(tangents) != 1 or plan.specs[tangents[0]].shape:
        return joint, []
    try:
        chunked = {call.writes for call in Chunking(plan, product).calls}
    except Inseparable:
        return joint, []
    backward = following(plan, tangents)
    scaled = {name for writes in chunked for name in writes if name in backward}
    moved = [step for step in plan.between(plan.inputs, scaled).steps if not backward.isdisjoint(step.writes)]
    if not moved or not all(isinstance(call, Call) and _is_linear(call, backward, plan) for call in moved):
        return joint, []
    tangent, names = tangents[0], {name: f"{name}_for_{product}" for name in backward}
    place = {"dtype": plan.specs[tangent].dtype, "device": torch.device(plan.specs[tangent].device)}
    steps = [Call("aten.full.default", ((), 1.0), place, (names[tangent],))]
    writes = {step.writes for step in moved}
    for call in (step for step in plan.steps if isinstance(step, Call)):
        steps += [call.renamed(lambda name: names.get(name, name))] * (call.writes in writes)
        if not call.is_view and scaled.intersection(call.writes):
            call = Call("aten.mul.Tensor", (Ref(names[call.writes[0]]), Ref(tangent)), {}, call.writes, call.origin)
        steps.append(call)
    specs = {**plan.specs, **{new: plan.specs[old] for old, new in names.items() if old in plan.specs}}
    plan = replace(plan, steps=tuple(steps), specs=specs).pruned()
    scalings = [step for step in plan.steps if scaled.intersection(step.writes) and tangent in step.reads]
    return replace(joint, plan=plan), [
        names[step.writes[0]] for step in scalings if names[step.writes[0]] in step.reads
    ]


def _is_linear(call: Call, backward: Collection[str], plan: Plan) -> bool:
    if any(name not in plan.specs or plan.specs[name].dtype not in _WIDE_IN_RANGE for name in call.writes):
        return False
    kind = kind_of(call)
    places = [at for at, argument in enumerate(call.args) if isinstance(argument, Ref) and argument.name in backward]
    if kind in _ADDITIVE:
        terms = _ADDITIVE[kind]
        return set(places) <= set(terms) and all(at in places or _is_zero(call.args[at], plan) for at in terms)
    if call.is_view:
        return True
    return len(places) == 1 and places[0] in _LINEAR.get(kind, ()) and "rounding_mode" not in call.kwargs


def _is_zero(argument: Any, plan: Plan) -> bool:
    if not isinstance(argument, Ref):
        return argument == 0
    call = plan.steps[plan.places[argument.name]] if argument.name in plan.places else None
    if not isinstance(call, Call):
        return False
    kind = kind_of(call)
    return kind == "zeros" or (kind in ("scalar_tensor", "full") and call.args[-1] == 0)
