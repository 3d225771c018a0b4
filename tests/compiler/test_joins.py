"""Joins, scatters and bags, and what capture respells so that it can be lowered."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, compiled, left_to_pytorch, problems, run, traced

from burnish import runtime
from burnish.capture import trace
from burnish.compiler.compile import Settings, compile_problem
from burnish.core.device import H100
from burnish.core.precision import Precision
from burnish.runtime import gpu


def interactions(dense, weight, ids, *tables):
    bags = [F.embedding_bag(row, table, mode="sum") for row, table in zip(ids, tables, strict=True)]
    features = torch.stack([(dense @ weight).relu(), *bags], 1)
    return features @ features.mT


CASES = {
    "many parts": (
        lambda x: [torch.cat([row.sin() for row in x], 1), torch.stack(list(x), -1).sum(0)],
        lambda: [torch.randn(18, 5, 7)],
    ),
    "many tables": (
        interactions,
        lambda: [torch.randn(9, 4), torch.randn(4, 20), torch.randint(6, (17, 9, 1)), *torch.randn(17, 6, 20)],
    ),
    "empty parts": (
        lambda x: [torch.cat([x.new_empty(0), x.exp()], -2), torch.cat([x[..., :2] * 2, x[..., 5:]], -1)],
        lambda: [torch.randn(2, 3, 4, 5)],
    ),
    "bags": (
        lambda ids, table, scales: [
            F.embedding_bag(ids, table),
            F.embedding_bag(ids.t(), table, mode="sum"),
            F.embedding_bag(ids, table, mode="sum", per_sample_weights=scales),
        ],
        lambda: [torch.randint(11, (7, 5)), torch.randn(11, 19).bfloat16(), torch.randn(7, 5).bfloat16()],
    ),
    "scatters": (
        lambda x, at, values: [x.scatter(1, at, values), x.t().scatter(0, at.t(), 0.1), (x > 0).scatter(-1, at, True)],
        lambda: [torch.randn(7, 13), torch.rand(7, 13).argsort()[:, :3].contiguous(), torch.randn(8, 4)],
    ),
    "a global pool with channels last": (
        lambda x: [x * F.adaptive_avg_pool2d(x, 1).sigmoid(), F.adaptive_avg_pool1d(x.flatten(2), 1) + 1],
        lambda: [torch.randn(3, 5, 4, 7).contiguous(memory_format=torch.channels_last)],
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_eager(name, target):
    function, draw = CASES[name]
    assert not left_to_pytorch(check(function, draw(), target))
    if target == "interpreter":
        runtime.build(compiled(function, draw(), target), H100)


def test_a_scatter_keeps_the_last_value_and_checks_its_indices():
    tensors = [torch.zeros(1, 4), torch.tensor([[2, 0, 2]]), torch.tensor([[1.0, 2.0, 3.0]])]
    plan = compiled(lambda x, at, values: x.scatter(1, at, values), tensors, "cpp")
    assert run(plan, tensors, "cpp")[0].tolist() == [[2, 0, 3, 0]]
    tensors[1][0, 1] = 4
    with pytest.raises(IndexError):
        run(plan, tensors, "cpp")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: torch.cat([x, x.new_empty(0, dtype=torch.float64)]),
        lambda x, ids: torch.cat([x.contiguous(memory_format=torch.channels_last), x.new_empty(0)]),
        lambda x, ids: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        lambda x, ids: F.embedding_bag(ids, x[0, 0], padding_idx=1),
        lambda x, ids: F.embedding_bag(ids[0], x[0, 0], ids.new_tensor([0, 1])),
        lambda x, ids: F.embedding_bag(ids, x[0, 0], mode="max"),
    ],
)
def test_respelling_changes_no_value_type_or_stride(function):
    tensors = [torch.randn(2, 3, 4, 5), torch.tensor([[0, 1, 3], [1, 2, 2]])]
    (result,) = run(trace(function, *tensors), tensors, "cpp")
    torch.testing.assert_close(result, function(*tensors), check_stride=True)


def default(function, tensors):
    """What an H100 starts from, for a function that is one region."""
    _, (problem,) = problems(traced(function, tensors, "interpreter"), "interpreter")
    return compile_problem(replace(problem, precision=Precision(tf32_convolution=True)), Settings("direct"))


def test_a_gpu_loads_the_parts_of_a_join_as_vectors():
    def function(*parts):
        return torch.cat(parts, 1).relu()

    tensors = [torch.randn(2048, 48), torch.randn(2048, 80)]
    plan = check(function, tensors, "interpreter")
    (launch,) = plan.steps
    cubin = gpu.build(gpu.job_for(launch, plan, H100), H100)["binary"]
    assert set(re.findall(r"ld\.global\.(\w+)", Path(cubin).with_suffix(".ptx").read_text())) == {"v4"}


@pytest.mark.parametrize(("count", "is_stored"), [(2, False), (8, True)])
def test_a_join_of_more_parts_than_shared_memory_holds_is_stored_first(count, is_stored):
    def function(weight, *parts):
        return F.conv2d(torch.cat(parts, 1), weight)

    part = torch.empty(2, 64, 128, 128, memory_format=torch.channels_last)
    tensors = [torch.empty(32, 64 * count, 1, 1), *[part] * count]
    plan = default(function, tensors).plan
    assert any(plan.specs[step.writes[0]].shape == (2, 64 * count, 128, 128) for step in plan.steps) == is_stored
    assert all(each.shared_bytes <= H100.local_bytes for each in runtime.resources(plan, H100).values())


def test_the_parts_of_a_join_are_not_taken_for_windows_that_overlap():
    def function(*parts):
        return torch.cat(parts, -1).sum(-1)

    (kernel,) = default(function, [torch.empty(1 << 16, 128, device="meta")] * 2).kernels
    assert not kernel.program.schedule.unroll
    check(function, [torch.randn(9, 128), torch.randn(9, 128)], "interpreter")
