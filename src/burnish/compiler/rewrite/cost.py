"""A rough cost of one call of a graph, in elements moved through memory. A rule applies only where it lowers this."""

from __future__ import annotations

import math
from collections.abc import Sequence

from burnish.compiler.rewrite.graph import Value, in_order
from burnish.compiler.rewrite.patterns import AFFINE, MATMULS, PRODUCTS
from burnish.compiler.rewrite.pooling import Pooling

# What takes as long as moving one element, and how many can be moved while a kernel starts.
_MULTIPLY_ADDS = {"cuda": 64, "cpu": 16}
_LAUNCH = {"cuda": 1 << 20, "cpu": 1 << 10}

# For each element of work that is fused into a neighbour.
_ARITHMETIC, _FUNCTION = 0.1, 0.3
_REDUCES = ("var", "std", "softmax", "logsumexp", "layer_norm", "group_norm", "pool", "max", "min", "sum", "mean")


def cost(outputs: Sequence[Value]) -> float:
    problem = outputs[0].graph.problem
    calls = {value.call.writes[0] for value in in_order(outputs) if value.call}
    values = [outputs[0].graph.values[name] for name in sorted(calls)]
    return sum(_cost(value, problem.device.kind) for value in values if not _is_free(value))


def _is_free(value: Value) -> bool:
    return value.is_constant and value.graph.problem.frozen


def _cost(value: Value, device: str) -> float:
    launch = _LAUNCH[device]
    if value.kind == "slice" and value.operands[0].kind in PRODUCTS:  # it must be stored, and read by another kernel
        return launch + 2 * value.elements
    if value.is_view or value.kind in ("clone", "_to_copy"):
        return 0.01
    if value.kind in PRODUCTS:
        stored = [operand for operand in value.operands if _is_computed(operand)]
        moved = value.elements + sum(operand.elements for operand in (*value.operands, *stored))
        return launch * (1 + len(stored)) + moved + _multiply_adds(value) / _MULTIPLY_ADDS[device]
    if len(value.operands) == 1 and (pooling := Pooling.of(value)):
        terms = value.elements * math.prod(window.size for window in pooling.windows)
        return launch + value.operands[0].elements + value.elements + terms * _ARITHMETIC
    if any(word in value.kind for word in _REDUCES) and not value.kind.endswith(("imum", "_max", "_min")):
        return launch + value.operands[0].elements + value.elements
    return value.elements * (_ARITHMETIC if value.kind in AFFINE and "norm" not in value.kind else _FUNCTION)


def _is_computed(operand: Value) -> bool:
    """Whether it is elementwise work, which a product does not take in for nothing."""
    while operand.is_view:
        operand = operand.operands[0]
    return bool(operand.call) and not (_is_free(operand) or operand.kind in PRODUCTS or Pooling.of(operand))


def _multiply_adds(product: Value) -> int:
    given = product.arguments
    if product.kind in MATMULS:
        return product.elements * given[MATMULS[product.kind][0]].shape[-1]
    return (given["input"] if given["transposed"] else product).elements * math.prod(given["weight"].shape[1:])
