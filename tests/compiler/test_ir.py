"""The IR can say what no rule lowers yet, and the same scheduler and emitters make kernels of it."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, device_of, placed, run

from burnish.compiler.emit import launch_of
from burnish.compiler.fuse import fuse
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.reducers import MAX, SUM, OnlineSoftmax
from burnish.compiler.ir.values import FLOAT, Buffer, const, op
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.site import Lowering, Tensor
from burnish.compiler.placing import to_tiles
from burnish.compiler.schedule import model_of
from burnish.core.plan import Plan, Spec


def sizes(*numbers):
    return tuple(map(Index.of, numbers))


def assert_one_kernel_computes(build, function, tensors, target):
    tensors = placed(tensors, target)
    named = {f"x{number}": x for number, x in enumerate(tensors)} | {"out": function(*tensors).contiguous()}
    *inputs, out = (Buffer(name, sizes(*x.shape), sizes(*x.stride()), x.dtype) for name, x in named.items())
    lowering, model = Lowering(device_of(target)), model_of(device_of(target))
    lowering.store(build(lowering, *map(Tensor.over, inputs)).reshaped(out.shape), out)
    (nest,) = fuse(lowering.nests, ["out"], (), model_of(lowering.device)).kernels
    schedule = model.default(nest)
    launch = launch_of(to_tiles(nest, schedule, model.tilings(nest, schedule)), model.device)
    plan = Plan(tuple(named)[:-1], (launch,), ("out",), {name: Spec.of(x) for name, x in named.items()})
    assert_like_eager(run(plan, tensors, target), lambda *xs: function(*xs).contiguous(), tensors)


@pytest.mark.parametrize("target", TARGETS)
def test_convolution_then_pool(target):
    def build(lowering, x, weight):
        def products(at):
            out, place, channel, tap = at
            return (read_padded(x, (channel, place + tap - 1), 0) * weight[out, channel, tap],)

        (conv,) = lowering.reduce("conv", SUM, sizes(5, 12, 4, 3), (2, 3), products)
        pairs = conv.reshaped(sizes(5, 6, 2))
        return lowering.reduce("pool", MAX, pairs.shape, (2,), lambda at: (pairs[at],))[0]

    def function(x, weight):
        return F.max_pool1d(F.conv1d(x.double(), weight.double(), padding=1), 2).to(x.dtype)

    assert_one_kernel_computes(build, function, [torch.randn(4, 12), torch.randn(5, 4, 3)], target)


@pytest.mark.parametrize("target", TARGETS)
def test_attention(target):
    def build(lowering, q, k, v):
        (scores,) = lowering.reduce("scores", SUM, sizes(6, 11, 8), (2,), lambda at: (q[at[0], at[2]] * k[at[1:]],))
        scores = scores.reshaped(sizes(6, 11))
        peak, total = lowering.reduce(
            "rows", OnlineSoftmax(), scores.shape, (1,), lambda at: (scores[at], const(1, FLOAT))
        )

        def products(at):
            return (op("exp", scores[at[:2]] - peak[at[:2]]) / total[at[:2]] * v[at[1:]],)

        return lowering.reduce("mixed", SUM, sizes(6, 11, 5), (1,), products)[0]

    tensors = [torch.randn(6, 8), torch.randn(11, 8), torch.randn(11, 5)]
    assert_one_kernel_computes(build, lambda q, k, v: (q @ k.T).softmax(1) @ v, tensors, target)
