"""Cuts one large operator into pieces, so that its float64 temporaries are only those of a piece."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators
from burnish.judge.internals import OpOverload
from burnish.judge.operators import Arguments
from burnish.judge.spans import Span, cuts_along, needs_of
from burnish.judge.trace import Step, Value


def extent(step: Step) -> int:
    """The most elements in a tensor that it computes on, counting attention's scores."""
    shapes = [*step.shapes, *(value.shape for value in step.operands)]
    scores = scores_of(step.arguments["query"], step.arguments["key"]) if operators.is_fused_attention(step.op) else 0
    return max([scores, *map(math.prod, shapes)])


def filled(wide: Callable[[Arguments], Tensor], op: OpOverload, arguments: Arguments, like: Tensor, block: int) -> Any:
    """What `wide` makes of the arguments of an operator whose one ordinary result is `like`."""
    step = Step(op, operators.mapped(Tensor, _value, arguments), (like.shape,))
    pieces = math.ceil(extent(step) / block)
    ways = (cuts_along(dim, size, pieces) for dim, size in enumerate(like.shape) if like.numel())
    cuts = max(
        (way for way in ways if needs_of(step, _value(like), way[0])), key=lambda way: min(len(way), pieces), default=[]
    )
    if len(cuts) < 2:
        return wide(arguments)
    whole = None
    for span in cuts:
        needs = needs_of(step, _value(like), span) or {}
        part = wide(arguments | {key: operators.mapped(Tensor, need.of, arguments[key]) for key, need in needs.items()})
        whole = torch.empty_like(like, dtype=part.dtype) if whole is None else whole
        span.of(whole).copy_(part)
    return whole


def attended(wide: Callable[[Arguments], Any], arguments: Arguments, block: int) -> Any:
    """The same for fused attention or its backward pass, by rows of the batch or by heads, whichever are more."""
    key = arguments["key"]
    dim = max((0, 1), key=key.size)
    cuts = cuts_along(dim, key.size(dim), math.ceil(scores_of(arguments["query"], arguments["key"]) / block) or 1)
    if len(cuts) < 2 or key.ndim != 4 or arguments.get("grad_input_mask", [False])[-1]:  # a bias may be shared
        return wide(arguments)
    parts = [wide(operators.mapped(Tensor, partial(_share, span, key.size(dim)), arguments)) for span in cuts]
    return (
        torch.cat(parts, dim)
        if isinstance(parts[0], Tensor)
        else [torch.cat(each, dim) for each in zip(*parts, strict=True)]
    )


def _share(span: Span, groups: int, tensor: Tensor) -> Tensor:
    """Several heads of queries may go with one of keys, and a mask may be the same for all."""
    each = tensor.size(span.dim) // groups if tensor.ndim > 2 else 0
    return Span(span.dim, each * span.start, each * span.stop).of(tensor) if each else tensor


def scores_of(query: Any, key: Any) -> int:
    """Of fused attention. They are in no tensor, but the truth needs them."""
    return int(math.prod(query.shape[:-1]) * key.shape[-2])


def _value(tensor: Tensor) -> Value:
    return Value(tensor.shape, tensor.dtype)
