"""What the judge needs to know about PyTorch's operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from burnish.judge import internals
from burnish.judge.internals import OpOverload

Arguments = dict[str, Any]

# Sums of products, with the names of their two factors.
PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "addmm": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
    "baddbmm": ("batch1", "batch2"),
    "convolution": ("input", "weight"),
}

# They take `dim` and `keepdim`.
REDUCTIONS = {
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm"),
}

# They move or choose values, and round nothing.
EXACT = {
    *("clone", "cat", "stack", "flip", "repeat", "embedding", "index", "index_select", "gather", "tril", "triu"),
    *("where", "relu", "abs", "neg", "maximum", "minimum", "amax", "amin", "max", "min", "argmax", "argmin"),
    *("sort", "topk", "max_pool2d_with_indices", "max_pool3d_with_indices"),
}

_UNTAGGED_POINTWISE = {
    *("_to_copy", "floor_divide", "rsub", "masked_fill", "gelu", "mish", "elu", "celu", "leaky_relu", "softplus"),
    *("hardswish", "hardsigmoid", "hardtanh", "threshold", "zeros_like", "ones_like", "full_like"),
}


def name(op: OpOverload) -> str:
    """Such as "add", for every overload and for the form that works in place."""
    short = op.overloadpacket.__name__.removesuffix("_")
    return short if op.namespace == "aten" else f"{op.namespace}::{short}"


def is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or name(op) in ("_unsafe_view", "unsafe_split")


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or name(op) in _UNTAGGED_POINTWISE


def is_factory(op: OpOverload) -> bool:
    """Whether it takes no more than a shape, a dtype or a device from its operand."""
    return name(op).startswith("new_") or name(op).endswith("_like")


def is_random(op: OpOverload, arguments: Arguments) -> bool:
    draws_for_dropout_only = "attention" in name(op) or "rnn" in name(op)
    if draws_for_dropout_only and not (arguments.get("dropout_p") or arguments.get("dropout")):
        return False
    return torch.Tag.nondeterministic_seeded in op.tags


def written(op: OpOverload, arguments: Arguments) -> list[str]:
    """The arguments whose values it changes. Batch norm's schemas cannot be trusted on its running statistics."""
    if is_view(op):
        return []
    keys, statistics = internals.declared_writes(op), ["running_mean", "running_var"]
    if "batch_norm" in name(op):
        updates = arguments.get("training") and not name(op).endswith("_functional")
        keys = [key for key in keys if key not in statistics] + (statistics if updates else [])
    return [key for key in keys if arguments.get(key) is not None]


def reduced_dims(arguments: Arguments, rank: int) -> list[int]:
    dims = arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than strides over memory."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def whole_storage(tensor: Tensor) -> Tensor:
    """All the memory that a tensor is a view of, as a vector."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast, so that it can be written to."""
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
