"""Whether two matmuls, and all that lies between them, make one kernel. Attention is the best known such chain.

No pattern is looked for. The two are lowered and fused like anything else, and the result is looked at.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from burnish.compiler.fuse import fuse
from burnish.compiler.ir.nest import Nest, volume
from burnish.compiler.keyed import Keyed
from burnish.compiler.lower import Lowering, Unsupported, lower
from burnish.compiler.lower.recipe import Recipe
from burnish.compiler.lower.site import Tensor
from burnish.compiler.schedule import model_of
from burnish.compiler.schedule.gpu_chain import WARPGROUP_ROWS
from burnish.compiler.schedule.tiling import WIDEST_LINK
from burnish.core.device import Device
from burnish.core.plan import Call, Plan
from burnish.core.precision import Precision
from burnish.core.problem import Problem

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
    return _chain(Keyed(plan.key, plan), device, Precision()) is not None


def is_cramped(plan: Plan, problem: Problem) -> bool:
    """Whether it is a chain of many rows whose tile has no room for a warp group's. Two kernels are then quicker."""
    chain = _chain(Keyed(plan.key, plan), problem.device, problem.precision) if problem.device.kind == "cuda" else None
    if chain is None or volume(chain.matmuls[0].rows).typical < WARPGROUP_ROWS:
        return False
    return model_of(problem.device).default(chain).rows < WARPGROUP_ROWS


@lru_cache(256)
def _chain(question: Keyed[Plan], device: Device, precision: Precision) -> Nest | None:
    plan, lowering = question.value, Lowering(device, precision, recipe=CHAINED)
    try:
        nests = lower(plan, lowering)
    except Unsupported:
        return None
    if len(lowering.matmuls) != 2 or not is_narrow(lowering.matmuls):
        return None
    kernels = fuse(nests, plan.outputs, lowering.apart, model_of(device)).kernels
    return next((one for one in kernels if one.inner and volume(one.matmuls[0].columns).high <= WIDEST_LINK), None)
