"""Reductions over all pairs of points, and sweeps of a stencil."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, problems, traced

from burnish.compiler.compile import Settings, compile_problem
from burnish.core.plan import Launch


def forces(a, b):
    offsets = b[None] - a[:, None]
    return (offsets * (offsets.square().sum(-1, keepdim=True) + 0.1).rsqrt() ** 3).sum(1)


PAIRWISE = {
    "forces": forces,
    "nearest": lambda a, b: (a[:, None] - b).abs().sum(-1).min(1),
    "widest coordinate": lambda a, b: (a[:, None] - b).argmax(-1).sum(0),
    "smoothing": lambda a, b: ((-(a[:, None] - b).square().sum(-1)).softmax(1)[..., None] * b).sum(1),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", PAIRWISE)
def test_pairs_of_points(function, target):
    check(PAIRWISE[function], [torch.randn(131, 3), torch.randn(200, 3)], target)


def test_a_gpu_writes_coordinates_out_and_tiles_both_sets():
    points = [torch.empty(16384, 3, device="meta") for _ in range(2)]
    _, (problem,) = problems(traced(forces, points, "interpreter"), "interpreter")
    (kernel,) = compile_problem(problem, Settings()).kernels
    assert sorted(tiling.tile for tiling in kernel.program.tilings.values()) == [16, 128]


def sweeps(field, source):
    for _ in range(4):
        u = F.pad(field, (1, 1, 1, 1))
        field = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source) / 4
    return field


@pytest.mark.parametrize("target", TARGETS)
def test_a_stencil_is_stored_whole_after_every_other_sweep(target):
    plan = check(sweeps, [torch.randn(9, 21), torch.randn(9, 21)], target)
    assert [plan.specs[step.writes[0]].shape for step in plan.steps if isinstance(step, Launch)] == [(9, 21)] * 2
