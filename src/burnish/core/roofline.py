"""The least that a plan must move and compute, and so the least time that it can take."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from burnish.core.codes import LEVELS
from burnish.core.plan import Call, Plan, Step
from burnish.core.precision import Precision
from burnish.core.source import typical

# The position of the left operand, whose last dimension is summed over.
_MATMULS = dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear", "_int_mm"), 0) | dict.fromkeys(
    ("addmm", "baddbmm", "addmv"), 1
)
_CONVOLUTIONS = ("convolution", "_convolution", "conv1d", "conv2d", "conv3d")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_GATHERS = ("embedding", "gather", "index", "index_select", "take")
_COPIES = ("clone", "_to_copy")


@dataclass(frozen=True)
class Work:
    bytes: int  # inputs read once and outputs written once
    flops: int  # of matmuls, convolutions, attention and recurrent layers
    dtype: torch.dtype = torch.float32  # of the operands of most of those


@dataclass(frozen=True)
class Ceilings:
    """The best that a device was measured to do."""

    bandwidth: float  # bytes a second, read and written
    flops: Mapping[torch.dtype, float]  # a second, by the quickest means that is as exact as the type
    launch_seconds: float

    def rate(self, dtype: torch.dtype) -> float:
        return self.flops.get(dtype) or max(self.flops.values(), default=math.inf)

    def floor(self, work: Work) -> float:
        return max(work.bytes / self.bandwidth, work.flops / self.rate(work.dtype), self.launch_seconds)


def work(plan: Plan, precision: Precision | None = None) -> Work:
    """At the symbols' typical values. A kernel's arithmetic is unknown, so ask about the plan that it replaces."""
    flops: Counter[torch.dtype] = Counter()
    for step in plan.steps:
        if isinstance(step, Call) and step.reads and plan.specs.keys() >= {step.reads[0], *step.writes[:1]}:
            flops[_multiplied_as(step, plan, precision or Precision())] += _flops(step, plan)
    dtype = flops.most_common(1)[0][0] if flops.total() else torch.float32
    traffic = sum(bytes_read(plan).values()) + sum(_bytes(name, plan) for name in _written(plan))
    return Work(traffic, flops.total(), dtype)


def _multiplied_as(call: Call, plan: Plan, precision: Precision) -> torch.dtype:
    """The quickest type that is as exact as the operands must be. Float16 has all the digits of TF32."""
    dtype = plan.specs[call.reads[0]].dtype
    if dtype != torch.float32:
        return dtype
    is_cudnns = "conv" in _name(call) or _name(call) in _RECURRENT
    is_tf32 = precision.tf32_convolution if is_cudnns else precision.tf32_matmul
    return torch.bfloat16 if precision.bf16 else torch.float16 if is_tf32 else dtype


def bytes_read(plan: Plan) -> dict[str, int]:
    """Of each input. Walks backwards, with the bytes of each value that something needs."""
    needed = Counter({name: _bytes(name, plan) for name in _written(plan)})
    for step in reversed(plan.steps):
        if isinstance(step, Call) and step.is_view:
            needed[step.reads[0]] += sum(min(needed[name], _bytes(name, plan)) for name in step.writes)
        elif _is_elementwise(step) and 0 < needed[step.writes[0]] < (whole := _bytes(step.writes[0], plan)):
            for name in step.reads:  # as of weights that are unpacked and then looked up, perhaps in two ways
                needed[name] = max(needed[name], _bytes(name, plan) * needed[step.writes[0]] // whole)
        else:
            needed.update({name: _taken(name, step, plan) for name in step.reads})
    return {name: min(needed[name], _bytes(name, plan)) for name in plan.inputs}


def _written(plan: Plan) -> set[str]:
    """The new tensors that the results are, or are views of."""
    roots = set(plan.outputs)
    for step in reversed(plan.steps):
        if isinstance(step, Call) and step.is_view and roots.intersection(step.writes):
            roots = roots.difference(step.writes) | {step.reads[0]}
    return roots - set(plan.inputs)


def _is_elementwise(step: Step) -> bool:
    if not isinstance(step, Call) or len(step.writes) != 1:
        return False
    return step.op == LEVELS or _name(step) in _COPIES or torch.Tag.pointwise in step.operator.tags


def _taken(name: str, step: Step, plan: Plan) -> int:
    if isinstance(step, Call) and _name(step) in _GATHERS and name == step.reads[0] and step.writes[0] in plan.specs:
        return _bytes(step.writes[0], plan)
    return _bytes(name, plan)


def _bytes(name: str, plan: Plan) -> int:
    """A broadcast dimension takes no room."""
    if (spec := plan.specs.get(name)) is None:
        return 0
    sizes = [size if stride else min(size, 1) for size, stride in zip(_shape(name, plan), spec.strides, strict=True)]
    return math.prod(sizes) * spec.dtype.itemsize


def _flops(call: Call, plan: Plan) -> int:
    def shape(argument: Any) -> list[int]:
        return _shape(argument.name, plan)

    name = _name(call)
    if not call.writes or not plan.specs.keys() >= set(call.reads):
        return 0
    results = math.prod(_shape(call.writes[0], plan))
    if name in _MATMULS:
        return 2 * results * shape(call.args[_MATMULS[name]])[-1]
    if name in _CONVOLUTIONS or name.startswith("conv_transpose"):
        is_transposed = "transpose" in name or (name.endswith("convolution") and call.args[6])
        return 2 * (math.prod(shape(call.args[0])) if is_transposed else results) * math.prod(shape(call.args[1])[1:])
    if name in _RECURRENT:  # each step of each sequence meets every matrix once
        parameters = map(shape, call.args[3 if call.op.endswith(".data") else 2])
        return 2 * math.prod(shape(call.args[0])[:-1]) * sum(math.prod(each) for each in parameters if len(each) == 2)
    if "scaled_dot_product" in name and "backward" not in name:
        query, key, value = map(shape, call.args[:3])
        return 2 * math.prod(query[:-2]) * _scores(call, query[-2], key[-2]) * (query[-1] + value[-1])
    return 0


def _scores(attention: Call, queries: int, keys: int) -> int:
    if not attention.given.get("is_causal"):
        return queries * keys
    diagonal = min(queries, keys)
    return diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys


def _shape(name: str, plan: Plan) -> list[int]:
    return [typical(size, plan) for size in plan.specs[name].shape]


def _name(call: Call) -> str:
    """Empty for an operator that is not ATen's."""
    return call.op.split(".")[1] if call.op.startswith("aten.") else ""
