"""Pools, padding and resampling at seeded settings, and what their indices come to."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, left_to_pytorch, traced

from burnish.compiler.fuse import fuse
from burnish.compiler.ir.index import Division
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Lookup, Mask
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.schedule import model_of
from burnish.core.device import H100


def pool(draw, sizes):
    rank = len(sizes)
    size = [draw.randint(1, min(n, 4)) for n in sizes]
    options = {"kernel_size": size, "stride": [draw.randint(1, 3) for _ in sizes], "ceil_mode": draw.random() < 0.5}
    options["padding"] = [draw.randint(0, k // 2) for k in size]
    if draw.random() < 0.5:
        return partial(getattr(F, f"avg_pool{rank}d"), count_include_pad=draw.random() < 0.5, **options)
    gaps = [draw.randint(1, 2) if 2 * k <= n else 1 for k, n in zip(size, sizes, strict=True)]
    return partial(getattr(F, f"max_pool{rank}d"), dilation=gaps, return_indices=True, **options)


def adaptive_pool(draw, sizes):
    kind, options = draw.choice([("avg", {}), ("max", {"return_indices": True})])
    counts = [draw.randint(2, n + 2) for n in sizes]
    return partial(getattr(F, f"adaptive_{kind}_pool{len(sizes)}d"), output_size=counts, **options)


def pad(draw, sizes):
    mode = draw.choice(["reflect", "replicate", "circular", "constant"])
    return partial(F.pad, pad=[draw.randint(-1, n - 1) for n in reversed(sizes) for _ in "ab"], mode=mode)


def resample(draw, sizes):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][len(sizes) - 1]
    mode = draw.choice(["nearest", "nearest-exact", *smooth, *smooth])
    options = {"align_corners": draw.random() < 0.5} if mode in smooth else {}
    if draw.random() < 0.5:
        return partial(F.interpolate, size=[draw.randint(1, 3 * n) for n in sizes], mode=mode, **options)
    factors = [draw.choice([0.5, 1.5, 2, 3, 4, 2.3, math.sqrt(2)]) for _ in sizes]
    return partial(F.interpolate, scale_factor=factors, mode=mode, **options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", [pool, adaptive_pool, pad, resample])
@pytest.mark.parametrize("seed", range(6))
def test_any_settings_agree_with_eager(seed, kind, target):
    draw = random.Random(seed)
    sizes = [draw.randint(4, 9) for _ in range(1 + seed % 3)]
    x = torch.randn(2, 3, *sizes, generator=torch.Generator().manual_seed(seed)).mul(2).round()
    x.view(-1)[draw.sample(range(x.numel()), 2)] = math.nan
    plan = check(kind(draw, sizes), [x], target)
    assert kind is resample or not left_to_pytorch(plan)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 8, 9, 12), ([3, 3], [2, 2], [1, 1], [1, 1], False)),
        ((2, 8, 7, 9), ([2], [], [0], [1], True)),
        ((2, 3, 9, 8), ([2, 3], [3, 1], [1, 0], [2, 1], True)),
        ((3, 8, 7), ([3, 2], [1, 3], [1, 1], [1, 1], False)),
        ((2, 3, 5, 6, 7), ([2, 3, 2], [2, 2, 1], [0, 1, 1], [1, 1, 1], False)),
    ],
)
def test_a_max_pools_gradient_goes_to_each_windows_choice(shape, window, target):
    name = f"max_pool{max(2, len(window[0]))}d_with_indices"
    x = torch.randn(shape).round()
    x = x.contiguous(memory_format=torch.channels_last) if shape[1] == 8 and x.ndim == 4 else x
    pooled, places = getattr(torch.ops.aten, name)(x, *window)
    gradient = torch.randn_like(pooled)
    gradient[(0,) * x.ndim] = math.inf  # which reaches no other element of its window
    backward = getattr(torch.ops.aten, f"{name}_backward")
    plan = check(lambda gradient, x, places: backward(gradient, x, *window, places), [gradient, x, places], target)
    assert not left_to_pytorch(plan) and len(plan.kernels) == 1


@pytest.mark.parametrize(
    "function",
    [
        # Where the size stays or doubles, some of PyTorch's kernels ignore the factor.
        partial(F.interpolate, scale_factor=1.15),
        partial(F.interpolate, scale_factor=2.15),
        partial(F.interpolate, scale_factor=1.15, mode="bilinear"),
        lambda x: torch.ops.aten.upsample_nearest2d(x, [9, 9], -1.0, 0.0),
        lambda x: torch.ops.aten.upsample_bicubic2d(x, [15, 15], False, 1.3, 1.3),
        lambda x: F.max_pool2d(x[:, :, :1], 2, 1, 1, dilation=2, return_indices=True),  # its windows hold only padding
    ],
)
def test_settings_at_which_pytorch_departs_from_its_formula(function):
    check(function, [torch.randn(1, 2, 6, 6)], "cpp")


def kernels(function, *shapes):
    plan = traced(function, [torch.empty(shape) for shape in shapes], "interpreter")
    return fuse(lower(plan, Lowering(H100)), plan.outputs, (), model_of(H100)).kernels


def test_an_even_adaptive_pool_is_the_plain_one():
    for adaptive, plain in [(F.adaptive_avg_pool2d, F.avg_pool2d), (F.adaptive_max_pool2d, F.max_pool2d)]:
        (kernel,) = kernels(partial(adaptive, output_size=(3, 2)), (2, 3, 6, 8))
        assert (kernel,) == kernels(partial(plain, kernel_size=(2, 4)), (2, 3, 6, 8))
        assert not any(mask.margins for mask in find([kernel], Mask))


@pytest.mark.parametrize(
    "function",
    [
        partial(F.interpolate, scale_factor=3),
        partial(F.interpolate, scale_factor=2, mode="nearest-exact"),
        partial(F.pixel_shuffle, upscale_factor=2),
        F.instance_norm,
    ],
)
def test_whole_factors_need_no_division(function):
    assert not find(kernels(function, (2, 8, 5, 7)), Division | Lookup)
