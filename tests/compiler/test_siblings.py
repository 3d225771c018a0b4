"""Kernels that only read the same become one."""

from dataclasses import replace

import pytest
import torch
from compiling import TARGETS, check, compiled, placed, problems, traced

from burnish import runtime
from burnish.compiler import Compiler
from burnish.compiler.compile import Settings, compile_problem
from burnish.core.device import H100
from burnish.core.plan import Launch, Symbol

aten = torch.ops.aten


def norm_backward(gradient, x, mean, deviation, weight):
    return aten.native_layer_norm_backward(gradient, x, x.shape[-1:], mean, deviation, weight, weight, [True] * 3)


def operands(rows, width, dtype=torch.float32):
    gradient, x, weight = (torch.randn(shape, dtype=dtype) for shape in ((rows, width), (rows, width), (width,)))
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    return gradient, x, mean, variance.rsqrt(), weight


def passes(plan):
    """The launches that read the first input."""
    return sum(isinstance(step, Launch) and plan.inputs[0] in step.reads for step in plan.steps)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "width"), [(300, 128), (133, 301)])
def test_a_norms_backward_reads_its_rows_once(target, rows, width):
    assert passes(check(norm_backward, operands(rows, width), target)) == 1


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_norms_backward_may_fetch_its_rows_ahead(target):
    def ahead(problem):
        first, *_ = compile_problem(problem, Settings()).kernels
        schedule = replace(first.program.schedule, depth=512, split=7, stages=3)
        return compile_problem(problem, Settings(schedules={first.name: schedule}))

    plan = check(norm_backward, operands(133, 304), target, choose=ahead)
    assert "num_stages=3" in plan.steps[0].kernel.source


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_that_its_host_needs_stays_apart(target):
    def centred(x):
        total = x.sum(0)
        return total, (x * total).softmax(1), x.square().sum(0)

    assert passes(check(centred, [torch.randn(260, 130) / 16], target)) > 1


@pytest.mark.parametrize("target", TARGETS)
def test_every_neighbour_is_right_and_one_keeps_them_apart(target):
    tensors = operands(140, 256)
    (problem,) = problems(traced(norm_backward, placed(tensors, target), target), target)[1]
    choices = compile_problem(problem, Settings()).choices
    apart = Settings(against=tuple(choice for choice in choices if choice.endswith("_beside")))
    assert passes(compile_problem(problem, apart).plan) == 3
    for number in range(0, 8, 2):

        def neighbour(problem, number=number):
            return Compiler().neighbours(problem, Compiler().propose(problem)[0])[number]

        check(norm_backward, tensors, target, choose=neighbour)


def test_a_norm_over_long_columns_takes_two_passes_on_a_gpu():
    plan = traced(lambda x: (x - x.mean(0)).relu(), [torch.empty(50_000, 256)], "interpreter")
    (problem,) = problems(plan, "interpreter")[1]
    assert passes(Compiler().propose(problem)[0].plan) == 2


def gate_backward(gradient, gate, up):
    return gradient * torch.nn.functional.silu(gate), aten.silu_backward(gradient * up, gate)


def launches(plan):
    return sum(isinstance(step, Launch) for step in plan.steps)


@pytest.mark.parametrize("target", TARGETS)
def test_both_gradients_of_a_gate_are_one_kernel(target):
    assert launches(check(gate_backward, [torch.randn(3, 111, 130) for _ in range(3)], target)) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_both_gradients_of_a_gate_are_a_products_epilogue(target):
    def backward(gradient, weight, gate, up):
        return gate_backward((gradient @ weight).view_as(gate), gate, up)

    tensors = [torch.randn(shape) for shape in ((256, 16), (16, 160), (2, 128, 160), (2, 128, 160))]
    plan = check(backward, tensors, target)
    large = {name for step in plan.steps if isinstance(step, Launch) for name in step.writes}
    assert sum(torch.Size(plan.specs[name].shape).numel() == 256 * 160 for name in large) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x.exp(), (x.T * y).contiguous()),
        lambda x, y: (x.exp(), x.flip(0) * y, x.roll(1, 1).sin()),
        lambda x, y: (first := x.exp(), first.sum(0) * x, x[:, :96] * y[:, :96]),
        lambda x, y: (x.T.exp(), x * y, x.view(96, -1) + 1, (x > y).long(), x.cos(), x.sin()),
    ],
)
def test_results_that_lie_or_read_otherwise_keep_their_values(function, target):
    check(function, [torch.randn(192, 192) for _ in range(2)], target)


def test_an_epilogue_with_both_gradients_does_not_spill():
    def backward(gradient, weight, gate, up):
        return gate_backward(gradient @ weight, gate, up)

    shapes = (8192, 2048), (2048, 8192), (8192, 8192), (8192, 8192)
    plan = compiled(backward, [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes], "interpreter")
    assert [each.spilled_bytes for each in runtime.resources(plan, H100).values()] == [0]


def residual_norm_backward(first, second, result, x, mean, deviation, weight):
    gradient = aten.threshold_backward(first + second, result, 0)
    arguments = gradient, x, weight, None, None, mean, deviation, True, 1e-5, [True] * 3
    return gradient, *aten.native_batch_norm_backward(*arguments)


def images(count, shape, dtype=torch.float32):
    return [torch.randn(shape).to(dtype, memory_format=torch.channels_last) for _ in range(count)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_of_what_another_sums_kernel_stores_joins_it(target):
    tensors = [*images(4, (5, 24, 17, 19)), torch.randn(24), torch.rand(24), torch.randn(24)]
    plan = check(residual_norm_backward, tensors, target)
    readers = [step for step in plan.steps if isinstance(step, Launch) and plan.inputs[3] in step.reads]
    assert len(readers) <= 2 and plan.inputs[0] in readers[0].reads


def test_a_batch_norms_backward_is_three_launches_that_do_not_spill():
    large = [torch.empty(64, 256, 56, 56, dtype=torch.bfloat16, memory_format=torch.channels_last) for _ in range(4)]
    plan = compiled(residual_norm_backward, [*large, *(torch.empty(256) for _ in range(3))], "interpreter")
    assert launches(plan) == 3
    assert not any(each.spilled_bytes for each in runtime.resources(plan, H100).values())


def test_a_norms_backward_after_a_product_still_reads_its_rows_once():
    def backward(above, matrix, x, *rest):
        gradient, *others = norm_backward(above @ matrix, x, *rest)
        return gradient, gradient.sum(0), *others

    shapes = (12608, 3072), (3072, 768), (12608, 768), (12608, 1), (12608, 1), (768,)
    plan = compiled(backward, [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes], "interpreter")
    assert sum(isinstance(step, Launch) and plan.inputs[2] in step.reads for step in plan.steps) == 1
    assert [len(step.writes) for step in plan.steps if isinstance(step, Launch)] == [1, 4, 3]
    assert not any(each.spilled_bytes for each in runtime.resources(plan, H100).values())


@pytest.mark.parametrize("target", TARGETS)
def test_a_norms_backward_with_the_sum_of_its_result_is_right(target):
    def backward(*tensors):
        gradient, *others = norm_backward(*tensors)
        return gradient, gradient.sum(0), *others

    assert passes(check(backward, operands(133, 301), target)) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_norm_returns_its_statistics_from_its_own_kernel(target):
    def forward(x, weight):
        return aten.native_layer_norm(x, [300], weight, weight, 1e-5)

    assert launches(check(forward, [torch.randn(7, 40, 300), torch.randn(300)], target)) == 1


def running(x, weight, mean, variance):
    return aten._native_batch_norm_legit_functional(x, weight, weight, mean, variance, True, 0.1, 1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("convolves", [False, True])
def test_running_statistics_take_no_launch_of_their_own(convolves, target):
    def forward(x, filters, *rest):
        return running(torch.conv2d(x, filters) if convolves else x, *rest)

    tensors = [*images(1, (6, 32, 20, 21)), torch.randn(32, 32, 1, 1), *(torch.rand(32) for _ in range(3))]
    plan = check(forward, tensors, target)
    (writer,) = (step for step in plan.steps if isinstance(step, Launch) and plan.outputs[-1] in step.writes)
    assert "moments" in writer.kernel.name and plan.outputs[-2] in writer.writes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "finish",
    [
        lambda total, y: total.flip(0) + 1,
        lambda total, y: total.roll(1, 0) * total,
        lambda total, y: total.view(8, 24).T.contiguous().exp(),
        lambda total, y: total.view(8, 24) + y[0, :24],
        lambda total, y: total + (y * total.T).sum(1, keepdim=True),
        lambda total, y: torch.nn.functional.pad(total[1:], (0, 0, 1, 0)),
    ],
)
def test_work_on_a_sum_that_lies_or_reads_otherwise_keeps_its_values(finish, target):
    def function(x, y):
        total = x.mean(1, keepdim=True)
        return x * total, finish(total, y), finish(total * 2, y)

    check(function, [torch.randn(192, 192) for _ in range(2)], target)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("rows", "width"), [(132, 768), (1046, 64), (530, 77)])
def test_a_gpu_sums_short_columns_in_one_launch(rows, width, target):
    assert launches(check(lambda x: x.sum(0), [torch.randn(rows, width)], target)) == 1


def test_columns_that_may_grow_long_are_still_shared_among_programs():
    rows = Symbol("rows", 2, 1_000_000, 200)
    assert launches(compiled(lambda x: x.sum(0), [torch.empty(200, 400)], "interpreter", symbols=[(0, 0, rows)])) == 2


@pytest.mark.parametrize(
    ("function", "tensors", "stages"),
    [
        (norm_backward, lambda: operands(8192, 768, torch.bfloat16), 3),
        (norm_backward, lambda: operands(2048, 8192), 1),
        (lambda x, y: (x * y).sum(0), lambda: [*torch.randn(2, 1 << 15, 192, dtype=torch.bfloat16)], 3),
    ],
)
def test_long_sums_across_rows_fetch_ahead_if_two_programs_still_fit(function, tensors, stages):
    (problem,) = problems(traced(function, tensors(), "interpreter"), "interpreter")[1]
    made = compile_problem(problem, Settings())
    schedule, used = made.kernels[0].program.schedule, runtime.resources(made.plan, H100)[made.plan.steps[0].kernel]
    assert (schedule.lanewise, schedule.stages) == (True, stages)
    assert not used.spilled_bytes and 2 * used.shared_bytes <= H100.local_bytes


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_long_sum_across_rows_may_look_up_its_factors(target):
    rows = 3000 if target == "interpreter" else 1 << 16
    tensors = [torch.randn(rows, 96), torch.randn(50, 96), torch.randint(50, (rows,))]
    check(lambda x, table, picks: (x * table[picks]).sum(0), tensors, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_norms_backward_also_stores_its_result_again_in_that_pass(target):
    def function(gradient, x, mean, deviation, weight):
        return *norm_backward(gradient, x, mean, deviation, weight)[:2], (x - mean) * deviation * weight

    plan = check(function, operands(300, 128), target)
    assert sum(isinstance(step, Launch) and plan.inputs[1] in step.reads for step in plan.steps) == 1


def test_a_row_that_a_whole_tile_shares_does_not_pass_through_shared_memory():
    tensors = [torch.randn(shape, dtype=torch.bfloat16) for shape in ((512, 32, 128), (512, 1, 128))]
    (problem,) = problems(traced(torch.mul, tensors, "interpreter"), "interpreter")[1]
    (used,) = runtime.resources(compile_problem(problem, Settings()).plan, H100).values()
    assert used.shared_bytes == 0
