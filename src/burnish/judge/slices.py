"""Runs a trace again a slice at a time, for functions whose float64 intermediates would not fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.judge import operators
from burnish.judge.internals import tree_leaves, tree_map_only
from burnish.judge.trace import Step, Trace, Value


class Span(NamedTuple):
    dim: int
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(self.dim, self.start, self.stop - self.start)


Needs = dict[str, Span]  # by argument; one that is missing is needed whole

_MOST_STEPS = 64  # a replay recurses; and a deep model's many tensors are each far smaller than the memory
_ONLY_READ = {*operators.PRODUCTS, "embedding", "index", "index_select", "gather"}
_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
_ALONG_ONE_DIM = ("_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "logcumsumexp")
_LOSSES = ("mse_loss", "huber_loss", "smooth_l1_loss")
_BATCHED = {  # the arguments whose first dimension is the result's
    "mm": ("self",),
    "bmm": ("self", "mat2"),
    "convolution": ("input",),
    "native_group_norm": ("input",),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"), ("self",)),
}


def largest(trace: Trace) -> int:
    """The most elements in one tensor that a step computes on. Tables and a product's factors do not count."""
    steps = [step for step in trace.steps if not operators.is_view(step.op)]
    shapes = [shape for step in steps for shape in step.shapes]
    steps = [step for step in steps if step.name not in _ONLY_READ and not operators.is_factory(step.op)]
    shapes += [value.shape for step in steps for value in _operands(step)]
    return max(map(math.prod, shapes), default=0)


def pieces(trace: Trace, block: int) -> int:
    """How many slices to compute the truth in. 1 when it must be, or may as well be, computed whole."""
    return math.ceil(largest(trace) / block) if trace.is_pure and len(trace.steps) <= _MOST_STEPS else 1


def spans(value: Value, pieces: int) -> list[Span]:
    """A way to cut a value up that its step can follow. Empty when there is none."""
    for dim, size in enumerate(value.shape):
        cuts = list(cuts_along(dim, size, pieces))
        if len(cuts) > 1 and all(_can_follow(value, span) for span in cuts[:2]):
            return cuts
    return []


class Replay:
    """Computes values of a pure trace with ordinary operators, so inside an oracle it yields their truth.

    What is small and needed whole, such as the norm of a whole tensor, is kept for the next slice.
    """

    def __init__(self, pieces: int, limit: int) -> None:
        self._pieces, self._limit = pieces, limit
        self._whole: dict[Step, list[Tensor]] = {}

    def part(self, value: Value, span: Span | None) -> Tensor:
        result = self._part(value, span, {}) if span else self._all(value)
        self._whole = {
            step: kept for step, kept in self._whole.items() if kept[0].numel() <= self._limit // self._pieces
        }
        return result

    def _part(self, value: Value, span: Span, done: dict[tuple[Value, Span], Tensor]) -> Tensor:
        step = value.step
        needs = _needs(step, value, span) if step and step not in self._whole else None
        if step is None or needs is None:
            return span.of(self._all(value, in_parts=False))
        if (value, span) not in done:
            shape = [*value.shape[: span.dim], span.stop - span.start, *value.shape[span.dim + 1 :]]
            done[value, span] = _run_part(step, self._arguments(step, needs, done), shape)[value.position]
        return done[value, span]

    def _all(self, value: Value, in_parts: bool = True) -> Tensor:
        step = value.step
        if step is None:
            assert value.given is not None
            return value.given
        if step in self._whole:
            return self._whole[step][value.position]
        is_large = any(math.prod(operand.shape) > self._limit for operand in _operands(step))
        if is_large and in_parts and not operators.is_view(step.op) and (cuts := spans(value, self._pieces)):
            joined = torch.cat([self.part(value, span) for span in cuts], cuts[0].dim)
            if len(step.shapes) == 1:
                self._whole[step] = [joined]
            return joined
        total = self._total(step) if is_large else None
        results = step.op(**self._arguments(step, {}, {})) if total is None else total
        self._whole[step] = operators.tensors(results)
        return self._whole[step][value.position]

    def _total(self, step: Step) -> Tensor | None:
        """A reduction to one number, as the same reduction of those of its slices."""
        is_mean = step.name == "mean" or (step.name in _LOSSES and step.arguments.get("reduction", 1) == 1)
        is_sum = step.name == "sum" or (step.name in _LOSSES and step.arguments.get("reduction") == 2)
        is_norm = step.name == "linalg_vector_norm" and step.arguments.get("ord", 2) != 0
        if [math.prod(shape) for shape in step.shapes] != [1]:
            return None
        source = step.arguments.get("self")
        if not (is_mean or is_sum or is_norm or step.name in ("amax", "amin", "max", "min")) or not source:
            return None
        cuts = spans(source, self._pieces)
        partials = [step.op(**self._arguments(step, _broadcast(step, source.shape, span), {})) for span in cuts]
        if not partials:
            return None
        if is_mean:
            shares = [(span.stop - span.start) / source.shape[span.dim] for span in cuts]
            partials = [partial * share for partial, share in zip(partials, shares, strict=True)]
        stacked = torch.stack(partials)
        if is_norm:
            return torch.linalg.vector_norm(stacked, step.arguments.get("ord", 2), dim=0)
        return stacked.sum(0) if is_mean or is_sum else stacked.amax(0) if "max" in step.name else stacked.amin(0)

    def _arguments(self, step: Step, needs: Needs, done: dict[tuple[Value, Span], Tensor]) -> dict[str, Any]:
        return {
            key: self._part(item, needs[key], done) if key in needs else tree_map_only(Value, self._all, item)
            for key, item in step.arguments.items()
        }


def _run_part(step: Step, arguments: dict[str, Any], shape: list[int]) -> list[Tensor]:
    if step.name in _RESHAPES:
        return [arguments["self"].reshape(shape)]
    if step.name == "expand":
        return [arguments["self"].expand(shape)]
    if "norm" in step.name and "input" in arguments:  # some norms' kernels take no strides
        arguments["input"] = arguments["input"].contiguous()
    if step.name == "native_group_norm":
        arguments["N"] = shape[0]
    return operators.tensors(step.op(**arguments))


def _needs(step: Step, value: Value, span: Span) -> Needs | None:
    """The slices of its arguments from which a step computes this slice of a result. None when it needs all."""
    name, arguments = step.name, step.arguments
    key, source = next(iter(arguments.items()), ("", None))
    if not isinstance(source, Value):
        return None
    rank = len(source.shape)
    if operators.is_pointwise(step.op) or name in ("expand", "detach", "alias"):
        return _broadcast(step, value.shape, span)
    if name in _RESHAPES and "dtype" not in arguments:
        return _reshaped(source.shape, value.shape, span)
    if name in operators.REDUCTIONS:
        reduced = operators.reduced_dims(arguments, rank)
        kept = [dim for dim in range(rank) if arguments.get("keepdim") or dim not in reduced]
        return {key: span._replace(dim=kept[span.dim])}
    if name in _ALONG_ONE_DIM:
        return None if span.dim == arguments["dim"] % rank else {key: span}
    if name == "native_layer_norm":
        return {key: span} if span.dim < rank - len(arguments["normalized_shape"]) else None
    if "batch_norm" in name and value.position == 0:
        if span.dim == 1:
            vectors = [key for key, item in arguments.items() if isinstance(item, Value) and len(item.shape) == 1]
            return {key: span} | dict.fromkeys(vectors, span._replace(dim=0))
        return None if arguments.get("training") else {key: span}
    return dict.fromkeys(_BATCHED[name], span) if name in _BATCHED and span.dim == 0 else None


def _broadcast(step: Step, shape: torch.Size, span: Span) -> Needs:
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


def _can_follow(value: Value, span: Span) -> bool:
    """Whether the step that computes a value, behind any views of it, can be cut like this."""
    if value.step is None:
        return True
    needs = _needs(value.step, value, span)
    if needs is None or not operators.is_view(value.step.op):
        return needs is not None
    return all(_can_follow(value.step.arguments[key], need) for key, need in needs.items())


def cuts_along(dim: int, size: int, pieces: int) -> Iterator[Span]:
    length = max(1, size // pieces)
    return (Span(dim, start, min(start + length, size)) for start in range(0, size, length))


def _operands(step: Step) -> list[Value]:
    return [leaf for leaf in tree_leaves(step.arguments) if isinstance(leaf, Value)]
