import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, device_of, left_to_pytorch, problems, traced

from burnish import runtime
from burnish.compiler import Compiler


def weights(*shapes):
    return [torch.randn(shape) / math.prod(shape[1:]) ** 0.5 for shape in shapes]


def network(x, stem, squeeze, middle, depthwise):
    x = F.max_pool2d(F.conv2d(x, stem, stride=2, padding=1).relu(), 3, 1, 1)
    branch = F.conv2d(F.conv2d(x, squeeze).relu(), middle, padding=1)
    joined = torch.cat([x + branch, branch], 1)
    return F.conv2d(joined.tanh(), depthwise, padding=1, groups=64), branch, joined.flatten(2)


def operands():
    return [torch.randn(2, 3, 10, 13), *weights((32, 3, 3, 3), (32, 32, 1, 1), (32, 32, 3, 3), (64, 1, 3, 3))]


@pytest.mark.parametrize("target", TARGETS)
def test_channels_stay_last_between_convolutions_and_results_look_as_in_eager(target):
    plan = check(network, operands(), target, rounding=2**-11 * (target == "cuda"))
    assert not left_to_pytorch(plan)
    _, (_, second, *_) = problems(traced(network, operands(), "cpp"), "cpp")
    assert second.reference.specs[second.reference.inputs[0]].strides[1] == 1


def test_pytorch_may_take_any_region_of_such_a_plan():
    def library(problem):
        return type("Reference", (), {"plan": problem.reference})

    check(network, operands(), "cpp", choose=library)


def normed_by_batch(x, *filters):
    for each in filters:
        x, mean, deviation = torch.native_batch_norm(F.conv2d(x, each) + 500, None, None, None, None, True, 0.1, 1e-5)
        x = x.relu()
    return x, mean, deviation


def test_a_batch_norm_that_stays_with_pytorch_on_a_cpu_is_as_exact_as_eagers():
    tensors = [torch.randn(4, 32, 112, 112), *weights(*[(32, 32, 1, 1)] * 3)]
    plan = check(normed_by_batch, tensors, "cpp", choose=lambda problem: SimpleNamespace(plan=problem.reference))
    convolutions = [step for step in plan.steps if "convolution" in step.op]
    assert [plan.specs[step.reads[0]].strides[1] for step in convolutions] == [1, 1, 1]


def written_in_part(x):
    x = x * 2
    x[:, :4] = 0
    return x


BETWEEN = {
    "a gate for each channel": lambda x: x.mean((2, 3), keepdim=True).sigmoid() * x,
    "a gate for each pixel": lambda x: x.amax(1, keepdim=True) * x,
    "an operand without a batch": lambda x: x[0].flip(0) + x,
    "a transposed operand": lambda x: (x.mT.contiguous().mT + x).contiguous(),
    "untagged activations": lambda x: F.prelu(F.hardswish(x), x[0, :, 0, 0]),
    "masked_fill": lambda x: x.masked_fill(x > 1, 0),
    "where": lambda x: torch.where(x[0, 0] > 0, x, 0),
    "zeros around": lambda x: F.pad(x, (1, 0, 0, 1)),
    "edges around": lambda x: F.pad(x, (1, 0, 0, 1), mode="replicate"),
    "a slice": lambda x: x[:, :, 1:],
    "one channel joined": lambda x: torch.cat([x[:, 1:].relu(), x[:, :1]], 1),
    "a slice joined": lambda x: torch.cat([x, x[:, :, 1:]], 2),
    "a write": written_in_part,
    "resampling": lambda x: F.avg_pool2d(F.interpolate(F.interpolate(x, scale_factor=2), 9, mode="bilinear"), 2),
    "adaptive pools": lambda x: F.adaptive_max_pool2d(F.adaptive_avg_pool2d(x, 4), 3),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("between", BETWEEN)
def test_pytorch_lays_out_every_value_as_foretold(between, batch):
    """Else the judge would refuse every kernel for the region that ends there."""

    def function(x, *filters):
        for weight in filters:
            x = BETWEEN[between](F.conv2d(x, weight))
        return x, F.conv2d(F.conv2d(F.conv2d(x.relu().contiguous(), weight), weight), weight)

    tensors = [torch.randn(batch, 1, 8, 7), *weights((32, 1, 3, 3), *[(32, 32, 1, 1)] * 2)]
    assert_laid_out_as_foretold(function, tensors)


def assert_laid_out_as_foretold(function, tensors):
    plan = traced(function, tensors, "cpp")
    names = tuple(name for step in plan.steps for name in step.writes)
    assert any(name.endswith("_twin") for name in names)
    results = runtime.Executable(replace(plan, outputs=names), device_of("cpp"))(*tensors)
    for name, result in zip(names, results, strict=True):
        pairs = zip(result.shape, result.stride(), plan.specs[name].strides, strict=True)
        assert all(size == 1 or real == foretold for size, real, foretold in pairs), name


ALONG_A_STREAM = {
    "a norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "a scale for each row": lambda x: x.square().mean(-1, keepdim=True).rsqrt() * x,
    "a gate for each feature": lambda x: x[:, :1].sigmoid() * x,
    "a transposed table": lambda x: x[0] + x,
    "every other row of one": lambda x: x.mT.repeat_interleave(2, -1)[..., ::2].mT + x,
    "a view across rows": lambda x: x.mT.flatten(1).view(x.mT.shape).mT,
    "a scan": lambda x: x.cumsum(1),
    "where": lambda x: torch.where(x[0, :, :1] > 0, x, 0),
}


def stream(between):
    def function(x, *layers):
        x = x.mT
        for weight in layers:
            x = (x + F.linear(between(x), weight)).tanh()
        return x

    return function


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("between", ALONG_A_STREAM)
def test_a_transposed_stream_is_laid_out_as_foretold(between, batch):
    tensors = [torch.randn(batch, 8, 5), *weights(*[(8, 8)] * 3)]
    assert_laid_out_as_foretold(stream(ALONG_A_STREAM[between]), tensors)


@pytest.mark.parametrize("target", TARGETS)
def test_a_transposed_stream_runs_in_rows_and_leaves_as_in_eager(target):
    function, tensors = stream(ALONG_A_STREAM["a norm"]), [torch.randn(2, 24, 17), *weights(*[(24, 24)] * 3)]
    assert not left_to_pytorch(check(function, tensors, target))
    _, (_, middle, _) = problems(traced(function, tensors, "cpp"), "cpp")
    assert {middle.reference.specs[name].strides[-1] for name in middle.reference.outputs} == {1}


def test_an_operator_that_stays_with_pytorch_sees_the_layout_that_it_was_traced_with():
    def function(x, *filters):
        for weight in filters:
            x = F.conv2d(x, weight).sort(-1).values
        return x

    plan = check(function, [torch.randn(1, 32, 4, 5), *weights(*[(32, 32, 1, 1)] * 3)], "cpp")
    assert left_to_pytorch(plan) == ["aten.sort.default"] * 3


@pytest.mark.parametrize(
    ("recipe", "image", "weight", "options"),
    [
        ("packed", (2, 19, 7, 9), (40, 19, 1, 1), {}),
        ("packed", (2, 19, 7, 9), (40, 19, 3, 2), {"stride": 2}),
        ("packed", (1, 3, 12, 9), (33, 3, 5, 5), {"stride": (2, 1), "padding": (2, 1)}),
        ("packed", (1, 10, 9, 9), (36, 5, 3, 3), {"dilation": 2, "padding": 1, "groups": 2}),
        ("winograd", (2, 35, 7, 10), (20, 35, 3, 3), {"padding": 1}),
        ("winograd", (1, 32, 9, 6), (48, 32, 3, 3), {"padding": (0, 2)}),
        ("summed", (2, 20, 7, 9), (20, 1, 3, 3), {"padding": 1, "groups": 20}),
    ],
)
def test_a_cpus_recipes_for_channels_last(recipe, image, weight, options):
    """An infinity or a NaN reaches the results whose windows hold it, and no others."""

    def function(x, weight, bias):
        y = F.conv2d(x, weight, bias, **options)
        return torch.where(y.isfinite(), y.relu(), -1.0)

    def choose(problem):
        return next(one for one in Compiler().propose(problem) if one.settings["recipe"] == recipe)

    x = torch.randn(image).contiguous(memory_format=torch.channels_last)
    x[0, 1, 2, 3], x[0, 2, -1, 0] = math.nan, math.inf
    check(function, [x, *weights(weight), torch.randn(weight[0])], "cpp", choose=choose)


def test_a_gpu_keeps_channels_last_through_a_narrow_convolution():
    def function(x, *filters):
        for weight in filters:
            x = F.conv2d(x, weight).relu()
        return x

    def are_last(target):
        plan = traced(function, tensors, target)
        calls = [call for call in plan.steps if call.op == "aten.convolution.default"]
        return [plan.specs[call.writes[0]].strides[1] == 1 for call in calls]

    shapes = (32, 4, 1, 1), (8, 32, 1, 1), (32, 8, 1, 1), (32, 32, 1, 1)
    tensors = [torch.randn(2, 4, 5, 6), *weights(*shapes)]
    assert are_last("interpreter") == [True] * 4
    assert are_last("cpp") == [True, False, True, True]
    check(function, tensors, "interpreter")


def test_a_gpu_stores_no_copy_of_an_input_that_several_convolutions_read():
    def branches(x, *filters):
        return [F.conv2d(x, weight).mean((2, 3)) for weight in filters]

    tensors = [torch.randn(2, 16, 5, 6), *weights(*[(32, 16, 1, 1)] * 3)]
    plan = check(branches, tensors, "interpreter")
    assert not [name for step in plan.steps for name in step.writes if plan.specs[name].shape == (2, 16, 5, 6)]
