"""Slices of tensors, and which slices of its operands each operator computes them from."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.judge import operators
from burnish.judge.trace import Step, Value


class Span(NamedTuple):
    dim: int
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(self.dim, self.start, self.stop - self.start)


Needs = dict[str, Span]  # by argument; one that is missing is needed whole

RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
_ALONG_ONE_DIM = {
    *("_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "logcumsumexp"),
    *("cat", "slice", "split", "split_with_sizes"),
}
_POOLS = {
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
}
_BATCHED = {  # the arguments whose first dimension is the result's, unless they are broadcast along it
    "mm": ("self",),
    "addmm": ("self", "mat1"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("self", "batch1", "batch2"),
    "convolution": ("input",),
    "native_group_norm": ("input",),
    **dict.fromkeys(_POOLS, ("self",)),
}
_LEFT_FACTORS = {"bmm": "self", "baddbmm": "batch1"}
_ATTENDED = ("query", "key", "value", "attn_mask", "attn_bias")


def cut(tensor: Tensor, span: Span | None) -> Tensor:
    return span.of(tensor) if span else tensor


def cuts_along(dim: int, size: int, pieces: int) -> list[Span]:
    length = max(1, size // pieces)
    return [Span(dim, start, min(start + length, size)) for start in range(0, size, length)]


def needs_of(step: Step, value: Value, span: Span) -> Needs | None:
    """The slices of its arguments from which a step computes this slice of a result. None when it needs all."""
    name, arguments = step.name, step.arguments
    key, first = next(iter(arguments.items()), ("", None))
    sources = operators.found(Value, first)
    if not sources or any(len(source.shape) != len(sources[0].shape) for source in sources):
        return None
    rank = len(sources[0].shape)
    if operators.is_pointwise(step.op) or name in ("expand", "detach", "alias"):
        return broadcast(step, value.shape, span)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return None if span.dim == arguments["dim"] % rank else {key: span, "output": span}
    if name == "nll_loss_backward" and len(value.shape) == 2 and span.dim == 0:
        return {"self": span, "target": span} | ({key: span} if rank else {})
    if operators.is_backward(step.op):
        return None
    if name in RESHAPES and "dtype" not in arguments:
        return _reshaped(sources[0].shape, value.shape, span)
    if name in ("permute", "transpose", "t"):
        return {key: span._replace(dim=permutation(step, rank)[span.dim])}
    if name in operators.REDUCTIONS or name == "select":
        reduced = operators.reduced_dims(arguments, rank)
        kept = [dim for dim in range(rank) if arguments.get("keepdim") or dim not in reduced]
        return {key: span._replace(dim=kept[span.dim])}
    if name in _ALONG_ONE_DIM or name == "flip":
        along = [dim % rank for dim in arguments.get("dims", [arguments.get("dim", 0)])]
        return None if span.dim in along else {key: span}
    if name in ("tril", "triu"):
        return {key: span} if span.dim < rank - 2 else None
    if name == "native_layer_norm":
        return {key: span} if span.dim < rank - len(arguments["normalized_shape"]) else None
    if "batch_norm" in name and value.position == 0:
        if span.dim == 1:
            vectors = [key for key, item in arguments.items() if isinstance(item, Value) and len(item.shape) == 1]
            return {key: span} | dict.fromkeys(vectors, span._replace(dim=0))
        return None if arguments.get("training") else {key: span}
    if name in _LEFT_FACTORS and span.dim == 1:  # `einsum` makes batches of one, which only their rows divide
        addend = broadcast(step, value.shape, span).get("self")
        return ({"self": addend} if addend else {}) | {_LEFT_FACTORS[name]: span}
    batched = _ATTENDED if name.startswith("_scaled_dot_product") else _BATCHED.get(name)
    if batched is None or span.dim:
        return None
    shapes = {key: arguments[key].shape for key in batched if arguments.get(key) is not None}
    return {key: span for key, shape in shapes.items() if len(shape) >= len(value.shape) and shape[0] > 1}


def permutation(step: Step, rank: int) -> list[int]:
    """For each dimension of a step's result, the operand's. Only permutes and transposes change the order."""
    order = [dim % rank for dim in step.arguments["dims"]] if step.name == "permute" else list(range(rank))
    if step.name in ("t", "transpose") and rank > 1:
        one, other = step.arguments.get("dim0", 0), step.arguments.get("dim1", 1)
        order[one], order[other] = order[other], order[one]
    return order


def broadcast(step: Step, shape: torch.Size, span: Span) -> Needs:
    values = {key: item for key, item in step.arguments.items() if isinstance(item, Value)}
    dims = {key: span.dim - len(shape) + len(item.shape) for key, item in values.items()}
    return {key: span._replace(dim=dim) for key, dim in dims.items() if dim >= 0 and values[key].shape[dim] > 1}


def _reshaped(source: torch.Size, result: torch.Size, span: Span) -> Needs | None:
    outer, inner = math.prod(result[: span.dim]), math.prod(result[span.dim + 1 :])
    for dim, size in enumerate(source):
        pitch = math.prod(source[dim + 1 :])
        if (
            size > 1
            and math.prod(source[:dim]) == outer
            and not (span.start * inner % pitch or span.stop * inner % pitch)
        ):
            return {"self": Span(dim, span.start * inner // pitch, span.stop * inner // pitch)}
    return None
