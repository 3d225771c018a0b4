"""Windows that are written out for a patch of results, as a GPU's pools and depthwise convolutions are."""

import pytest
import torch
from compiling import TARGETS, check, placed, problems, traced
from torch.nn import functional as F

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.schedule import Schedule
from burnish.core.problem import Candidate

GPUS = TARGETS[1:]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def depthwise(x, size, transposed=False, filters=1, channels=1, **options):
    groups, convolve = x.shape[1] // channels, F.conv_transpose2d if transposed else F.conv2d
    weight = randn(groups * filters, channels, *size).to(x.dtype)
    return lambda x, w, b: convolve(x, w, b, groups=groups, **options).relu(), [x, weight, weight[:, 0, 0, 0] + 1]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def with_holes(x):
    x.view(-1)[::37], x.view(-1)[5::11] = torch.nan, -torch.inf
    return x


CASES = {
    "dilated max": (lambda x: F.max_pool1d(x, 8, 1, 4, 3), [with_holes(randn(3, 3, 70))]),
    "max with places": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [with_holes(randn(1, 3, 21, 18))]),
    "ceiled average": (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), [randn(1, 2, 8, 10, 17)]),
    "wide average": (lambda x: F.avg_pool2d(x, 11), [randn(1, 3, 35, 90)]),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (5, 9)), [randn(1, 3, 17, 20)]),
    "padded": depthwise(randn(2, 3, 11, 13), (3, 3), padding=1),
    "unpadded": depthwise(randn(1, 3, 13, 16), (3, 5)),
    "column": depthwise(randn(1, 3, 13, 16), (3, 1)),
    "strided": depthwise(randn(1, 3, 21, 19), (3, 3), stride=2, padding=2, dilation=2),
    "channels last": depthwise(last(randn(1, 16, 7, 9)), (3, 3), padding=1),
    "bfloat16": depthwise(last(randn(1, 16, 7, 9).bfloat16()), (3, 3), padding=1),
    "two filters": depthwise(randn(1, 3, 9, 11), (3, 3), filters=2),
    "two channels": depthwise(randn(1, 4, 9, 11), (3, 3), filters=2, channels=2, padding=1),
    "transposed": depthwise(randn(1, 3, 7, 9), (3, 4), True, stride=2, padding=1),
    "transposed with gaps": depthwise(randn(1, 3, 5, 6), (4, 2), True, stride=3, output_padding=1),
}


def window_of(function, tensors, target):
    """The problem, and its kernel that has windows."""
    _, (problem,) = problems(traced(function, tensors, target), target)
    return problem, next(k for k in compile_problem(problem, Settings("summed")).kernels if k.nest.reduces)


def check_with(function, tensors, target, schedules):
    tensors = placed(tensors, target)
    problem, kernel = window_of(function, tensors, target)
    for schedule in schedules(kernel):
        plan = compile_problem(problem, Settings("summed", schedules={kernel.name: schedule})).plan
        check(function, tensors, target, choose=lambda _, plan=plan: Candidate(plan, "test", {}))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("case", CASES)
def test_patches_that_overhang_compute_the_same(case, target):
    patches = [Schedule(4, 128, stages=2, unroll=64), Schedule(6, 256, group=2, unroll=3)]
    check_with(*CASES[case], target, lambda _: patches)
