"""How many kernels ordinary code becomes, and what they are given."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, placed, problems, run, traced
from handmade import CPU, call, spec

from burnish import runtime
from burnish.compiler import partition
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.explain import explain
from burnish.core.device import H100
from burnish.core.plan import Call, Launch, Plan, Symbol
from burnish.core.problem import Region


def residual_norm(x, y):
    total = x + y
    return total, F.layer_norm(total, total.shape[-1:])


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: F.gelu(x * y + 1).T.contiguous(), [(300, 200), (200,)]),
        (residual_norm, [(300, 200), (300, 200)]),
        (lambda x: F.group_norm(x, 4).relu(), [(64, 16, 5, 5)]),
        (lambda x: (x - x.mean(1, keepdim=True)).square().mean(1), [(300, 200)]),
        (lambda x: x.mean(1) / x.amax(1), [(300, 200)]),
    ],
)
def test_one_kernel_does_it_all(function, shapes, target):
    plan = compiled(function, [torch.randn(shape) for shape in shapes], target)
    assert [type(step) for step in plan.steps] == [Launch]


def test_a_narrow_matmul_takes_its_prologue_and_a_norm_of_its_rows():
    def block(x, weight, residual):
        return F.layer_norm(F.linear(x.sigmoid(), weight) + residual, (64,))

    tensors = [torch.randn(shape).bfloat16() for shape in [(500, 96), (64, 96), (500, 64)]]
    assert len(compiled(block, tensors, "interpreter").steps) == 1


def test_equal_layers_are_equal_regions():
    def layers(x, *weights):
        for weight in weights:
            x = F.gelu(F.linear(x, weight))
            x = F.scaled_dot_product_attention(x, x, x).contiguous()
        return x

    _, found = problems(traced(layers, [torch.randn(1, 2, 5, 8), *torch.randn(3, 8, 8)], "cpp"), "cpp")
    matmuls = [p for p in found if any("mm" in step.op for step in p.reference.steps)]
    assert (len(matmuls), len({problem.key for problem in matmuls})) == (3, 1)


def test_no_region_reaches_across_a_write_to_its_input():
    steps = call("mul.Tensor", "x", 2, to="before"), call("neg_.default", "x", to="same")
    steps += (call("add.Tensor", "before", "x", to="out"),)
    plan = Plan(("x",), steps, ("out",), dict.fromkeys(["x", "before", "same", "out"], spec(5)))
    assert [type(part) for part in partition(plan, CPU)] == [Region, Call, Region]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reduction", [lambda y: y.softmax(1), lambda y: y.mean(0)])
def test_one_kernel_serves_three_batch_sizes(reduction, target):
    def layer(x, weight):
        return reduction(F.gelu(F.linear(x, weight)))

    x, weight = placed([torch.randn(8, 40), torch.randn(24, 40)], target)
    plan = compiled(layer, [x, weight], target, symbols=[(0, 0, Symbol("batch", 2, 4096, 8))])
    assert all(isinstance(step, Launch) for step in plan.steps)
    for batch in (2, 37, 300):
        tensors = placed([torch.randn(batch, 40), weight], target)
        assert_like_eager(run(plan, tensors, target), layer, tensors)


def test_offsets_past_two_billion_are_wide():
    def source(rows):
        plan = compiled(lambda x: x.softmax(1), [torch.empty(rows, 1 << 16, device="meta")], "interpreter")
        runtime.build(plan, H100)
        return plan.kernels[0].source

    assert "int64" in source(1 << 16)
    assert "int64" not in source(1 << 14)


@pytest.mark.gpu
def test_the_last_element_past_two_billion_is_right():
    x = torch.zeros((1 << 15) + 1, 1 << 16, dtype=torch.int8, device="cuda")
    x[-1, -2] = 5
    plan = compiled(lambda x: (x + 1, x.argmax(1)), [x], "cuda")
    more, places = run(plan, [x], "cuda")
    assert (more[-1, -2].item(), more[-1, -1].item(), places[-1].item()) == (6, 1, (1 << 16) - 2)


def test_every_stage_prints():
    tensors = [torch.randn(40, 200), torch.randn(300, 200)]
    _, (problem,) = problems(traced(lambda x, w: F.linear(x, w).logsumexp(1), tensors, "interpreter"), "interpreter")
    text = explain(compile_problem(problem, Settings("halves")))
    for expected in ["OnlineSoftmax() over i1", "+= dot over i2", "anywhere:", "tl.dot(", "# plan"]:
        assert expected in text


def kernels_for(function, *shapes):
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    _, (problem,) = problems(traced(function, tensors, "interpreter"), "interpreter")
    return compile_problem(problem, Settings()).kernels


def test_a_thread_holds_all_the_terms_of_a_short_sum_across_rows():
    def mixed(answers, shares):
        return (answers * shares).sum(1)

    (kernel,) = kernels_for(mixed, (2048, 8, 2048), (2048, 8, 1))
    schedule = kernel.program.schedule
    assert (schedule.depth, schedule.columns) == (8, 4 * 32 * schedule.warps)
    check(mixed, [torch.randn(140, 8, 512), torch.randn(140, 8, 1)], "interpreter")


@pytest.mark.parametrize("target", TARGETS)
def test_padding_masks_no_broadcast_operand_that_stays_in_bounds(target):
    def function(x, by_row, by_plane):
        return F.pad(x * by_row * by_plane, (1, 2, 3, 1), value=7)

    shapes = (4, 6, 20), (6, 1), (4, 1, 1)
    (kernel,) = kernels_for(function, *shapes)
    masked = {load.buffer.elements.typical: bool(load.mask.margins) for load in kernel.nest.loads}
    assert masked == {4 * 6 * 20: True, 6: True, 4: False}
    check(function, [torch.randn(shape) for shape in shapes], target)
