"""Runs plain functions through the compiler, for each emitter, and compares them with eager PyTorch."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from burnish import runtime
from burnish.capture import trace
from burnish.compiler import Compiler, arranged, assemble, partition
from burnish.core.device import H100, Device
from burnish.core.plan import Call
from burnish.core.precision import Precision
from burnish.core.problem import Problem, Region
from burnish.judge.oracle import Oracle

# "interpreter" is the H100's Triton kernels, run on CPU tensors.
TARGETS = ["cpp", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def device_of(target):
    return H100 if target == "interpreter" else Device.of("cuda" if target == "cuda" else "cpu")


def moved(plan, device):
    return replace(plan, specs={name: replace(spec, device=device) for name, spec in plan.specs.items()})


def placed(tensors, target):
    if target != "cuda":
        return list(tensors)
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda").copy_(x) for x in tensors]


def traced(function, tensors, target, **options):
    plan = trace(function, *tensors, **options)
    return arranged(moved(plan, str(H100)) if target == "interpreter" else plan, device_of(target))


def problems(plan, target, frozen=False, tf32=False):
    parts = partition(plan, device_of(target))
    regions = [part for part in parts if isinstance(part, Region)]
    return parts, [Problem(region.reference, device_of(target), frozen, Precision(tf32)) for region in regions]


def compiled(function, tensors, target, choose=None, frozen=False, tf32=False, **options):
    """The whole function's plan, with `choose(problem)` or else the default in each region."""
    plan = traced(function, tensors, target, **options)
    parts, found = problems(plan, target, frozen, tf32)
    choose = choose or (lambda problem: Compiler().propose(problem)[0])
    return assemble(plan, parts, {problem.reference.key: choose(problem).plan for problem in found})


def run(plan, tensors, target):
    plan = moved(plan, "cpu") if target == "interpreter" else plan
    return runtime.Executable(plan, device_of(target))(*tensors)


def left_to_pytorch(plan):
    return [step.op for step in plan.steps if isinstance(step, Call) and not step.is_view]


def assert_like_eager(results, function, tensors, rounding=0):
    """As exact as eager, by the measure of float64, within a small factor, a few ulps, and `rounding` on the way."""
    with Oracle() as oracle:
        expected = tree_leaves(function(*tensors))
    truths = [oracle.truth(result) for result in expected]
    for actual, eager, truth in zip(results, expected, truths, strict=True):
        assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
        assert all(a == b or size == 1 for a, b, size in zip(actual.stride(), eager.stride(), eager.shape, strict=True))
        if not eager.is_floating_point():
            torch.testing.assert_close(actual, eager)
            continue
        finite = eager.isfinite() & truth.isfinite()
        torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True)
        if finite.any():
            truth = truth[finite].double()
            allowed = 4 * (eager[finite] - truth).abs().max() + 8 * torch.finfo(eager.dtype).eps * truth.abs().max()
            assert (actual[finite] - truth).abs().max() <= allowed + 4 * rounding * (1 + truth.abs().max())


def check(function, tensors, target, rounding=0, **options):
    tensors = placed(tensors, target)
    plan = compiled(function, tensors, target, **options)
    assert_like_eager(run(plan, tensors, target), function, tensors, rounding)
    return plan
