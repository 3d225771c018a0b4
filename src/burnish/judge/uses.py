"""What a function does with each of its inputs, as far as the draws need to know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators, spans
from burnish.judge.internals import Mode, OpOverload
from burnish.judge.operators import Arguments
from burnish.judge.trace import Step, Trace, Value

Role = tuple[str, str]  # an operator, and the name of one of its arguments

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def roles(inputs: dict[int, Tensor], trace: Trace) -> dict[int, list[Role]]:
    """Each use of an input, of a view of it, or of a copy of its integers."""
    positions = {id(tensor): index for index, tensor in inputs.items()}
    found: dict[int, list[Role]] = {index: [] for index in inputs}
    for step in trace.steps:
        for key, item in () if _hands_on(step) else step.arguments.items():
            for value in operators.found(Value, item):
                while value.step and _hands_on(value.step):
                    value = value.step.operands[0]
                if id(value.given) in positions:
                    found[positions[id(value.given)]].append((operator(step), key))
    return found


def operator(step: Step) -> str:
    """Its name, unless an option turns it from a plain scatter into one that accumulates."""
    accumulates = step.arguments.get("accumulate") or (step.name == "scatter" and step.arguments.get("reduce"))
    return "scatter_reduce" if accumulates else step.name


def _hands_on(step: Step) -> bool:
    if step.name not in ("_to_copy", "clone"):
        return step.is_view
    source = step.operands[0].dtype if step.operands else None
    return source in INTEGERS and (step.arguments.get("dtype") or source) in INTEGERS


def contracted(inputs: dict[int, Tensor], trace: Trace) -> Iterator[tuple[int, tuple[int, int]]]:
    """For inputs behind both factors of a matrix product: the dimension summed over, and 1 or -1 for left or right."""
    positions = {id(tensor): index for index, tensor in inputs.items()}
    for step in reversed(trace.steps):
        if step.name in operators.PRODUCTS and step.name != "convolution":
            left, right = (step.arguments[key] for key in operators.PRODUCTS[step.name])
            origins = _origin(left, -1), _origin(right, -min(2, len(right.shape)))
            if all(id(source.given) in positions and source.shape[dim] > 1 for source, dim in origins):
                for (source, dim), sign in zip(origins, (1, -1), strict=True):
                    yield positions[id(source.given)], (dim, sign)


def _origin(value: Value, dim: int) -> tuple[Value, int]:
    """Follows a dimension, counted from the end, back through views and elementwise steps."""
    while value.step and (operators.is_view(value.step.op) or operators.is_pointwise(value.step.op)):
        rank, source = len(value.shape), value.step.arguments.get("self")
        before = spans.permutation(value.step, rank)[dim] - rank
        if not isinstance(source, Value) or len(source.shape) < -before or source.shape[before] != value.shape[dim]:
            break
        value, dim = source, before
    return value, dim


class Balance(Mode):
    """Scales each of these weights, in place, so that its product with the layer's input has an RMS of 1.

    Under the usual initialisations the signal fades from layer to layer, and a fault in an early one never shows.
    """

    def __init__(self, weights: dict[int, Tensor]) -> None:
        super().__init__()
        owners = Counter(weight.untyped_storage() for weight in weights.values())
        self._waiting = {
            weight.untyped_storage(): (index, weight)
            for index, weight in weights.items()
            if owners[weight.untyped_storage()] == 1
        }
        self.factors: dict[int, Tensor] = {}

    def handle(self, op: OpOverload, arguments: Arguments) -> Any:
        for key in () if operators.written(op, arguments) else operators.PRODUCTS.get(operators.name(op), ()):
            if operators.is_plain(arguments[key]) and arguments[key].untyped_storage() in self._waiting:
                index, weight = self._waiting.pop(arguments[key].untyped_storage())
                result = op(**arguments)
                factor = result.numel() ** 0.5 / torch.linalg.vector_norm(result.float())
                self.factors[index] = factor.nan_to_num(1.0, 1.0).clamp(2.0**-6, 2.0**6)
                weight.mul_(self.factors[index])
        return op(**arguments)
