from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, device_of, moved, placed, problems, run, traced

from burnish import runtime
from burnish.compiler import Compiler, arranged, assemble
from burnish.core.plan import op_names
from burnish.runtime.hoist import hoist


def attention(x, query, key, value, bias):
    heads = (F.linear(x, *each).unflatten(-1, (-1, 16)).transpose(1, 2) for each in [(query, bias), (key,), (value,)])
    q, k, v = heads
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    return (q * 0.25 @ k.mT).softmax(-1) @ v


def operands(length=20):
    torch.manual_seed(0)
    return [torch.randn(2, length, 40), *(torch.randn(rows, 40) / 6 for rows in (64, 32, 32)), torch.randn(64)]


def merged(function, tensors, target="interpreter", frozen=True, **options):
    plan = traced(function, tensors, target, **options)
    return arranged(replace(plan, weights=plan.inputs[1:]), device_of(target), frozen)


def products(plan):
    return sum(name in ("mm", "addmm") for name in op_names(plan))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_projections_of_one_input_are_one_matmul_whose_slices_are_read_in_place(target):
    tensors = placed(operands(), target)
    plan = merged(attention, tensors, target)
    assert products(plan) == 1
    assert_like_eager(run(replace(plan, weights=()), tensors, target), attention, tensors)
    parts, found = problems(plan, target, frozen=True)
    whole = assemble(plan, parts, {each.reference.key: Compiler().propose(each)[0].plan for each in found})
    assert_like_eager(run(replace(whole, weights=()), tensors, target), attention, tensors)
    assert len(found) == 2
    assert "cat" not in op_names(hoist(whole)[1])


def test_the_strides_of_every_slice_and_view_are_foretold():
    tensors = operands()
    plan = moved(merged(attention, tensors), "cpu")
    names = tuple(name for step in plan.steps for name in step.writes)
    results = runtime.Executable(replace(plan, outputs=names, weights=()), device_of("cpp"))(*tensors)
    for name, result in zip(names, results, strict=True):
        pairs = zip(result.shape, result.stride(), plan.specs[name].strides, strict=True)
        assert all(size == 1 or real == foretold for size, real, foretold in pairs), name


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b, c, _: (F.linear(x, a), F.linear(x, b).sum(), F.linear(x, c).relu()),
        lambda x, a, b, c, _: sum(F.linear(x, each).flatten().cumsum(0)[-1] for each in (a, b, c)),
        lambda x, a, b, c, _: F.linear(x, a).sum() + F.silu(F.linear(x * 2, b)) * F.linear(x * 2, c),
        lambda x, a, b, c, _: sum(F.linear(x, each).select_scatter(x[..., 0], 2, 0).sum() for each in (a, b, c)),
    ],
    ids=["a result of the model", "a view across rows", "a gate", "a write into a part"],
)
def test_projections_stay_apart(function):
    assert products(merged(function, operands())) == 3


def test_live_weights_and_a_cpu_keep_projections_apart():
    assert products(merged(attention, operands(), frozen=False)) == products(merged(attention, operands(), "cpp")) == 3
