"""Lets attention read no more of its mask than it must.

A model often looks at its mask to see whether it hides nothing, or only the future, and does not look while it is
traced. And a mask of padding is commonly written out for every query.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, lru_cache
from typing import Literal

import torch

from burnish.compiler.keyed import Keyed
from burnish.compiler.known import constant, uniform_dimensions, value_of
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, Ref, Step

_CUDNN_HIDDEN = -65504.0  # what some releases of PyTorch give it for False
_MASKS = {
    "aten._scaled_dot_product_cudnn_attention.default": "attn_bias",
    "aten._scaled_dot_product_efficient_attention.default": "attn_bias",
    "aten._scaled_dot_product_flash_attention_for_cpu.default": "attn_mask",
}
_MASKS |= {op.replace(".default", "_backward.default"): label for op, label in _MASKS.items()}


def with_least_masks(plan: Plan, device: Device) -> Plan:
    specs, steps = dict(plan.specs), list[Step]()

    @cache
    def narrowed(name: str) -> str:
        """A view that repeats the first of its equal parts. The kernels want its keys side by side."""
        whole = specs[name]
        dims = [dim for dim in uniform_dimensions(plan, name, device) if dim < len(whole.shape) - 1]
        for dim in dims:
            spec, part = specs[name], f"{name}_{dim}_first"
            specs[part] = replace(spec, shape=(*spec.shape[:dim], 1, *spec.shape[dim + 1 :]))
            steps.append(Call("aten.slice.Tensor", (Ref(name), dim, 0, 1), {}, (part,)))
            name = part
        if not dims:
            return name
        sizes = tuple(size if isinstance(size, int) else Ref(size) for size in whole.shape)
        strides = tuple(0 if dim in dims else stride for dim, stride in enumerate(whole.strides))
        specs[repeated := f"{name}_repeated"] = replace(whole, strides=strides)
        steps.append(Call("aten.expand.default", (Ref(name), sizes), {}, (repeated,)))
        return repeated

    def simplified(call: Call) -> Call:
        given = call.given
        if not isinstance(mask := given.get(label := _MASKS[call.op]), Ref) or mask.name not in specs:
            return call
        lengths = tuple(specs[given[name].name].shape[-2] for name in ("query", "key"))
        maker = constant(plan, mask.name)
        hidden = _hidden_by(Keyed(maker.key, maker), "cudnn" in call.op) if maker else None
        if hidden == "nothing":
            return call.with_arguments(**{label: None})
        if hidden == "future" and specs[mask.name].shape[-2:] == lengths:
            return call.with_arguments(**{label: None}, is_causal=True)
        # A backward pass may have to give the mask a gradient.
        return call if "backward" in call.op else call.with_arguments(**{label: Ref(narrowed(mask.name))})

    for step in plan.steps:
        steps.append(simplified(step) if isinstance(step, Call) and step.op in _MASKS else step)
    return plan if tuple(steps) == plan.steps else replace(plan, steps=tuple(steps), specs=specs).pruned()


@lru_cache(64)
def _hidden_by(maker: Keyed[Plan], is_for_cudnn: bool) -> Literal["nothing", "future"] | None:
    """Each layer makes the mask anew, and it may be large, so only the answer is kept."""
    if (bias := value_of(maker.value)) is None:
        return None
    if not bias.any():
        return "nothing"
    return "future" if bias.ndim > 1 and _is_causal(bias, is_for_cudnn) else None


def _is_causal(bias: torch.Tensor, is_for_cudnn: bool) -> bool:
    hidden = (-math.inf, _CUDNN_HIDDEN) if is_for_cudnn else (-math.inf,)
    triangles = (bias.new_full(bias.shape[-2:], each).triu(1) for each in hidden)
    return bias.shape[-2] == bias.shape[-1] and any(bool((bias == triangle).all()) for triangle in triangles)
