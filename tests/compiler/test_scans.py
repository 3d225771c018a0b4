"""Scans, alone and fused, in both emitters."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, left_to_pytorch, placed, run

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.lower import scans
from burnish.core.plan import Launch, Symbol
from burnish.judge import check_callables

pytestmark = pytest.mark.parametrize("target", TARGETS)


def exclusive(x, dim):
    sums = x.narrow(dim, 0, x.size(dim) - 1).cumsum(dim)
    return torch.cat([torch.zeros_like(x.select(dim, 0).unsqueeze(dim)), sums], dim)


def in_small_tiles(problem):
    """So that every scan carries its state through several tiles, of which the last is ragged."""
    kernels = compile_problem(problem, Settings()).kernels
    schedules = {kernel.name: replace(kernel.program.schedule, depth=16, columns=4) for kernel in kernels}
    return compile_problem(problem, Settings(schedules=schedules))


def launches(plan):
    assert not left_to_pytorch(plan)
    return sum(isinstance(step, Launch) for step in plan.steps)


# A function of a 5 x 37 x 6 tensor, and the kernels that it takes.
FORMS = {
    "last": (lambda x: x.flatten(1).cumsum(-1), 1),
    "middle": (lambda x: x.cumsum(1), 1),
    "product": (lambda x: (1 + x / 8).cumprod(1), 1),
    "reverse": (lambda x: x.flatten(1).flip(1).cumsum(1).flip(1), 1),
    "exclusive": (lambda x: exclusive(x.flatten(1), 1), 1),
    "exclusive in the middle": (lambda x: exclusive(x, 1), 1),
    "exclusive from the end": (lambda x: exclusive(x.flip(1), 1).flip(1), 1),
    "padded at both ends": (lambda x: F.pad(x.cumsum(1), (0, 0, 3, 2), value=7.0), 1),
    "masked, with an epilogue": (lambda x: (x * (x > 0.3)).cumsum(1).tanh() + x, 1),
    "a prefix": (lambda x: x.cumsum(1)[:, :20] * 2, 1),
    "of a softmax": (lambda x: x.softmax(1).cumsum(1), 1),
    "under a softmax": (lambda x: x.cumsum(1).softmax(1), 1),
    "summed": (lambda x: x.cumsum(1).square().sum((1, 2)), 1),
    "twice": (lambda x: x.cumsum(1).cumsum(1), 1),
    "of a constant": (lambda x: torch.ones_like(x).cumsum(1) * x, 1),
    "logarithms": (lambda x: x[0].t().mul(30).logcumsumexp(1), 1),
    "a suffix": (lambda x: x.cumsum(1)[:, 3:] * 2, 2),
    "its end": (lambda x: x.cumsum(1)[:, -1] * 2, 2),
    "every other": (lambda x: x.cumsum(1)[:, ::2] * 2, 2),
    "padded across": (lambda x: F.pad(x.cumsum(1), (1, 1)), 2),
    "a padded suffix": (lambda x: F.pad(x.cumsum(1)[:, 2:], (0, 0, 3, 0)), 2),
    "flattened and padded": (lambda x: F.pad(x.cumsum(2).flatten(), (1, 1)), 2),
    "in groups": (lambda x: x.flatten(1).cumsum(1).view(5, 37, 6).amax(2), 2),
    "both ways": (lambda x: x.cumsum(1).flip(1).cumsum(1), 2),
    "along two dimensions": (lambda x: x.cumsum(1).cumsum(2), 2),
    "summed across": (lambda x: x.cumsum(1).sum(2), 2),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name, target):
    function, kernels = FORMS[name]
    x = torch.randn(5, 37, 6, generator=torch.Generator().manual_seed(0))
    assert launches(check(function, [x], target, choose=in_small_tiles)) == kernels


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float16], ids=str)
def test_types(dtype, target):
    x = torch.randint(-100, 100, (3, 50), generator=torch.Generator().manual_seed(0)).to(dtype)
    plan = check(lambda x: (x.cumsum(1), x.cumsum(0, dtype=torch.int8), x[:, :2].cumprod(1)), [x], target)
    assert not left_to_pytorch(plan)


@pytest.mark.parametrize("dim", [0, 1])
def test_extremes_take_the_last_of_equals_and_keep_nan(dim, target):
    x = torch.randint(0, 4, (19, 21), generator=torch.Generator().manual_seed(0)).float()
    x[2, 5] = x[2, 9] = x[7, 5] = torch.nan
    x[0], x[:, 0] = -torch.inf, -torch.inf
    assert launches(check(lambda x: (*x.cummax(dim), x.cummin(dim).indices), [x], target, choose=in_small_tiles))


def test_a_matmul_keeps_its_own_kernel(target):
    x, w = torch.randn(2, 20, 20, generator=torch.Generator().manual_seed(0))
    plan = check(lambda x, w: (x.cumsum(1) @ w).cumsum(1), [x, w], target)
    assert launches(plan) >= 3


@pytest.mark.parametrize("name", ["last", "middle", "reverse", "masked, with an epilogue", "logarithms"])
def test_a_gpu_cuts_a_few_long_rows_into_shares(name, target, monkeypatch):
    monkeypatch.setattr(scans, "SHARE", 8)
    monkeypatch.setattr(scans, "FEWEST_SHARES", 2)
    x = torch.randn(2, 37, 6, generator=torch.Generator().manual_seed(0))
    assert launches(check(FORMS[name][0], [x], target)) == (1 if target == "cpp" else 3)


def test_the_place_of_a_nan_is_carried_through_tiles_and_shares(target, monkeypatch):
    monkeypatch.setattr(scans, "SHARE", 32)
    monkeypatch.setattr(scans, "FEWEST_SHARES", 2)
    x = torch.randn(70)
    x[3] = torch.nan
    check(lambda x: x.cummax(0).indices, [x], target, choose=in_small_tiles)


@pytest.mark.parametrize("scan", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_the_judge_accepts_it(scan, target):
    def function(x):
        return scan(x, 1)

    tensors = placed([torch.rand(4, 20 if target == "interpreter" else 5000)], target)
    plan = compiled(function, tensors, target)
    verdict = check_callables(function, {"scan": lambda x: run(plan, [x], target)[0]}, tensors)["scan"]
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("name", ["middle", "padded at both ends"])
def test_one_kernel_serves_any_length(name, target):
    function = FORMS[name][0]
    plan = compiled(function, placed([torch.ones(2, 9, 3)], target), target, symbols=[(0, 1, Symbol("n", 4, 999, 9))])
    assert launches(plan) == 1
    for length in (4, 70):
        tensors = placed([torch.randn(2, length, 3, generator=torch.Generator().manual_seed(0))], target)
        assert_like_eager(run(plan, tensors, target), function, tensors)


# Each takes a tensor and one of its dimensions, and keeps small whole numbers exact.
STEPS = [
    lambda x, dim: x.flip(dim),
    lambda x, dim: x.transpose(dim, 0),
    lambda x, dim: x.roll(1, dim),
    lambda x, dim: x.narrow(dim, 0, (x.size(dim) + 1) // 2),
    lambda x, dim: x.narrow(dim, x.size(dim) // 2, (x.size(dim) + 1) // 2),
    lambda x, dim: F.pad(x.movedim(dim, -1), (2, 1), value=1.0).movedim(-1, dim),
    lambda x, dim: torch.cat([x, x.narrow(dim, 0, 1)], dim),
    lambda x, dim: x.flatten(0, 1).unsqueeze(dim),
    lambda x, dim: x.reshape(x.shape[::-1]),
    lambda x, dim: x - x.amax(dim, keepdim=True),
    lambda x, dim: x.sum(dim, keepdim=True),
    lambda x, dim: x + x.flip(dim),
    lambda x, dim: x.cumsum(dim),
    lambda x, dim: x.cummax(dim).values,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_EXAMPLES", "6"))))
def test_a_scan_among_random_views_and_reductions(seed, target):
    dice = random.Random(seed)
    steps = [(dice.choice(STEPS), dice.choice([1, 1, 0, 2])) for _ in range(dice.randint(2, 4))]
    steps.insert(dice.randint(0, 1), (torch.cumsum, 1))

    def function(x):
        for step, dim in steps:
            x = step(x, dim)
        return x * 2

    shape = dice.choice([1, 3, 4]), dice.choice([2, 18, 32]), dice.choice([1, 2, 5])
    x = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()
    assert launches(check(function, [x], target, choose=in_small_tiles))
