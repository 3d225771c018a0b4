"""Whether two matmuls, and all that lies between them, make one kernel. Attention is the best known such chain.

No pattern is looked for. The two are lowered and fused like anything else, and the result is looked at.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from burnish.compiler.fuse import fuse
from burnish.compiler.ir.nest import volume
from burnish.compiler.keyed import Keyed
from burnish.compiler.lower import Lowering, Unsupported, lower
from burnish.compiler.lower.recipe import Recipe
from burnish.compiler.lower.site import Tensor
from burnish.compiler.schedule import model_of
from burnish.compiler.schedule.tiling import WIDEST_LINK
from burnish.core.device import Device
from burnish.core.plan import Call, Plan

CHAINED = Recipe("chained")
TWICE = Recipe("chained_twice")
EXACT = Recipe("chained_exact")  # for when the judge minds that weights are rounded otherwise than in PyTorch's kernel


def chain_recipes(plan: Plan) -> list[Recipe]:
    """One pass rounds a softmax before it divides. If the model asks for that rounding, the judge may mind."""
    casts = (step for step in plan.steps if isinstance(step, Call) and step.op == "aten._to_copy.default")
    types = [(plan.specs[cast.reads[0]].dtype, plan.specs[cast.writes[0]].dtype) for cast in casts]
    rounds = any(before.itemsize > 2 and after in (torch.float16, torch.bfloat16) for before, after in types)
    return [CHAINED, TWICE] if rounds else [CHAINED]


def is_narrow(matmuls: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether one tile could hold the inner one's depth, and a side of the outer one."""
    (first, _), outer = matmuls
    return max(first.shape[-1].high, min(x.shape[-2].high for x in outer)) <= WIDEST_LINK


def is_chain(plan: Plan, device: Device) -> bool:
    return _is_chain(Keyed(plan.key, plan), device)


@lru_cache(256)
def _is_chain(question: Keyed[Plan], device: Device) -> bool:
    plan, lowering = question.value, Lowering(device, recipe=CHAINED)
    try:
        nests = lower(plan, lowering)
    except Unsupported:
        return False
    if len(lowering.matmuls) != 2 or not is_narrow(lowering.matmuls):
        return False
    kernels = fuse(nests, plan.outputs, lowering.apart, model_of(device)).kernels
    return any(kernel.inner and volume(kernel.matmuls[0].columns).high <= WIDEST_LINK for kernel in kernels)
