"""Windows that are written out for a patch of results, as a GPU's pools and depthwise convolutions are."""

from dataclasses import replace

import pytest
import torch
from compiling import TARGETS, assert_like_eager, check, compiled, placed, problems, run, traced
from torch.nn import functional as F

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.schedule import Schedule, model_of
from burnish.compiler.unroll import first_of_each_row
from burnish.core.device import H100
from burnish.core.plan import Symbol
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
    "pool of channels last": (lambda x: F.avg_pool2d(x, 3, 1, 1), [last(randn(2, 32, 5, 6))]),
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
        stores = max(kernel.source.count("tl.store") for kernel in plan.kernels)
        assert stores > 1 or schedule.rows == 1 or not schedule.unroll
        check(function, tensors, target, choose=lambda _, plan=plan: Candidate(plan, "test", {}))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("case", CASES)
def test_patches_that_overhang_compute_the_same(case, target):
    patches = [Schedule(4, 128, stages=2, unroll=64), Schedule(6, 256, group=2, unroll=3)]
    check_with(*CASES[case], target, lambda _: patches)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("case", ["padded", "channels last"])
def test_every_neighbour_computes_the_same(case, target):
    def neighbours(kernel):
        start = replace(kernel.program.schedule, rows=2)
        others = model_of(H100).neighbours(kernel.nest, start)
        assert start.unroll and {bool(other.unroll) for other in others} == {True, False}
        return others

    check_with(*CASES[case], target, neighbours)


@pytest.mark.parametrize("target", GPUS)
def test_a_filter_of_31_by_31(target):
    function, tensors = depthwise(randn(1, 2, 4, 14), (31, 31), padding=15)
    check_with(function, tensors, target, lambda kernel: [replace(kernel.program.schedule, rows=2)])


def kernels_at_size(function, *shapes, layout=torch.contiguous_format):
    tensors = [torch.empty(shape, device="meta", memory_format=layout) for shape in shapes]
    _, (problem,) = problems(traced(function, tensors, "interpreter"), "interpreter")
    return compile_problem(problem, Settings("summed")).kernels


@pytest.mark.parametrize(("size", "padding"), [((3, 3), 1), ((3, 1), 0), ((7, 7), 3)])
def test_the_results_of_a_patch_share_their_loads(size, padding):
    shapes = (16, 64, 128, 128), (64, 1, *size)
    (kernel,) = kernels_at_size(lambda x, w: F.conv2d(x, w, padding=padding, groups=64), *shapes)
    nest = kernel.program.nest
    rows = len(first_of_each_row(nest.loads))
    assert len(nest.stores) >= 8 and rows == len(nest.stores) + size[0] - 1


def test_a_pool_that_is_stored_for_a_norm_keeps_its_channels_last():
    def function(x):
        return F.max_pool2d(x, 3, 1, 1).softmax(1)

    pool, *_ = kernels_at_size(function, (16, 64, 56, 56), layout=torch.channels_last)
    assert pool.program.schedule.unroll and pool.nest.writes[0].strides[1].constant == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", ["channels last", "pool of channels last"])
def test_windows_that_are_stored_with_channels_last_compute_the_same(case, target):
    inner, tensors = CASES[case]

    def unfused(problem):
        choices = compile_problem(problem, Settings("summed")).choices
        return Candidate(compile_problem(problem, Settings("summed", choices)).plan, "test", {})

    check(lambda *tensors: inner(*tensors) * 2, tensors, target, choose=unfused)


@pytest.mark.parametrize("target", GPUS)
def test_patches_serve_every_size_of_a_range(target):
    def pool(x):
        return F.avg_pool2d(x, 3, 1, 1)

    def in_patches(problem):
        (kernel,) = compile_problem(problem, Settings()).kernels
        schedule = Schedule(6, 128, group=2, unroll=9)
        return Candidate(compile_problem(problem, Settings(schedules={kernel.name: schedule})).plan, "test", {})

    symbols = [(0, 2, Symbol("height", 3, 40, 12)), (0, 3, Symbol("width", 3, 40, 20))]
    plan = compiled(pool, placed([randn(2, 2, 12, 20)], target), target, in_patches, symbols=symbols)
    assert plan.kernels[0].source.count("tl.store") == 6
    for size in [(3, 3), (13, 20), (17, 7)]:
        tensors = placed([randn(2, 2, *size)], target)
        assert_like_eager(run(plan, tensors, target), pool, tensors)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("shape", "size"), [((1, 67, 7, 7), 7), ((1, 3, 35, 90), 11)])
def test_lanes_that_share_a_window_compute_the_same(shape, size, target):
    def pool(x):
        return F.avg_pool2d(x, size)

    (large,) = kernels_at_size(pool, (4096, *shape[1:]))
    assert large.program.schedule.depth == 16
    check_with(pool, [randn(*shape)], target, lambda _: [large.program.schedule])
