"""Along which dimensions a call can be done in parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import PLAIN_MATMULS
from burnish.core.plan import Call, Plan

# The dimension of each tensor that is cut. Other operands are read whole. If the result is not cut, its parts add up.
Cut = dict[str, int]
Shapes = Mapping[str, tuple[int, ...]]

_ELEMENTWISE = {"_to_copy", "clone", "expand", "detach", "alias", "masked_fill", "zeros_like", "ones_like", "full_like"}
_FILLS = {"zeros", "full"}
_ALONG_ONE = {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
_ALONG_ONE |= {"gather", "scatter", "scatter_add", "slice", "slice_backward"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "logsumexp", "argmax", "argmin", "max", "min"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}


def cuts_of(call: Call, plan: Plan) -> list[Cut]:
    if call.has_effects or not plan.specs.keys() >= {*call.reads, *call.writes}:
        return []
    shapes = {name: tuple(map(int, plan.specs[name].shape)) for name in (*call.reads, *call.writes)}
    kind, result = kind_of(call), call.writes[0]
    if call.op in PLAIN_MATMULS:
        return _of_product(call, shapes)
    if kind in _FILLS:
        return [{result: dim} for dim in range(len(shapes[result]))]
    if kind in ("t", "transpose", "permute"):
        return [{call.reads[0]: old, result: new} for new, old in enumerate(_order(call, len(shapes[result])))]
    if kind in _RESHAPES:
        before, after = _strides_from_the_left(shapes[call.reads[0]]), _strides_from_the_left(shapes[result])
        return [{call.reads[0]: before[outer], result: after[outer]} for outer in before if outer in after]
    if kind in _ALONG_ONE:
        along = call.given.get("dim", 0) % max(1, len(shapes[result]))
        return [cut for cut in _of_elementwise(result, shapes) if cut[result] != along and len(cut) == len(shapes)]
    if kind in _ELEMENTWISE or torch.Tag.pointwise in call.operator.tags:
        return list(_of_elementwise(result, shapes))
    return list(_of_reduction(call, shapes)) if kind in _REDUCTIONS and len(call.reads) == 1 else []


def _of_elementwise(result: str, shapes: Shapes) -> Iterator[Cut]:
    for back, extent in enumerate(reversed(shapes[result]), 1):
        yield {
            name: len(shape) - back
            for name, shape in shapes.items()
            if shape[-back:][:1] == (extent,) and len(shape) >= back
        }


def _of_product(call: Call, shapes: Shapes) -> list[Cut]:
    *biases, left, right = (operand.name for operand in call.args)
    if len(call.reads) < len(call.args):  # one tensor in two roles
        return []
    result = call.writes[0]
    columns, rows = _of_elementwise(result, {name: shapes[name] for name in (result, *biases)})
    return [rows | {left: 0}, columns | {right: 1}, *([] if biases else [{left: 1, right: 0}])]


def _of_reduction(call: Call, shapes: Shapes) -> Iterator[Cut]:
    (source,), given = call.reads, call.given
    rank, dims = len(shapes[source]), given.get("dim")
    reduced = {dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    for dim in range(rank):
        if dim not in reduced:
            place = dim if given.get("keepdim") else dim - sum(other < dim for other in reduced)
            yield {source: dim} | dict.fromkeys(call.writes, place)
        elif kind_of(call) == "sum":
            yield {source: dim}


def _order(call: Call, rank: int) -> list[int]:
    if kind_of(call) == "permute":
        return [dim % rank for dim in call.args[1]]
    order = list(range(rank))
    if rank > 1:
        one, other = call.args[1:] or (0, 1)
        order[one], order[other] = order[other], order[one]
    return order


def _strides_from_the_left(shape: Sequence[int]) -> dict[int, int]:
    """Each dimension that is longer than one, by how many elements those before it have."""
    return {math.prod(shape[:dim]): dim for dim, extent in enumerate(shape) if extent > 1}
