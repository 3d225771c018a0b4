"""What the judge needs to know about PyTorch's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from burnish.judge import internals
from burnish.judge.internals import OpOverload

Arguments = dict[str, Any]
Draws = tuple[tuple[torch.Generator, Tensor], ...]
T = TypeVar("T")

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

RECURRENT = {"_cudnn_rnn", "mkldnn_rnn_layer"}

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
    *("threshold_backward", "hardtanh_backward", "slice_backward", "select_backward"),
}

_UNTAGGED_POINTWISE = {
    *("_to_copy", "floor_divide", "rsub", "masked_fill", "gelu", "mish", "elu", "celu", "leaky_relu", "softplus"),
    *("hardswish", "hardsigmoid", "hardtanh", "threshold", "zeros_like", "ones_like", "full_like"),
    *("elu_backward", "leaky_relu_backward", "softplus_backward", "mish_backward"),
    *("hardswish_backward", "hardsigmoid_backward", "hardtanh_backward"),
}


@cache
def name(op: OpOverload) -> str:
    """Such as "add", for every overload and for the form that works in place."""
    short = op.overloadpacket.__name__.removesuffix("_")
    return short if op.namespace == "aten" else f"{op.namespace}::{short}"


@cache
def is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or name(op) in ("_unsafe_view", "unsafe_split")


@cache
def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or name(op) in _UNTAGGED_POINTWISE


@cache
def is_backward(op: OpOverload) -> bool:
    return op.namespace == "aten" and "_backward" in name(op)


def has_products(op: OpOverload) -> bool:
    forward = name(op).removesuffix("_backward")
    return forward in PRODUCTS or forward in RECURRENT or "attention" in forward or "encoder_layer" in forward


def is_recurrences_backward(op: OpOverload) -> bool:
    """These read bytes that their forward pass saved, which have no float64 shadow."""
    return is_backward(op) and name(op).removesuffix("_backward") in RECURRENT


def is_fused_attention(op: OpOverload) -> bool:
    return name(op).startswith("_scaled_dot_product")


def leaves_ties_open(op: OpOverload, arguments: Arguments) -> bool:
    """Whether PyTorch does not say which of equal values comes first."""
    is_ranking = name(op) == "topk" or (name(op) == "sort" and not arguments.get("stable"))
    return is_ranking and arguments["self"].ndim > 0 and not written(op, arguments)


def is_factory(op: OpOverload) -> bool:
    """Whether it takes no more than a shape, a dtype or a device from its operand."""
    return name(op).startswith("new_") or name(op).endswith("_like")


def is_random(op: OpOverload, arguments: Arguments) -> bool:
    draws_for_dropout_only = "attention" in name(op) or "rnn" in name(op)
    drops = arguments.get("dropout_p") or (arguments.get("dropout") and arguments.get("train", True))
    if draws_for_dropout_only and not drops:
        return False
    return torch.Tag.nondeterministic_seeded in op.tags or (draws_for_dropout_only and is_backward(op))


def draws(op: OpOverload, arguments: Arguments) -> Draws:
    """The generators that it may draw from, as they are now."""
    if torch.Tag.nondeterministic_seeded not in op.tags and op.namespace == "aten":
        return ()
    devices = {*(tensor.device for tensor in tensors(arguments)), *found(torch.device, arguments)}
    cards = {
        torch.cuda.current_device() if each.index is None else each.index for each in devices if each.type == "cuda"
    }
    generators = [
        arguments.get("generator") or torch.default_generator,
        *(torch.cuda.default_generators[at] for at in cards),
    ]
    return tuple((generator, generator.get_state()) for generator in generators)


@contextmanager
def generators_at(states: Draws) -> Iterator[None]:
    """Afterwards they are as they were before."""
    before = [(generator, generator.get_state()) for generator, _ in states]
    try:
        for generator, state in states:
            generator.set_state(state)
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


def written(op: OpOverload, arguments: Arguments) -> list[str]:
    """The arguments whose values it changes. Batch norm's schemas cannot be trusted on its running statistics."""
    if is_view(op):
        return []
    keys, statistics = list(internals.declared_writes(op)), ["running_mean", "running_var"]
    if "batch_norm" in name(op):
        updates = arguments.get("training") and not name(op).endswith("_functional")
        keys = [key for key in keys if key not in statistics] + (statistics if updates else [])
    return [key for key in keys if arguments.get(key) is not None]


def reduced_dims(arguments: Arguments, rank: int) -> list[int]:
    dims = arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def tensors(tree: Any) -> list[Tensor]:
    return found(Tensor, tree)


def found(kind: type[T], tree: Any) -> list[T]:
    """In an operator's arguments or results. This and `mapped` run for every operator, so pytrees are too slow."""
    if isinstance(tree, dict | list | tuple):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in found(kind, item)]
    return [tree] if isinstance(tree, kind) else []


def mapped(kind: type[T], change: Callable[[T], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(kind, change, item) for key, item in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        return [mapped(kind, change, item) for item in tree]
    return change(tree) if isinstance(tree, kind) else tree


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than strides over memory."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def working(dtype: torch.dtype) -> torch.dtype:
    """The type in which kernels compute values of this one."""
    return torch.float64 if dtype.to_real() == torch.float64 else torch.float32


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def whole_storage(tensor: Tensor) -> Tensor:
    """All the memory that a tensor is a view of, as a vector."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast, so that it can be written to."""
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
