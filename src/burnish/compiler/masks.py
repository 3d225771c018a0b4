"""Drops attention's mask where it is known to hide nothing, or only the future.

A model often looks at its mask to see that, and does not look while it is traced.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.core.plan import Call, Plan, Ref, map_refs

LARGEST = 1 << 26  # elements of a value that is worked out here

_CUDNN = "aten._scaled_dot_product_cudnn_attention.default"
_CUDNN_HIDDEN = -65504.0  # what some releases of PyTorch give it for False
_MASKS = {
    _CUDNN: "attn_bias",
    "aten._scaled_dot_product_efficient_attention.default": "attn_bias",
    "aten._scaled_dot_product_flash_attention_for_cpu.default": "attn_mask",
}


def without_known_masks(plan: Plan) -> Plan:
    makers = {name: place for place, step in enumerate(plan.steps) for name in step.writes}
    constant = cache(partial(_constant, plan, makers))

    def simplified(call: Call) -> Call:
        names = [argument.name for argument in call.operator._schema.arguments][: len(call.args)]
        given = dict(zip(names, call.args, strict=True)) | call.kwargs
        mask = given.get(_MASKS[call.op])
        if not isinstance(mask, Ref) or (bias := constant(mask.name)) is None:
            return call
        if bias.any():
            queries, keys = (plan.specs[given[name].name].shape[-2] for name in ("query", "key"))
            if bias.shape[-2:] != (queries, keys) or queries != keys or not _is_causal(bias, call.op == _CUDNN):
                return call
            given["is_causal"] = True
        given[_MASKS[call.op]] = None
        return replace(call, args=tuple(given.pop(name) for name in names), kwargs=given)

    steps = tuple(simplified(step) if isinstance(step, Call) and step.op in _MASKS else step for step in plan.steps)
    return plan if steps == plan.steps else replace(plan, steps=steps).pruned()


def _is_causal(bias: torch.Tensor, is_for_cudnn: bool) -> bool:
    hidden = (-math.inf, _CUDNN_HIDDEN) if is_for_cudnn else (-math.inf,)
    return any(bool((bias == bias.new_full(bias.shape[-2:], each).triu(1)).all()) for each in hidden)


def _constant(plan: Plan, makers: Mapping[str, int], name: str) -> torch.Tensor | None:
    """A value that depends on no input and no size, worked out on the CPU."""
    calls: dict[int, Call] = {}
    wanted = [name]
    while wanted:
        if (place := makers.get(wanted.pop())) is None or not isinstance(call := plan.steps[place], Call):
            return None
        if place not in calls:
            calls[place] = call
            wanted += call.reads
    if not all(_is_foldable(call, plan) for call in calls.values()):
        return None
    values: dict[str, Any] = {}
    for _, call in sorted(calls.items()):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (call.args, call.kwargs))
        args, kwargs = map_refs((args, kwargs), lambda ref: values[ref.name])
        try:
            values.update(zip(call.writes, tree_leaves(call.operator(*args, **kwargs)), strict=True))
        except RuntimeError:  # the operator has no kernel for a CPU
            return None
    return values[name]


def _is_foldable(call: Call, plan: Plan) -> bool:
    if not call.op.startswith("aten.") or call.has_effects or {*call.writes} - plan.specs.keys():
        return False
    shapes: list[Any] = [plan.specs[name].shape for name in call.writes]
    return all(all(isinstance(size, int) for size in shape) and math.prod(shape) <= LARGEST for shape in shapes)
