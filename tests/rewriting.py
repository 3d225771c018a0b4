"""Small models as problems for the rewrite stage."""

import torch

from burnish.capture import trace
from burnish.core.device import Device
from burnish.core.plan import map_refs, op_names
from burnish.core.problem import Problem
from burnish.judge.rounding import to_tf32
from burnish.runtime.hoist import hoist

CPU = Device.of("cpu")


class Model(torch.nn.Module):
    """`function(x, *weights)`. A weight is a tensor, or the shape of a random one."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(w if torch.is_tensor(w) else torch.randn(w) / 4 for w in weights)
        self.requires_grad_(False)

    def forward(self, x):
        return self.function(x, *self.weights)

    def problem(self, x, frozen=True):
        weights = range(1, 1 + len(self.weights))
        return Problem(trace(self.function, x, *self.weights, weights=weights), CPU, frozen)


def evaluated(plan, tensors, tf32=False):
    """By PyTorch, in the tensors' own type. With `tf32`, the operands of convolutions are rounded to that."""
    values = dict(zip(plan.inputs, tensors, strict=True))
    for call in plan.steps:
        args, kwargs = map_refs((call.args, call.kwargs), lambda ref: values[ref.name])
        if tf32 and "convolution" in call.op:
            args = (*(to_tf32(operand).double() for operand in args[:2]), *args[2:])
        results = call.operator(*args, **kwargs)
        values.update(zip(call.writes, [results] if torch.is_tensor(results) else results, strict=True))
        assert values[call.writes[0]].shape == plan.specs[call.writes[0]].shape
    return [values[name] for name in plan.outputs]


def at_each_call(plan):
    return op_names(hoist(plan)[1])
