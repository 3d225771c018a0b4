"""Long rows that many programs share, and that are read from memory once."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, compiled, placed, run

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.schedule import Schedule
from burnish.core.plan import Launch

GPUS = TARGETS[1:]

# Functions of a 3 x 6 x 50 tensor.
ROWS = {
    "softmax": lambda x: x.flatten(1).softmax(1),
    "one row": lambda x: x / x.norm(),
    "layer norm": lambda x: F.layer_norm(x, (6, 50), x[0], x[1]),
    "group norm": lambda x: F.group_norm(x + 100, 2, x[0, :, 0], x[1, :, 0]).relu(),
    "rows of a slice": lambda x: F.instance_norm(x[:, :5, :45]),
    "two reductions": lambda x: (x - x.amin(2, keepdim=True)) / x.abs().sum(2, keepdim=True),
    "a total that is kept": lambda x: (x / (total := x.exp().sum(2, keepdim=True)), total),
}


def relayed(lag):
    def choose(problem):
        names = [kernel.name for kernel in compile_problem(problem, Settings()).kernels]
        return compile_problem(problem, Settings(schedules=dict.fromkeys(names, Schedule(depth=16, warps=1, lag=lag))))

    return choose


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("name", "lag"), [*((name, 1) for name in ROWS), ("softmax", 100)])
def test_programs_that_share_a_row_meet_afresh_at_each_call(name, lag, target):
    generator = torch.Generator().manual_seed(0)
    draws = [placed([torch.randn(3, 6, 50, generator=generator)], target) for _ in range(2)]
    plan = compiled(ROWS[name], draws[0], target, relayed(lag))
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    assert launch.zeroed
    for tensors in draws:
        assert_like_eager(run(plan, tensors, target), ROWS[name], tensors)
