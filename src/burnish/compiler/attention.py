"""Float32 attention with wide heads, spelled as two matmuls and a softmax. It races PyTorch's fused kernel.

That kernel is slow in float32, and beside wide heads the scores that it avoids storing are few.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from burnish.compiler.rewrite.graph import Graph, Value, kind_of
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem

NARROWEST_HEAD = 256
MOST_KEYS = 4  # times the head's width


def has_spelling(call: Call, plan: Plan, used: Collection[str]) -> bool:
    if kind_of(call) != "_scaled_dot_product_efficient_attention" or plan.symbols or call.draws:
        return False
    _, _, _, bias, _, _, is_causal = (*call.args, None, None)[:7]
    if bias is not None or is_causal or call.kwargs.keys() - {"scale"} or any(name in used for name in call.writes[1:]):
        return False
    specs = [plan.specs[argument.name] for argument in call.args[:3]]
    keys, head = map(int, specs[1].shape[-2:])
    is_plain = all(s.dtype == torch.float32 and s.shape[:2] == specs[0].shape[:2] and 0 not in s.shape for s in specs)
    return is_plain and head >= NARROWEST_HEAD and keys <= MOST_KEYS * head


def spelled(problem: Problem) -> Plan | None:
    """For a region that is such attention and nothing else."""
    plan = problem.reference
    if not any(isinstance(call, Call) and has_spelling(call, plan, plan.outputs) for call in plan.steps):
        return None
    graph = Graph(problem)
    (result,) = graph.outputs
    given = result.arguments
    query, key, value = (_batched(given[name]) for name in ("query", "key", "value"))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = query.then("bmm.default", key.permuted((0, 2, 1))) * scale
    peak = scores.then("amax.default", (-1,), True)
    shift = peak.then("masked_fill.Scalar", peak.then("eq.Scalar", -math.inf), 0.0)  # such a row gives zeros
    weights = scores.then("sub.Tensor", shift).then("exp.default")
    total = weights.then("sum.dim_IntList", (-1,), True).then("clamp_min.default", 1.0)
    graph.outputs = (weights.then("bmm.default", value).then("div.Tensor", total).reshaped(result.shape),)
    return graph.to_plan()


def _batched(x: Value) -> Value:
    return x.reshaped((x.shape[0] * x.shape[1], *x.shape[2:]))
