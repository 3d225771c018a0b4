"""The CPU's convolutions, at each width of vector up to this machine's."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, device_of, left_to_pytorch, problems, run, traced

from burnish.compiler import assemble
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.schedule import Schedule, model_of
from burnish.core.plan import Symbol

CPU = device_of("cpp")
DEVICES = [replace(CPU, arch=arch) for arch in ("avx512", "avx2", "neon") if replace(CPU, arch=arch).lanes <= CPU.lanes]


def sliding(function, tensors, device=CPU, schedule=None, **options):
    plan = traced(function, tensors, "cpp", **options)
    parts, (problem,) = problems(plan, "cpp")
    problem = replace(problem, device=device)
    compiled = compile_problem(problem, Settings("sliding"))
    if schedule:
        nests = {k.name: k.nest for k in compiled.kernels if k.nest.matmuls}
        schedules = {name: schedule for name, nest in nests.items() if model_of(device).fits(nest, schedule)}
        compiled = compile_problem(problem, Settings("sliding", schedules=schedules))
    plan = assemble(plan, parts, {problem.reference.key: compiled.plan})
    assert not left_to_pytorch(plan)
    return plan


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def pooled(y, size, padding=0):
    size = [min(size, n) for n in y.shape[2:]]
    return getattr(F, f"max_pool{y.ndim - 2}d")(y, size, padding=[min(padding, n // 2) for n in size])


# All are exact on small integers.
EPILOGUES = [
    lambda y: y.relu(),
    lambda y: pooled(y, 2),
    lambda y: pooled(y, 3).amin(1),
    lambda y: pooled(y, 4, 1),
    lambda y: y - y.amax(1, keepdim=True),
    lambda y: y - y.amax(-1, keepdim=True),
    lambda y: y.clamp(-2, 2).flatten(2).sum(2),
    lambda y: y.flip(1, -1).argmax(1),
    lambda y: y.transpose(1, -1).contiguous(),
    lambda y: y[..., ::2] > 0,
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: F.pad(x, (4, 4), value=torch.nan)[..., 4:-4],
    lambda x: x[:, :1].expand_as(x),
    lambda x: x[:1].expand_as(x),
]


@pytest.mark.parametrize("seed", range(20))
def test_any_geometry_epilogue_and_schedule_is_exact(seed):
    dice = random.Random(seed)
    rank, is_transposed, groups = dice.randint(1, 3), dice.random() < 0.5, dice.choice([1, 1, 2, 11])
    channels, filters = dice.choice([1, 3, 24]), dice.choice([1, 3, 8, 21])
    size, stride, dilation = ([dice.choice(n) for _ in range(rank)] for n in ([1, 2, 3, 3], [1, 1, 2, 2, 3], [1, 1, 2]))
    padding = [dice.randrange(n) * (seed % 3 > 0) for n in size]
    extra = [dice.randrange(n) * is_transposed for n in stride]
    extents = [2 * n + dice.randint(0, 4 if dim < rank - 1 else 70) for dim, n in enumerate(size)]
    x = dice.choice([LAYOUTS[0], *LAYOUTS])(integers(dice.randint(1, 3), groups * channels, *extents))
    weight = integers(*((groups * channels, filters) if is_transposed else (groups * filters, channels)), *size)

    def chain(x, weight, bias):
        y = torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, groups)
        return EPILOGUES[seed % len(EPILOGUES)](y)

    knobs = (dice.choice(n) for n in ([2, 8, 64], [16, 100, 1024], [2, 20, 2048], [0, 1, 3], [1, 4]))
    tensors, schedule = [x, weight, integers(groups * filters)], dice.choice([None, Schedule(*knobs)])
    plan = sliding(chain, tensors, dice.choice(DEVICES), schedule)
    assert torch.equal(run(plan, tensors, "cpp")[0], chain(*tensors))


def test_an_infinite_pixel_reaches_only_the_results_that_it_touches():
    x, weight = integers(1, 3, 5, 20), integers(3, 4, 3, 3).abs() + 1
    x[0, 1, 2, 7] = torch.inf

    def layer(x, weight):
        return F.conv_transpose2d(x, weight, stride=2)

    (result,) = run(sliding(layer, [x, weight]), [x, weight], "cpp")
    assert result.isinf().sum() == 4 * 9
    assert torch.equal(result, layer(x, weight))


def test_a_large_depthwise_filter_in_bfloat16():
    def layer(x, weight):
        return F.conv2d(x, weight, padding=15, groups=3)

    tensors = [torch.randn(1, 3, 20, 37).bfloat16(), torch.randn(3, 1, 31, 31).bfloat16()]
    assert_like_eager(run(sliding(layer, tensors), tensors, "cpp"), layer, tensors)


def test_sizes_may_vary():
    def chain(x, weight):
        return F.conv2d(x, weight, padding=1).relu()

    weight, symbols = integers(9, 3, 3, 3), [(0, 0, Symbol("n", 2, 8, 2)), (0, 3, Symbol("w", 6, 90, 20))]
    plan = sliding(chain, [integers(2, 3, 7, 20), weight], symbols=symbols)
    for x in (integers(2, 3, 7, 6), integers(5, 3, 7, 83)):
        assert torch.equal(run(plan, [x, weight], "cpp")[0], chain(x, weight))


@pytest.mark.parametrize("layer", [F.conv2d, lambda x, weight: F.conv_transpose2d(x, weight, stride=2)])
@pytest.mark.parametrize("epilogue", [F.gelu, lambda y: y.softmax(1), lambda y: F.max_pool2d(y, 2).mean((2, 3))])
def test_a_chain_is_one_kernel_that_moves_whole_vectors(layer, epilogue):
    plan = sliding(lambda x, w: epilogue(layer(x, w)), [torch.randn(2, 8, 40, 40), torch.randn(8, 8, 3, 3)])
    (source,) = (kernel.source for kernel in plan.kernels if "matmul" in kernel.name)
    assert "gather(" not in source and "scatter(" not in source
    assert not any("convolution" in name for step in plan.steps if hasattr(step, "kernel") for name in step.writes)


@pytest.mark.parametrize("epilogue", [lambda y: F.max_pool3d(y.softmax(1), 2), lambda y: y[..., 1:, 1:].softmax(1)])
def test_rows_of_odd_length_do_not_make_a_tile_outgrow_the_stack(epilogue):
    _, (problem,) = problems(traced(epilogue, [torch.empty(16, 16, 14, 30, 30)], "cpp"), "cpp")
    for kernel in compile_problem(problem, Settings()).kernels:
        assert model_of(CPU).fits(kernel.nest, kernel.program.schedule)
