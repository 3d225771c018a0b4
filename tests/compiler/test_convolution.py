import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, left_to_pytorch, placed, problems, run, traced

from burnish.compiler import Compiler, assemble
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import rewrite
from burnish.compiler.lower.sweeps import Transposed
from burnish.compiler.recipes import LIBRARY, recipes_for
from burnish.compiler.tiles import Loop, statements
from burnish.core.plan import Launch, Symbol
from burnish.core.precision import Precision

GPU_TARGETS = TARGETS[1:]
TF32 = 2.0**-11


def permitted(target):
    return Precision(tf32_convolution=target != "cpp")


def plans(function, tensors, target, recipes=None, precision=None, **options):
    """The function's plan under each recipe. It must be one region."""
    plan = traced(function, tensors, target, **options)
    parts, (problem,) = problems(plan, target)
    problem = replace(problem, precision=precision or permitted(target))
    for recipe in recipes or [recipe for recipe in recipes_for(problem) if recipe != LIBRARY]:
        yield assemble(plan, parts, {problem.reference.key: compile_problem(problem, Settings(recipe)).plan})


def every_fusion(function, tensors, target):
    """The plans that the search can reach by overruling two choices or fewer."""
    plan = traced(function, tensors, target)
    parts, (problem,) = problems(plan, target)
    problem = replace(problem, precision=permitted(target))
    recipe, waiting = recipes_for(problem)[0], [()]
    for against in waiting:
        compiled = compile_problem(problem, Settings(recipe, against))
        waiting += [(*against, choice) for choice in compiled.choices if len(against) < 2]
        yield assemble(plan, parts, {problem.reference.key: compiled.plan})


def stores_the_sums(plan):
    return any("_convolution" in name for launch in matmuls(plan) for name in launch.writes)


def small_integers(*shape):
    """Every recipe is exact on these, so that no tolerance can hide a tap."""
    return torch.randint(-4, 5, shape).float()


def matmuls(plan):
    return [step for step in plan.steps if isinstance(step, Launch) and "matmul" in step.kernel.name]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(16))
def test_any_geometry_gives_pytorchs_sums(seed, target):
    dice = random.Random(seed)
    rank, is_transposed, groups = 1 + seed % 3, seed % 2 == 1, dice.choice([1, 1, 2, 3])
    channels, filters = dice.choice([1, 3, 8, 17]), dice.choice([1, 5, 18])
    most = 3 if rank == 3 else 4
    size, stride, dilation = ([dice.randint(1, n) for _ in range(rank)] for n in (most, most - 1, 2))
    padding = [dice.randint(0, n - 1) for n in size]
    extra = [dice.randrange(n) * is_transposed for n in stride]
    x = small_integers(dice.randint(1, 2), groups * channels, *(2 * n + dice.randint(0, 2) for n in size))
    weight = small_integers(*((groups * channels, filters) if is_transposed else (groups * filters, channels)), *size)

    def layer(x, weight, bias):
        return torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, groups)

    tensors = [x, weight, small_integers(groups * filters)]
    expected, tensors = layer(*tensors), placed(tensors, target)
    for plan in plans(layer, tensors, target):
        assert not left_to_pytorch(plan)
        assert torch.equal(run(plan, tensors, target)[0].cpu(), expected)


def plain(x, weight):
    return F.conv2d(x, weight.transpose(0, 1))


def transposed(x, weight):
    return F.conv_transpose2d(x, weight, stride=2, padding=1)  # of an odd size, so that the last place lacks a phase


EPILOGUES = {
    "activation": F.mish,
    "max_pool": lambda y: F.max_pool2d(y.tanh(), 2),
    "odd_pool": lambda y: F.max_pool2d(F.max_pool2d(y, 2).sin(), 3),
    "least_channel": lambda y: y.amin(1).tanh(),
    "softmax": lambda y: y.softmax(1),
    "softmax_then_pool": lambda y: F.max_pool2d(y.softmax(1), 2),
    "pool_then_logsumexp": lambda y: F.max_pool2d(y, 2).logsumexp(1),
    "global_mean": lambda y: F.gelu(y).mean((2, 3)),
    "layer_norm": lambda y: F.layer_norm(y, y.shape[-1:]),
    "variance": lambda y: y.var((0, 2, 3)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer", [plain, transposed])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_an_epilogue_runs_in_the_convolutions_kernel(epilogue, layer, target):
    def function(x, weight):
        return EPILOGUES[epilogue](layer(x, weight))

    tensors = placed([torch.randn(2, 5, 9, 11), torch.randn(5, 12, 3, 3) / 6], target)
    (plan,) = plans(function, tensors, target, recipes=["direct:1" if target == "cpp" else "channels_last:1"])
    assert len(matmuls(plan)) == 1
    assert not stores_the_sums(plan)
    assert_like_eager(run(plan, tensors, target), function, tensors, rounding=TF32 * (target != "cpp"))


NORMS = {
    "batch": lambda y: F.batch_norm(y, None, None, training=True),
    "group": lambda y: F.group_norm(y, 4),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_twice", [False, True])
@pytest.mark.parametrize(("norm", "layer"), [("batch", plain), ("group", transposed), ("instance", plain)])
def test_a_norms_statistics_come_from_the_convolutions_kernel(norm, layer, is_twice, target):
    def function(x, weight):
        return NORMS[norm](layer(x, weight))

    tensors = placed([torch.randn(2, 5, 19, 21), torch.randn(5, 12, 3, 3) / 6 + 1], target)
    found = (plan for plan in every_fusion(function, tensors, target) if len(matmuls(plan)) == 1 + is_twice)
    fused = (plan for plan in found if "moments" in matmuls(plan)[0].kernel.name)
    plan = next((plan for plan in fused if stores_the_sums(plan) != is_twice), None)
    assert plan, "no choice of fusions leads to it"
    assert_like_eager(run(plan, tensors, target), function, tensors, rounding=TF32 * (target != "cpp"))


def far_below_the_rest(x, weight):
    x[:, 1] *= 1e-12
    weight[1] *= 1e12


def one_outlier(x, weight):
    x[1, 2, 3, 4] = 1e9


def a_tiny_image(x, weight):
    x[0] *= 1e-20


def all_huge(x, weight):
    x *= 1e30


def not_finite(x, weight):
    x[0, 0, 2, 2], x[1, 3, 7, 8], x[1, 1, 0, 0] = math.nan, math.inf, -math.inf


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("layer", [plain, transposed])
@pytest.mark.parametrize("spoil", [far_below_the_rest, one_outlier, a_tiny_image, all_huge, not_finite])
def test_what_float16_cannot_hold_is_still_as_exact_as_tf32(spoil, layer, target):
    x, weight = torch.randn(2, 8, 20, 31), torch.randn(8, 6, 3, 3)
    spoil(x, weight)
    truth, bulk = layer(x.double(), weight.double()), layer(x.double().abs(), weight.double().abs())
    tensors, finite = placed([x, weight], target), truth.isfinite()
    (plan,) = plans(layer, tensors, target, recipes=["channels_last:2"])
    result = run(plan, tensors, target)[0].cpu().double()
    torch.testing.assert_close(result[~finite], truth[~finite], equal_nan=True)
    assert ((result - truth).abs() <= 2 * TF32 * bulk)[finite].all()


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_no_precision_is_spent_where_the_flags_permit_none(target):
    tensors = placed([torch.randn(2, 16, 9, 11), torch.randn(16, 12, 3, 3)], target)
    truth = transposed(*(tensor.double() for tensor in tensors))
    for plan in plans(transposed, tensors, target, precision=Precision()):
        assert (run(plan, tensors, target)[0] - truth).abs().max() < 1e-4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_operands_with_their_channels_last(dtype, target):
    x, weight = small_integers(2, 8, 7, 6).sign(), small_integers(8, 16, 3, 3)
    expected = transposed(x, weight).to(dtype)
    tensors = placed([x.to(dtype, memory_format=torch.channels_last), weight.to(dtype)], target)
    for plan in plans(transposed, tensors, target):
        assert torch.equal(run(plan, tensors, target)[0].cpu(), expected)


def test_a_phase_visits_its_own_taps_and_no_others():
    for size, stride, padding, dilation in product(range(1, 6), range(1, 5), range(3), range(1, 4)):
        sweep = Transposed(Index.of(50), size, stride, padding, dilation)
        for phase in range(stride):
            visits = [(Index.of(phase), Index.of(tap)) for tap in range(sweep.taps)]
            own = [visit for visit in visits if not sweep.weight(*visit)[1].margins]
            found = {(sweep.source(Index.of(9), *visit).constant, sweep.weight(*visit)[0].constant) for visit in own}
            pairs = product(range(-20, 40), range(size))
            assert found == {(x, w) for x, w in pairs if x * stride - padding + w * dilation == 9 * stride + phase}


def test_a_phases_loop_stops_after_its_own_taps():
    _, (problem,) = problems(
        traced(transposed, [torch.randn(2, 16, 9, 9), torch.randn(16, 16, 3, 3)], "interpreter"), "interpreter"
    )
    kernel = compile_problem(problem, Settings("direct:0")).kernels[-1]
    limits = [loop.limit for loop in statements(kernel.program.body) if isinstance(loop, Loop) and loop.limit]
    trips = [[rewrite(limit, dict.fromkeys(limit.free, Index.of(n)).get).constant for n in (0, 1)] for limit in limits]
    assert trips == [[1, 2], [1, 2]]


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("stride", "dilation", "block"), [(1, 1, 4), (2, 1, 2), (1, 3, 8)])
def test_neighbouring_results_side_by_side(stride, dilation, block, target):
    def layer(x, weight):
        return F.conv2d(x, weight, None, stride, 1, dilation)

    x, weight = small_integers(2, 3, 8, 21), small_integers(5, 3, 2, 3).abs() + 1
    x[1, 2, 4, 9] = math.inf  # which must not reach the neighbours for which it has a weight of zero
    tensors = placed([x, weight], target)
    (plan,) = plans(layer, tensors, target, recipes=[f"channels_last*{block}"])
    assert torch.equal(run(plan, tensors, target)[0].cpu(), layer(x, weight))


@pytest.mark.parametrize("target", TARGETS)
def test_every_neighbour_computes_the_same(target):
    def layer(x, weight):
        return F.max_pool2d(transposed(x, weight), 2).amax(3)

    tensors = placed([small_integers(2, 8, 13, 12), small_integers(8, 40, 3, 3)], target)
    plan = traced(layer, tensors, target)
    parts, (problem,) = problems(plan, target)
    problem, compiler = replace(problem, precision=permitted(target)), Compiler(rewrites=False)
    starts = compiler.propose(problem)
    for candidate in [*starts, *compiler.neighbours(problem, starts[0])[:10]]:
        whole = assemble(plan, parts, {problem.reference.key: candidate.plan})
        assert torch.equal(run(whole, tensors, target)[0].cpu(), layer(*(x.cpu() for x in tensors)))


@pytest.mark.parametrize("target", TARGETS)
def test_one_kernel_serves_every_batch(target):
    weight = small_integers(8, 16, 3, 3)
    tensors = placed([small_integers(3, 8, 7, 6), weight], target)
    for plan in plans(transposed, tensors, target, symbols=[(0, 0, Symbol("batch", 2, 64, 3))]):
        x = small_integers(5, 8, 7, 6)
        assert torch.equal(run(plan, placed([x, weight], target), target)[0].cpu(), transposed(x, weight))


@pytest.mark.parametrize("target", TARGETS)
def test_a_region_that_is_cut_twice_gives_no_name_to_two_values(target):
    def layer(x, weight, bias):
        return F.max_pool3d(F.max_pool3d(F.conv3d(x, weight, bias).softmax(1), 2), 2)

    tensors = placed([small_integers(2, 3, 6, 6, 6), small_integers(4, 3, 3, 3, 3), small_integers(4)], target)
    _, (problem,) = problems(traced(layer, tensors, target), target)
    plan = compile_problem(problem, Settings(LIBRARY, rewrites=("pools",))).plan
    assert_like_eager(run(plan, tensors, target), layer, tensors)


@pytest.mark.parametrize(("channels", "count"), [(64, 2), (512, 1)])
def test_a_gpu_stores_a_result_that_is_much_smaller_than_what_it_would_read_again(channels, count):
    def layer(x, weight):
        return NORMS["batch"](F.conv2d(x, weight))

    tensors = [torch.empty(shape, device="meta") for shape in [(32, channels, 64, 64), (128, channels, 1, 1)]]
    (plan,) = plans(layer, tensors, "interpreter", ["direct"])
    assert len(matmuls(plan)) == count


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("size", "layout", "launches"),
    [(1, torch.contiguous_format, 1), (3, torch.channels_last, 1), (3, torch.contiguous_format, 2)],
)
def test_filters_that_lie_as_the_kernel_wants_them_are_not_copied(size, layout, launches, target):
    x, weight = small_integers(2, 16, 7, 6).sign(), small_integers(24, 16, size, size)
    tensors = [x.to(torch.float16, memory_format=torch.channels_last), weight.to(torch.float16, memory_format=layout)]
    (plan,) = plans(F.conv2d, tensors := placed(tensors, target), target, ["direct"])
    assert sum(isinstance(step, Launch) for step in plan.steps) == launches
    assert torch.equal(run(plan, tensors, target)[0].cpu(), F.conv2d(x, weight).half())
