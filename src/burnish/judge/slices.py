"""Runs a trace again a slice at a time, for functions whose float64 intermediates would not fit in memory."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators
from burnish.judge.spans import RESHAPES, Needs, Span, broadcast, cuts_along, needs_of
from burnish.judge.trace import Step, Trace, Value

_MOST_STEPS = 96  # a replay recurses; and a deep model's many tensors are each far smaller than the memory
_ONLY_READ = {*operators.PRODUCTS, "embedding", "index", "index_select", "gather"}
_LOSSES = ("mse_loss", "huber_loss", "smooth_l1_loss")
_CONTIGUOUS = ("input", "grad_out", "grad_output", "mean", "rstd")


def largest(trace: Trace) -> int:
    """The most elements in one tensor that a step computes on. Tables and a product's factors do not count."""
    steps = [step for step in trace.steps if not operators.is_view(step.op)]
    shapes = [shape for step in steps for shape in step.shapes]
    steps = [step for step in steps if step.name not in _ONLY_READ and not operators.is_factory(step.op)]
    shapes += [value.shape for step in steps for value in step.operands]
    return max(map(math.prod, shapes), default=0)


def pieces(trace: Trace, block: int) -> int:
    """How many slices to compute the truth in. 1 when it must be, or may as well be, computed whole."""
    return max(1, math.ceil(largest(trace) / block)) if trace.is_pure and len(trace.steps) <= _MOST_STEPS else 1


def spans(value: Value, pieces: int) -> list[Span]:
    """A way to cut a value up that its step can follow, and the steps before it best. Empty when there is none."""
    ways = [cuts for cuts in _ways(value, pieces) if all(_can_follow(value, span) for span in cuts[:2])]
    share = _size(value.step) // pieces if value.step else 0  # what is no larger than a slice is not worth avoiding
    return min(ways, key=lambda cuts: max(share, *(_largest_whole(value, span) for span in cuts[:2])), default=[])


def independent_spans(value: Value, pieces: int, small: int) -> list[Span]:
    """A way that all steps can follow, except those whose results are `small`: a slice then costs only its share."""
    return next((cuts for cuts in _ways(value, pieces) if all(_is_apart(value, at, small) for at in cuts[:2])), [])


class Replay:
    """Computes values of a pure trace with ordinary operators, so inside an oracle it yields their truth.

    What is small and needed whole, such as the norm of a whole tensor, is kept for the next slice.
    """

    def __init__(self, pieces: int, limit: int) -> None:
        self._pieces, self._limit = pieces, limit
        self._whole: dict[Step, list[Tensor]] = {}

    def part(self, value: Value, span: Span | None) -> Tensor:
        result = self._part(value, span, {}) if span else self._all(value)
        self._keep_the_small()
        return result

    def _keep_the_small(self) -> None:
        most = self._limit // self._pieces
        self._whole = {step: kept for step, kept in self._whole.items() if kept[0].numel() <= most}

    def _part(self, value: Value, span: Span, done: dict[tuple[Value, Span], Tensor]) -> Tensor:
        step = value.step
        needs = needs_of(step, value, span) if step and step not in self._whole else None
        if step is None or needs is None:
            return span.of(self._all(value, in_parts=False))
        if (value, span) not in done:
            shape = [*value.shape[: span.dim], span.stop - span.start, *value.shape[span.dim + 1 :]]
            done[value, span] = _run(step, self._arguments(step, needs, done), shape)[value.position]
        return done[value, span]

    def _all(self, value: Value, in_parts: bool = True) -> Tensor:
        step = value.step
        if step is None:
            assert value.given is not None
            return value.given
        if step in self._whole:
            return self._whole[step][value.position]
        is_large = any(math.prod(operand.shape) > self._limit for operand in step.operands)
        if is_large and in_parts and not operators.is_view(step.op) and (cuts := spans(value, self._pieces)):
            joined = torch.cat([self._part(value, span, {}) for span in cuts], cuts[0].dim)
            self._keep_the_small()
            if len(step.shapes) == 1:
                self._whole[step] = [joined]
            return joined
        total = self._total(step) if is_large else None
        results = _run(step, self._arguments(step, {}, {}), list(value.shape)) if total is None else total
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
        partials = [step.op(**self._arguments(step, broadcast(step, source.shape, span), {})) for span in cuts]
        if not partials:
            return None
        if is_mean:
            shares = [(span.stop - span.start) / source.shape[span.dim] for span in cuts]
            partials = [part * share for part, share in zip(partials, shares, strict=True)]
        stacked = torch.stack(partials)
        if is_norm:
            return torch.linalg.vector_norm(stacked, step.arguments.get("ord", 2), dim=0)
        return stacked.sum(0) if is_mean or is_sum else stacked.amax(0) if "max" in step.name else stacked.amin(0)

    def _arguments(self, step: Step, needs: Needs, done: dict[tuple[Value, Span], Tensor]) -> dict[str, Any]:
        return {
            key: operators.mapped(
                Value, partial(self._part, span=needs[key], done=done) if key in needs else self._all, item
            )
            for key, item in step.arguments.items()
        }


def _run(step: Step, arguments: dict[str, Any], shape: list[int]) -> list[Tensor]:
    """For a result of this shape, from operands that may not have the strides that they had."""
    if step.name in RESHAPES and "dtype" not in arguments:
        return [arguments["self"].reshape(shape)]
    if step.name == "expand":
        return [arguments["self"].expand(shape)]
    if "norm" in step.name and "input" in arguments:  # some norms' kernels take no strides
        arguments |= {key: arguments[key].contiguous() for key in _CONTIGUOUS if arguments.get(key) is not None}
    if step.name == "native_group_norm":
        arguments["N"] = len(arguments["input"])
    return operators.tensors(step.run(arguments))


def _ways(value: Value, pieces: int) -> list[list[Span]]:
    return [cuts for dim, size in enumerate(value.shape) if len(cuts := cuts_along(dim, size, pieces)) > 1]


def _can_follow(value: Value, span: Span) -> bool:
    """Whether the step that computes a value, behind any views of it, can be cut like this."""
    if value.step is None:
        return True
    needs = needs_of(value.step, value, span)
    if needs is None or not operators.is_view(value.step.op):
        return needs is not None
    return all(_can_follow(value.step.arguments[key], need) for key, need in needs.items())


def _is_apart(value: Value, span: Span, small: int) -> bool:
    return _can_follow(value, span) and _largest_whole(value, span) <= small


def _largest_whole(result: Value, part: Span) -> int:
    """The most elements in a tensor of a step that must run whole for this slice."""
    most, seen = 0, set[tuple[Value, Span | None]]()
    waiting: list[tuple[Value, Span | None]] = [(result, part)]
    while waiting:
        value, span = waiting.pop()
        if value.step is None or (value, span) in seen:
            continue
        seen.add((value, span))
        needs = needs_of(value.step, value, span) if span else None
        if needs is None and not operators.is_view(value.step.op):
            most = max(most, _size(value.step))
        for key, item in value.step.arguments.items():
            waiting += [(operand, (needs or {}).get(key)) for operand in operators.found(Value, item)]
    return most


def _size(step: Step) -> int:
    return max(map(math.prod, [*step.shapes, *(operand.shape for operand in step.operands)]))
