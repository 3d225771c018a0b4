import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, left_to_pytorch, placed, problems, run, traced

from burnish.compiler import Compiler, assemble
from burnish.core.plan import Launch, Symbol, op_names

WIDTH, LINES = 200, 320


def operands(count, lines=LINES, dtype=torch.float32):
    return [torch.randn(1, WIDTH).to(dtype), *((torch.randn(lines, WIDTH) / 14).to(dtype) for _ in range(count))]


def launches(plan):
    return sum(isinstance(step, Launch) for step in plan.steps)


def gated(x, gate, up):
    x = F.rms_norm(x, (WIDTH,))
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def gated_in_one_matrix(x, both):
    gate, up = F.linear(F.layer_norm(x, (WIDTH,)), both).chunk(2, -1)
    return F.gelu(gate) * up


def rotated(x, weight):
    heads = F.linear(x, weight).view(4, 80)
    turned = torch.cat([-heads[:, 16:32], heads[:, :16]], -1)
    return torch.cat([0.6 * heads[:, :32] + 0.8 * turned, heads[:, 32:]], -1)


def neighbours_added(x, weight):
    y = F.linear(x, weight)
    return y[:, 1:] + y[:, :-1]


def side_by_side(x, *weights):
    x = F.layer_norm(x, (WIDTH,))
    return [F.linear(x, weight[: LINES - 37 * number]).tanh() for number, weight in enumerate(weights)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("function", "count"), [(gated, 2), (gated_in_one_matrix, 1), (rotated, 1)])
def test_a_norm_and_an_epilogue_of_pairs_share_the_products_kernel(function, count, dtype, target):
    assert launches(check(function, operands(count, dtype=dtype), target)) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_no_line_is_summed_twice(target):
    assert launches(check(neighbours_added, operands(1), target)) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_products_of_one_vector_share_a_launch_on_a_gpu(target):
    assert launches(check(side_by_side, operands(3), target)) == (3 if target == "cpp" else 1)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_kernels_abreast_serve_sizes_that_vary(target):
    def both(x):
        return (y := x + 1).sin(), y[:, :5].cos()

    plan = compiled(both, placed([torch.randn(9, 40)], target), target, symbols=[(0, 0, Symbol("n", 2, 99, 9))])
    tensors = placed([torch.randn(71, 40)], target)
    assert_like_eager(run(plan, tensors, target), both, tensors)
    assert launches(plan) == 1


def test_a_norm_goes_with_the_products_that_read_it_unless_something_else_does():
    def layers(x, first, second, is_returned=False):
        normed = F.layer_norm(F.linear(x, first).relu(), (WIDTH,))
        return [F.linear(normed, second), *[normed] * is_returned]

    def regions(function):
        found = problems(traced(function, operands(2, WIDTH), "cpp"), "cpp")[1]
        return [op_names(problem.reference) for problem in found]

    assert regions(layers) == [("mm", "relu"), ("native_layer_norm", "mm")]
    assert regions(lambda *x: layers(*x, True)) == [("mm", "relu", "native_layer_norm"), ("mm",)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "count"), [(gated, 2), (side_by_side, 2)])
def test_every_start_and_neighbour_is_right(function, count, target):
    tensors = placed(operands(count), target)
    plan = traced(function, tensors, target)
    parts, (problem,) = problems(plan, target)
    starts = Compiler().propose(problem)
    for candidate in [*starts, *Compiler().neighbours(problem, starts[0])[:8]]:
        whole = assemble(plan, parts, {problem.reference.key: candidate.plan})
        assert_like_eager(run(whole, tensors, target), function, tensors)


@pytest.mark.parametrize("target", TARGETS)
def test_frozen_weights_are_read_where_they_lie(target):
    plan = check(gated, operands(2), target, frozen=True, weights=(1, 2))
    assert launches(plan) == 1 and not left_to_pytorch(plan)
