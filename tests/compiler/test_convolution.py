import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, left_to_pytorch, placed, problems, run, traced

from burnish.compiler import assemble
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.recipes import LIBRARY, recipes_for
from burnish.core.plan import Launch
from burnish.core.precision import Precision

GPU_TARGETS = TARGETS[1:]
TF32 = 2.0**-11


def plans(function, tensors, target, recipes=None, against=lambda choices: (), precision=None):
    """The function's plan under each recipe. It must be one region."""
    plan = traced(function, tensors, target)
    parts, (problem,) = problems(plan, target)
    problem = replace(problem, precision=precision or Precision(tf32_convolution=target != "cpp"))
    for recipe in recipes or [recipe for recipe in recipes_for(problem) if recipe != LIBRARY]:
        overruled = tuple(against(compile_problem(problem, Settings(recipe)).choices))
        chosen = compile_problem(problem, Settings(recipe, overruled)).plan
        yield assemble(plan, parts, {problem.reference.key: chosen})


def assert_right(function, tensors, target, **options):
    tensors = placed(tensors, target)
    found = list(plans(function, tensors, target, **options))
    for plan in found:
        assert not left_to_pytorch(plan)
        assert_like_eager(run(plan, tensors, target), function, tensors, rounding=TF32 * (target != "cpp"))
    return found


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
    tensors = [torch.randn(2, 5, 9, 11), torch.randn(5, 12, 3, 3) / 6]
    recipe = "direct:1" if target == "cpp" else "channels_last:1"
    (plan,) = assert_right(lambda x, w: EPILOGUES[epilogue](layer(x, w)), tensors, target, recipes=[recipe])
    (launch,) = matmuls(plan)
    assert not any(name.startswith("convolution") or "_convolution" in name for name in launch.writes)
