"""Long rows that many programs share, and that are read from memory once."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, placed, problems, run, traced

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.schedule import Schedule
from burnish.core.plan import Launch

GPUS = TARGETS[1:]

# Functions of a 2 x 6 x 20 tensor.
ROWS = {
    "softmax": lambda x: x.flatten(1).softmax(1),
    "one row": lambda x: x / x.norm(),
    "layer norm": lambda x: F.layer_norm(x, (6, 20), x[0], x[1]),
    "group norm": lambda x: F.group_norm(x + 100, 2, x[0, :, 0], x[1, :, 0]).relu(),
    "rows of a slice": lambda x: F.instance_norm(x[:, :5, :19]),
    "a residual": lambda x: F.rms_norm(x + x.flip(0).sin(), (6, 20)),
    "two reductions": lambda x: (x - x.amin(2, keepdim=True)) / x.abs().sum(2, keepdim=True),
    "a total that is kept": lambda x: (x / (total := x.exp().sum(2, keepdim=True)), total),
}


def in_shares(problem):
    names = [kernel.name for kernel in compile_problem(problem, Settings()).kernels]
    return compile_problem(problem, Settings(schedules=dict.fromkeys(names, Schedule(depth=16, warps=1, meet=True))))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", ROWS)
def test_programs_that_share_a_row_meet_afresh_at_each_call(name, target):
    """The interpreter runs them one after another, so there the first of each row waits in vain."""
    generator = torch.Generator().manual_seed(0)
    draws = [placed([torch.randn(2, 6, 20, generator=generator)], target) for _ in range(2)]
    plan = compiled(ROWS[name], draws[0], target, in_shares)
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    assert launch.zeroed
    for tensors in draws:
        assert_like_eager(run(plan, tensors, target), ROWS[name], tensors)


@pytest.mark.parametrize(("length", "meets"), [(16384, False), (65535, True), (1 << 21, True), (1 << 22, False)])
def test_by_default_a_row_is_shared_only_by_programs_that_can_all_run_at_once(length, meets):
    plan = traced(lambda x: x.softmax(1), [torch.empty(512, length, device="meta")], "interpreter")
    (problem,) = problems(plan, "interpreter")[1]
    schedules = [kernel.program.schedule for kernel in compile_problem(problem, Settings()).kernels]
    assert any(schedule.meet for schedule in schedules) == meets


def test_a_sum_that_needs_the_peak_is_no_meeting():
    def function(x):
        return x / (x - (peak := x.amax(2, keepdim=True))).abs().sum(2, keepdim=True), peak

    x = torch.randn(2, 6, 20, generator=torch.Generator().manual_seed(0))
    assert_like_eager(run(compiled(function, [x], "interpreter", in_shares), [x], "interpreter"), function, [x])


def test_shares_of_one_element_are_no_meeting():
    def choose(problem):
        (kernel,) = compile_problem(problem, Settings()).kernels
        return compile_problem(problem, Settings(schedules={kernel.name: Schedule(meet=True)}))

    check(lambda x: x.softmax(1), [torch.randn(2, 5)], "interpreter", choose=choose)
