"""What the runtime needs to know of PyTorch's operators: how best to call one, and what its results may share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from burnish.core.plan import Call, Plan, Ref, map_refs
from burnish.core.source import malformed
from burnish.runtime import internals

# Python's bindings parse their arguments several times faster than `torch.ops`. These take the schema's arguments.
# `reshape` stands for `view`, so that a result whose strides were mispredicted costs a copy and not an error.
_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten.view.default": torch.Tensor.reshape,
    "aten._unsafe_view.default": torch.Tensor.reshape,
    "aten.expand.default": torch.Tensor.expand,
    "aten.permute.default": torch.permute,
    "aten.transpose.int": torch.transpose,
    "aten.t.default": torch.t,
    "aten.select.int": torch.select,
    "aten.squeeze.dim": torch.squeeze,
    "aten.unsqueeze.default": torch.unsqueeze,
    "aten.as_strided.default": torch.as_strided,
    "aten.split_with_sizes.default": torch.split_with_sizes,
    "aten.clone.default": torch.clone,
    "aten.copy_.default": torch.Tensor.copy_,
    "aten.cat.default": torch.cat,
    "aten.mm.default": torch.mm,
    "aten.bmm.default": torch.bmm,
    "aten.addmm.default": torch.addmm,
    "aten.baddbmm.default": torch.baddbmm,
    "aten.linear.default": torch.nn.functional.linear,
    "aten.convolution.default": torch.convolution,
    "aten.embedding.default": torch.embedding,
    "aten.native_layer_norm.default": torch.native_layer_norm,
    "aten.scaled_dot_product_attention.default": torch.nn.functional.scaled_dot_product_attention,
    "aten.add.Tensor": torch.add,
    "aten.sub.Tensor": torch.sub,
    "aten.mul.Tensor": torch.mul,
    "aten.div.Tensor": torch.div,
}

# Given `out`, these bindings run the very same kernels. Most other operators would write elsewhere first, and copy.
_TAKE_OUT = {f"aten.{name}.default" for name in ("mm", "bmm", "addmm", "baddbmm")}
_TAKE_OUT |= {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}

# These may return an argument or a view of it, and neither their schemas nor their tags say so.
_SILENT_ALIASES = ("aten.unsafe_", "aten.type_as.", "aten.einsum.", "aten.broadcast_tensors.", "aten.meshgrid.")


def check(call: Call) -> None:
    try:
        known = isinstance(call.operator, internals.OpOverload)
    except (AttributeError, RuntimeError):
        known = False
    if not known:
        raise malformed(f"PyTorch has no operator {call.op!r} (if it is a custom one, import its library first)")


def function(call: Call) -> Callable[..., Any]:
    """The quickest way to make the call."""
    return _BINDINGS.get(call.op) or internals.native(call.operator)


def bound(call: Call) -> list[tuple[torch.Argument, Any]]:
    """The arguments that were given, each with its entry in the schema."""
    parameters = internals.schema(call.operator).arguments
    keywords = [(parameter, call.kwargs[parameter.name]) for parameter in parameters if parameter.name in call.kwargs]
    return [*zip(parameters, call.args, strict=False), *keywords]


def mutated(call: Call) -> list[str]:
    found: list[Ref] = []
    for parameter, value in bound(call):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            map_refs(value, found.append)
    return [ref.name for ref in found]


def is_builtin(call: Call) -> bool:
    return call.op.startswith(("aten.", "prims."))


def is_empty(call: Call) -> bool:
    """Whether it only allocates."""
    return call.op.startswith(("aten.empty", "aten.new_empty"))


def aliased(call: Call) -> tuple[str, ...]:
    """The arguments whose memory a result may share."""
    if call.is_view:
        return call.reads[:1]
    unsure = torch.Tag.maybe_aliasing_or_mutating in call.operator.tags or call.op.startswith(_SILENT_ALIASES)
    return call.reads if unsure or not is_builtin(call) else tuple(mutated(call))


def borrows(call: Call) -> bool:
    """Whether it is certain to keep nothing of its arguments, beyond what `aliased` tells."""
    return is_builtin(call) and (call.is_view or not internals.is_composite(call.operator))


def takes_views(call: Call) -> bool:
    """Whether its arguments may be parts of a larger block, which is then used for something else."""
    # `as_strided` counts its offset from the start of the storage, which would be the block's.
    # `copy`, `slice_scatter` and their like clone the whole storage.
    return borrows(call) and not any(mark in call.op for mark in ("as_strided", "_scatter.", "aten.copy."))


def takes_out(call: Call) -> bool:
    """Whether its `function` can be told where to write, at no cost."""
    return call.op in _TAKE_OUT


def sources(plan: Plan, names: Iterable[str]) -> set[str]:
    """These values, and all that they may be views of."""
    found = set(names)
    for step in reversed(plan.steps):
        if isinstance(step, Call) and found.intersection(step.writes):
            found.update(aliased(step))
    return found
