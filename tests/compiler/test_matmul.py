import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, left_to_pytorch, placed, problems, run, traced

from burnish import runtime
from burnish.compiler import Compiler
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.ir.nest import volume
from burnish.core.device import H100
from burnish.core.plan import Launch, Symbol

GPU_TARGETS = TARGETS[1:]
RECIPES = [("cpp", recipe) for recipe in ("packed", "packed_first", "direct")] + [
    pytest.param(target, recipe, marks=[pytest.mark.gpu] * (target == "cuda"))
    for target in ("interpreter", "cuda")
    for recipe in ("halves", "direct")
]

EPILOGUES = {
    "activation": F.gelu,
    "logsumexp": lambda y: y.logsumexp(1),
    "column_sums": lambda y: y.tanh().sum(0),
    "group_norm": lambda y: F.group_norm(y, 12),
    "pool_then_max": lambda y: F.avg_pool1d(y[:, None], 4).sigmoid().amax(-1),
    "result_and_its_argmax": lambda y: (y, y.argmax(1)),
}


def with_recipe(recipe):
    return lambda problem: compile_problem(problem, Settings(recipe))


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


@pytest.mark.parametrize(("target", "recipe"), RECIPES)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_an_epilogue_runs_in_the_matmul_kernel(epilogue, target, recipe):
    def layer(x, weight, bias):
        return EPILOGUES[epilogue](F.linear(x, weight, bias))

    tensors = [torch.randn(37, 83), torch.randn(72, 83) / 9, torch.randn(72)]
    plan = check(layer, tensors, target, choose=with_recipe(recipe))
    (matmul,) = (launch for launch in launches(plan) if "matmul" in launch.kernel.name)
    spilled = [name for name in matmul.writes if name not in plan.outputs and plan.specs[name].shape == (37, 72)]
    assert not spilled
    assert not left_to_pytorch(plan)


@pytest.mark.parametrize("target", TARGETS)
def test_every_neighbour_computes_the_same(target):
    def layer(x, weight):
        return F.linear(x.relu(), weight).logsumexp(1)

    tensors = placed([torch.randn(40, 150), torch.randn(100, 150) / 12], target)
    _, (problem,) = problems(traced(layer, tensors, target), target)
    starts = Compiler().propose(problem)
    candidates = [*starts, *Compiler().neighbours(problem, starts[0])]
    assert len({candidate.plan.key for candidate in candidates}) > 6
    for candidate in candidates:
        plan = compiled(layer, tensors, target, choose=lambda _, candidate=candidate: candidate)
        assert_like_eager(run(plan, tensors, target), layer, tensors)


@pytest.mark.parametrize("target", TARGETS)
def test_a_split_depth_is_summed_in_a_second_stage(target):
    def split(problem):
        settings = Settings("direct")
        (kernel,) = compile_problem(problem, settings).kernels
        schedule = replace(kernel.program.schedule, depth=16, split=2)
        return compile_problem(problem, replace(settings, schedules={kernel.name: schedule}))

    plan = check(lambda a, b: (a @ b).relu(), [torch.randn(20, 75), torch.randn(75, 18)], target, choose=split)
    assert len(launches(plan)) == 2


@pytest.mark.parametrize(("target", "recipe"), RECIPES)
def test_computed_operands_are_padded_with_zeros(target, recipe):
    tensors = [torch.randn(32, 40), torch.randn(40, 35)]
    check(lambda a, b: a.sigmoid() @ b.sigmoid(), tensors, target, choose=with_recipe(recipe))


def test_frozen_weights_are_packed_once():
    tensors = [torch.randn(9, 40), torch.randn(50, 40)]
    prepare, each_call = runtime.hoist(compiled(F.linear, tensors, "cpp", frozen=True, weights=[1]))
    assert (len(launches(prepare)), len(launches(each_call))) == (1, 1)


def wide_columns():
    scales = torch.logspace(-12, 12, 96)
    return torch.randn(20, 96) * scales, torch.randn(96, 24) / scales[:, None]


def wide_rows():
    return torch.randn(20, 96) * torch.logspace(-20, 20, 20)[:, None], torch.randn(96, 24) * 1e-9


def tiny_elements_picked_out():
    return (torch.randn(20, 96) * 12).softmax(1), torch.eye(96)


def zero_lines():
    a, b = torch.randn(20, 96), torch.randn(96, 24)
    a[3], b[:, 5], a[4, 0] = 0, 0, 1e-9
    return a, b


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("draw", [wide_columns, wide_rows, tiny_elements_picked_out, zero_lines])
def test_halves_are_as_exact_as_float32_in_every_element(draw, target):
    a, b = placed(draw(), target)
    (result,) = run(compiled(torch.mm, [a, b], target, choose=with_recipe("halves")), [a, b], target)
    a, b = a.double(), b.double()
    assert ((result - a @ b).abs() <= 2**-20 * (a.abs() @ b.abs()) + 1e-37).all()


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_an_infinity_reaches_the_epilogue_as_an_infinity(target):
    a, b = torch.randn(20, 64), torch.rand(64, 24) + 0.1
    a[2, 5], a[7, 1], a[9, 9] = math.inf, -math.inf, math.nan
    check(lambda a, b: (a @ b).sigmoid(), [a, b], target, choose=with_recipe("halves"))


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_one_product_serves_where_tf32_is_permitted(target):
    a, b = placed([torch.randn(20, 96) * 1e6, torch.randn(96, 24)], target)
    plan = compiled(torch.mm, [a, b], target, choose=with_recipe("halves"), tf32=True)
    (result,) = run(plan, [a, b], target)
    truth = a.double() @ b.double()
    assert 1e-5 < (result - truth).norm() / truth.norm() < 4e-4


def test_the_default_for_a_large_matmul_fits_an_h100():
    tensors = [torch.empty(1024, 8192, device="meta"), torch.empty(8192, 8192, device="meta")]
    plan = compiled(lambda x, weight: F.linear(x, weight).logsumexp(1), tensors, "interpreter")
    for used in runtime.resources(plan, H100).values():
        assert used.shared_bytes <= H100.local_bytes
        assert used.spilled_bytes == 0


@pytest.mark.parametrize(("target", "recipe"), RECIPES)
def test_a_batch_that_shares_its_weights_is_one_matmul(target, recipe):
    def layer(x, weight):
        return torch.bmm(x.transpose(0, 1), weight.expand(x.shape[1], -1, -1)).relu()

    def choose(problem):
        result = compile_problem(problem, Settings(recipe))
        (matmul,) = (kernel.nest.matmuls[0] for kernel in result.kernels if kernel.nest.matmuls)
        assert {volume(matmul.rows).typical, volume(matmul.columns).typical} == {3 * 7, 24}
        return result

    check(layer, [torch.randn(3, 7, 20), torch.randn(20, 24)], target, choose=choose)


@pytest.mark.filterwarnings("error:Burnish failed")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 7, 20), (5, 1, 20)])
def test_a_batch_that_is_broadcast_itself_loses_no_recipe(shape, target):
    def layer(x, weight):
        return torch.bmm(x.expand(5, 7, 20), weight.expand(5, -1, -1))

    check(layer, [torch.randn(shape), torch.randn(20, 24)], target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_that_shares_its_weights_may_vary_and_so_may_its_rows(target):
    def layer(x, weight):
        return torch.bmm(x, weight.expand(x.shape[0], -1, -1))

    weight, symbols = torch.randn(20, 24), [(0, 0, Symbol("batch", 2, 50, 5)), (0, 1, Symbol("rows", 2, 40, 3))]
    plan = compiled(layer, placed([torch.randn(5, 3, 20), weight], target), target, symbols=symbols)
    tensors = placed([torch.randn(9, 11, 20), weight], target)
    assert_like_eager(run(plan, tensors, target), layer, tensors)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("side", "has_unit"), [(3, False), (5, True)])
def test_a_gpu_takes_no_matrix_unit_for_two_very_short_sides(side, has_unit, target):
    plan = check(torch.mm, [torch.randn(100, side), torch.randn(side, side)], target)
    assert any("tl.dot(" in kernel.source for kernel in plan.kernels) == has_unit
