"""Kernels that only read the same become one."""

import pytest
import torch
from compiling import TARGETS, check, compiled, placed, problems, traced

from burnish import runtime
from burnish.compiler import Compiler
from burnish.compiler.compile import Settings, compile_problem
from burnish.core.device import H100
from burnish.core.plan import Launch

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
