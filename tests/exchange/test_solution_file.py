import runpy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from compiling import TARGETS, assert_like_eager, compiled, device_of, placed, run, traced
from handmade import Target, triton
from torch.nn import functional as F

from burnish.compiler.compile import Settings, compile_problem
from burnish.core.plan import Launch
from burnish.core.problem import Problem
from burnish.exchange.recording import Recorder
from burnish.exchange.solution_file import solution_of


def mixed(x, weight, bias):
    """Kernels of one name, with PyTorch's calls between them, and a result that is not contiguous."""
    ranked = F.linear(x, weight, bias).relu().sort(0).values
    return ranked.amax(0).sort().values.amax(0, keepdim=True), ranked.t().sin()


@pytest.fixture(scope="module")
def recorder():
    with Recorder() as recorder:
        yield recorder


@pytest.fixture
def tensors():
    return [torch.randn(8, 16), torch.randn(32, 16), torch.randn(32)]


def imported(plan, folder):
    (file := folder / "solution.py").write_text(solution_of(plan).source)
    return runpy.run_path(str(file))


@pytest.mark.parametrize("target", TARGETS)
def test_the_compilers_plan_records_back_to_its_like(recorder, tensors, target):
    tensors = placed(tensors, target)
    problem = Problem(traced(mixed, tensors, target, weights=[1, 2]), device_of(target))
    plan = compiled(mixed, tensors, target, weights=[1, 2])
    again = recorder.record(solution_of(plan), problem)
    assert [type(step) for step in again.steps].count(Launch) == [type(step) for step in plan.steps].count(Launch) > 3
    assert_like_eager(run(again, tensors, target), mixed, tensors)


def test_a_reference_records_back_to_itself(recorder, tensors):
    reference = traced(mixed, tensors, "cpp", weights=[1, 2])
    assert recorder.record(solution_of(reference), Problem(reference, device_of("cpp"))).key == reference.key


@pytest.mark.parametrize("target", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_runs_eagerly(tmp_path, tensors, target):
    x, *weights = tensors = placed(tensors, target)
    model = imported(compiled(mixed, tensors, target, weights=[1, 2]), tmp_path)["ModelNew"](*weights)
    assert_like_eager(model(x), mixed, tensors)


def test_helpers_are_shared_if_equal_and_else_kept_apart(recorder):
    def kernel(factor):
        made = triton("scale", "a, b", "i = tl.arange(0, 32)", "tl.store(b + i, outer(tl.load(a + i)))")
        bodies = {"abs": f"tl.abs(x) * {factor}", "outer": "abs(x)"}
        helpers = "".join(f"@triton.jit\ndef {name}(x):\n    return {body}\n" for name, body in bodies.items())
        return replace(made, source=made.source.replace("@triton.jit", f"{helpers}@triton.jit"))

    target = Target("triton", "cpu")
    launches = [
        Launch(kernel(factor), (old,), (new,)) for factor, old, new in ((2, "x", "a"), (3, "a", "b"), (2, "b", "c"))
    ]
    solution = solution_of(target.plan("x", launches, "c"))
    assert solution.source.count("@triton.jit") == 6
    x = target.randn()
    problem = Problem(traced(lambda x: x.abs() * 12, [x], "interpreter"), target.device)
    torch.testing.assert_close(run(recorder.record(solution, problem), [x], "interpreter")[0], x.abs() * 12)


def test_repeated_launches_are_a_loop(recorder):
    target = Target("triton", "cpu")
    sums = ["x", *(f"sum{turn}" for turn in range(20))]
    plan = target.plan("x", [target.add(old, "x", new) for old, new in pairwise(sums)], sums[-1:])
    solution = solution_of(plan)
    assert solution.source.count("add[") <= 2
    x = target.randn()
    problem = Problem(traced(lambda x: x * 21, [x], "interpreter"), target.device)
    torch.testing.assert_close(run(recorder.record(solution, problem), [x], "interpreter")[0], x * 21)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_kernel_with_descriptors_brings_their_allocator(recorder, tmp_path, target):
    tensors = placed([torch.randn(16, 4096), torch.randn(16, 4096)], target)
    plan = compiled(F.linear, tensors, target, choose=lambda problem: compile_problem(problem, Settings("halves")))
    assert solution_of(plan).source.count("set_allocator") == 1
    again = recorder.record(solution_of(plan), Problem(traced(F.linear, tensors, target), device_of(target)))
    assert_like_eager(run(again, tensors, target), F.linear, tensors)
    if target == "cuda":
        assert_like_eager([imported(plan, tmp_path)["ModelNew"]()(*tensors)], F.linear, tensors)
