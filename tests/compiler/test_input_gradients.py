"""The gradient of a convolution's input, as a convolution that has a norm's backward sums in its epilogue."""

import pytest
import torch
from compiling import TARGETS, check, compiled, traced

from burnish import runtime
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.training.convolutions import with_input_gradients_apart
from burnish.core.device import H100, Device
from burnish.core.plan import Launch, op_names

aten = torch.ops.aten


def images(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("window", "mask", "ops"),
    [
        ({}, [True] * 3, ("convolution_backward", "convolution")),
        ({"padding": 3, "groups": 2}, [True, True, False], ("convolution_backward", "convolution")),
        ({"padding": 1, "dilation": 2}, [True, False, False], ("convolution",)),
        ({}, [False, True, False], ("convolution_backward",)),
        ({"stride": 2}, [True] * 3, ("convolution_backward",)),
    ],
)
def test_it_is_the_same_gradient_and_lies_alike(window, mask, ops):
    layer, x = torch.nn.Conv2d(4, 6, (3, 2), **window).requires_grad_(False), images(2, 4, 9, 8)
    numbers = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups

    def gradients(*tensors):
        return [each for each, is_wanted in zip(backward(*tensors), mask, strict=True) if is_wanted]

    def backward(gradient, x, weight):
        return aten.convolution_backward(gradient, x, weight, [6], *numbers, mask)

    tensors = torch.randn_like(layer(x)), x, layer.weight
    plan = with_input_gradients_apart(traced(gradients, tensors, "cpp"))
    assert op_names(plan) == ops
    found = runtime.Executable(plan, Device.of("cpu"))(*tensors)
    torch.testing.assert_close([*found], gradients(*tensors), check_stride=True)


def back_through(is_residual):
    def function(gradient, weight, other, result, x, mean, deviation, scale):
        gradient = torch.nn.functional.conv_transpose2d(gradient, weight, padding=1)
        gradient = aten.threshold_backward(gradient + other if is_residual else gradient, result, 0)
        norms = aten.native_batch_norm_backward(gradient, x, scale, None, None, mean, deviation, True, 1e-5, [True] * 3)
        return [*norms, *[gradient] * is_residual]

    return function


def operands(batch, channels, side, dtype):
    gradient, other, result, x = (images(batch, channels, side, side, dtype=dtype) for _ in range(4))
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    weight, scale = images(channels, channels, 3, 3, dtype=dtype) / 9, torch.randn(channels)
    return gradient, weight, other, result, x, mean, variance.rsqrt(), scale


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("is_residual", [False, True])
def test_the_norms_backward_after_it_is_right(is_residual, target):
    check(back_through(is_residual), operands(3, 16, 15, torch.float16), target)


@pytest.mark.parametrize("is_residual", [False, True])
def test_both_of_the_norms_sums_are_in_its_epilogue(is_residual):
    plan = compiled(back_through(is_residual), operands(16, 64, 56, torch.bfloat16), "interpreter")
    product, finish = (step for step in plan.steps if isinstance(step, Launch) and plan.inputs[4] in step.reads)
    assert "tl.dot" in product.kernel.source and "tl.sum" not in finish.kernel.source
    assert not any(each.spilled_bytes for each in runtime.resources(plan, H100).values())


def with_moments(x, weight):
    return (y := torch.conv2d(x, weight)), *torch.var_mean(y.float(), (0, 2, 3))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_thread_takes_its_own_rows_for_the_statistics_of_the_forward_pass(target):
    x, weight = images(3, 32, 55, 55, dtype=torch.float16), images(128, 32, 1, 1, dtype=torch.float16) / 6
    settings = []

    def default(problem):
        made = compile_problem(problem, Settings())
        settings.extend(kernel.program.schedule for kernel in made.kernels if kernel.nest.matmuls)
        return made

    check(with_moments, [x, weight], target, choose=default)
    assert [(each.swap, each.columns) for each in settings] == [(True, 128)]


@pytest.mark.parametrize("target", TARGETS[1:])
def test_two_norms_of_one_gradient_have_their_sums_in_one_epilogue(target):
    def function(gradient, weight, other, result, x, mean, deviation, scale):
        gradient = aten.threshold_backward(torch.nn.functional.conv_transpose2d(gradient, weight, padding=1), result, 0)
        rest = scale, None, None, mean, deviation, True, 1e-5, [True] * 3
        return [part for each in (x, other) for part in aten.native_batch_norm_backward(gradient, each, *rest)]

    check(function, operands(3, 16, 15, torch.float16), target)
    plan = compiled(function, operands(16, 64, 56, torch.bfloat16), "interpreter")
    readers = [step for step in plan.steps if isinstance(step, Launch) and {*plan.inputs[2:5:2]} & {*step.reads}]
    assert ["tl.sum" in each.kernel.source for each in readers] == [True, False]
