"""One table of operators drives both emitters. Sizes are odd, so that every tile has a tail."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, compiled, left_to_pytorch, placed, run

from burnish import runtime
from burnish.core.device import H100


def floats(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 3).to(dtype)


def extremes():
    special = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-20, 19.5, -19.5, 30.0, -100.0, math.inf, -math.inf, math.nan]
    return [torch.tensor(special)]


def rows_with_holes():
    x = floats(6, 37)
    x[0], x[1, 3], x[2, 5], x[3, :20], x[4, 7:9] = -math.inf, math.nan, math.inf, -math.inf, 50
    return [x]


def images_with_holes():
    """With ties, and with windows that hold two NaNs, or nothing above minus infinity."""
    x = floats(2, 3, 9, 11).round()
    x[0, 0, 3, 3:6], x[0, 1, :5, :5], x[1, 2, 8, 10] = math.nan, -math.inf, math.inf
    return [x]


def ints(*shape, low=-9, high=9, dtype=torch.int64):
    return torch.randint(low, high, shape).to(dtype)


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def shifted_in_place(x):
    y = x.clone()
    y[1:, 2::3] = x[:-1, 2::3]
    y[:, 0] = x[:, 1]
    return y


def shifted_sums(x):
    """Inlined throughout, this would read its input a thousand times for each element."""
    for step in range(10):
        x = x + F.pad(x, (step + 1, 0))[:, : -step - 1]
    return x


CASES = {
    "activations": (
        each(F.relu, F.gelu, F.silu, F.mish, F.elu, F.selu, F.softplus, F.leaky_relu, F.hardtanh, F.hardsigmoid),
        lambda: [floats(5, 33)],
    ),
    "activations_at_extremes": (
        each(F.relu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, torch.sigmoid, torch.tanh, torch.sign),
        extremes,
    ),
    "softplus_at_extremes": (
        lambda x: [F.softplus(x).tanh(), F.softplus(x, 2, 1), F.softplus(x, -0.5), F.softplus(x, 3).tanh()],
        extremes,
    ),
    "functions_at_extremes": (
        each(torch.exp, torch.expm1, torch.log, torch.log1p, torch.erf, torch.sqrt, torch.rsqrt, torch.reciprocal),
        extremes,
    ),
    "rounding": (each(torch.floor, torch.ceil, torch.round, torch.trunc, torch.isnan, lambda x: 1 / -x), extremes),
    "powers": (
        lambda x: [x**2, x**3, x.abs() ** 0.5, x**-2, x.abs() ** 1.7, 2**x, x.sin(), x.cos()],
        lambda: [floats(41)],
    ),
    "broadcasts": (lambda a, b, c: (a + b) * c - a / 3, lambda: [floats(3, 1, 19), floats(7, 1), floats()]),
    "transposed_operand": (lambda a, b: a + b.T, lambda: [floats(70, 45), floats(45, 70)]),
    "channels_last": (
        lambda x, b: F.gelu(x + b, approximate="tanh"),
        lambda: [floats(2, 5, 7, 3).to(memory_format=torch.channels_last), floats(5, 1, 1)],
    ),
    "half_types": (
        lambda a, b: [a * a + 1, b.exp(), a + b, (a.float() * 1.1).to(b.dtype).float()],
        lambda: [floats(9, 11, dtype=torch.bfloat16), floats(9, 11, dtype=torch.float16)],
    ),
    "small_integers_wrap": (
        lambda a, b: [(a * 50 + 100) > 0, -b, ~b, a + b, (a * 77).long(), b.sum(0)],
        lambda: [ints(4, 13, dtype=torch.int8), ints(4, 13, low=0, high=255, dtype=torch.uint8)],
    ),
    "integer_division": (
        lambda a: [
            a // 4,
            a % -3,
            a.fmod(4),
            a.div(-2, rounding_mode="trunc"),
            a / 2,
            a << 33 - 30,
            a >> 1,
            a**3,
            a & 5,
        ],
        lambda: [ints(5, 9)],
    ),
    "float_remainders": (lambda a, b: [a % b, a.fmod(b), a % 2], lambda: [floats(29), floats(29)]),
    "booleans": (
        lambda a, b, x: [
            a & ~b,
            a + b,
            a == b,
            torch.logical_xor(a, x),
            x.masked_fill(a, -1.5),
            a.any(1),
            b.all(0),
            a.sum(),
        ],
        lambda: [floats(5, 11) > 0, floats(5, 11) > -4, floats(5, 11)],
    ),
    "casts": (lambda x, i: [x.long(), x.bool(), i.half(), i * 0.5, (x > 1).int()], lambda: [floats(23), ints(23)]),
    "views": (
        lambda x: [x.permute(2, 0, 1).reshape(4, -1) + 1, x[1:, ::2, -3] * 2, x.flip(1, 2) + 0, x.repeat(2, 1, 3)],
        lambda: [floats(3, 5, 8)],
    ),
    "chunks": (lambda x: F.glu(x) + x.chunk(2, -1)[1] * x.unbind(0)[2][:7], lambda: [floats(4, 14)]),
    "joins": (
        lambda a, b: [torch.cat([a, b.exp(), a], 1), torch.stack([a, -a], 2), F.pad(b, (2, -1, 1, 0), value=3.0)],
        lambda: [floats(5, 3), floats(5, 18)],
    ),
    "writes_to_slices": (shifted_in_place, lambda: [floats(6, 20)]),
    "gathers": (
        lambda t, i: [
            F.embedding(i, t) * 2,
            t.gather(0, i),
            t[i[0] - 9],
            t[:, i % 5][..., 1:],
            t.index_select(0, i[1]),
        ],
        lambda: [floats(11, 19), ints(3, 7, low=0, high=11)],
    ),
    "indices_apart": (lambda t, i: t[i, :, i.T] + 1, lambda: [floats(4, 3, 4), ints(2, 2, low=-4, high=4)]),
    "made_from_nothing": (
        lambda x: x.tril(1) + torch.arange(2, 29, 3, device=x.device) + torch.full_like(x, 2) + x.new_ones(9),
        lambda: [floats(7, 9)],
    ),
    "sums": (
        lambda x: [x.sum(), x.sum(1), x.mean((0, 2), True), x.sum(-1), x[:, :3].prod(1)],
        lambda: [floats(3, 17, 21)],
    ),
    "long_sums": (lambda x: [x.sum(), x.sum(0), x.norm(dim=1), x.T.contiguous().amax(0)], lambda: [floats(3, 21001)]),
    "extremes": (lambda x: [*x.max(1), x.argmin(0), x.argmax(), x.amin(1), x.max()], rows_with_holes),
    "ties": (lambda x: [x.argmax(1), *x.min(0), x.amax(1)], lambda: [ints(2, 4501, low=-3, high=0)]),
    "softmax_with_holes": (lambda x: [x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.softmax(0)], rows_with_holes),
    "long_softmax": (lambda x: [x.softmax(1), x.logsumexp((0, 1))], lambda: [floats(2, 16503)]),
    "variance_far_from_zero": (
        lambda x: [*torch.var_mean(x, 1), x.std(), x.var(0, correction=0)],
        lambda: [floats(5, 5003) + 1000],
    ),
    "dimensions_of_one": (lambda x: [x.softmax(1), x.sum(1), x.argmax(1), x.logsumexp(1)], lambda: [floats(7, 1)]),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, (7, 11), w, b),
        lambda: [floats(5, 7, 11), floats(7, 11), floats(7, 11)],
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x, (77,), w, 1e-6), lambda: [floats(5, 77), floats(77)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 3, w, b), lambda: [floats(2, 15, 5, 7), floats(15), floats(15)]),
    "batch_and_instance_norm": (
        lambda x, m, v: [F.batch_norm(x, m, v, m, v), F.instance_norm(x), F.batch_norm(x, None, None, training=True)],
        lambda: [floats(3, 5, 4, 9), floats(5), floats(5).abs()],
    ),
    "pools": (
        lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 3)), F.avg_pool1d(x[0], 3, 1, 1)],
        lambda: [floats(2, 3, 9, 11)],
    ),
    "max_pools_and_their_places": (
        lambda x: [
            *F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True, return_indices=True),
            *F.max_pool1d(x[0], 4, 3, 2, return_indices=True),
            *F.max_pool3d(x, 2, (1, 2, 3), 1, ceil_mode=True, return_indices=True),
            *F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
            *F.adaptive_max_pool3d(x, (2, 3, 5), return_indices=True),
        ],
        images_with_holes,
    ),
    "average_pools": (
        lambda x: [
            F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool3d(x, 2, ceil_mode=True, divisor_override=3),
            F.adaptive_avg_pool1d(x[0], 4),
            F.adaptive_avg_pool2d(x, (3, 13)),
            F.adaptive_avg_pool3d(x, (2, 1, 5)),
            F.lp_pool2d(x, 2, 3, 2),
        ],
        lambda: [floats(2, 3, 9, 11).to(memory_format=torch.channels_last)],
    ),
    "padding_from_inside": (
        lambda x: [
            F.pad(x, (3, 10, 2, -1), "reflect"),
            F.pad(x, (-2, 13, 1, 0, 4, 1), "replicate"),
            F.pad(x, (2, 3, 1, 1), "circular"),
            F.max_pool2d(F.pad(x, (1, 2, 2, 1), "reflect"), 3, 2, 1),
        ],
        images_with_holes,
    ),
    "shuffles": (
        lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x.contiguous(), 3), F.channel_shuffle(x.contiguous(), 4)],
        lambda: [floats(2, 12, 3, 9).to(memory_format=torch.channels_last)],
    ),
    "patches_and_diagonals": (
        lambda x: [
            F.unfold(x, (2, 3), (2, 1), 1, (1, 2)),
            x.unfold(2, 4, 2).sum(-1),
            x.diagonal(-2, 3, 2) + 1,
            x[0, 0, 3].diag(1),
            x.triu(-1),
            x.roll(5),
            x.roll((2, -13), (1, 3)),
        ],
        images_with_holes,
    ),
    "nearest_neighbours": (
        lambda x: [
            F.interpolate(x, scale_factor=(2, 3)),
            F.interpolate(x, (14, 5), mode="nearest-exact"),
            F.interpolate(x[0], scale_factor=41),  # in float32, 41 * (1 / 41) < 1
            F.interpolate(x[None], scale_factor=1.7),
            F.interpolate(x.abs().byte(), (7, 8)),
        ],
        lambda: [floats(2, 3, 5, 3).to(memory_format=torch.channels_last)],
    ),
    "interpolation": (
        lambda x: [
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x[0], 42, mode="linear", align_corners=True),
            F.interpolate(x[None], (4, 5, 13), mode="trilinear"),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        ],
        images_with_holes,
    ),
    "losses": (
        lambda a, b, t: [F.cross_entropy(a, t, ignore_index=2), F.mse_loss(a, b), F.smooth_l1_loss(a, b)],
        lambda: [floats(13, 7), floats(13, 7), ints(13, low=0, high=7)],
    ),
    "ends_of_the_range": (
        lambda x: [
            x == torch.finfo().min,
            x >= torch.finfo().max,
            x == torch.finfo().tiny,
            1 / (x + 0),
            x * 2**63 > 1,
            F.softplus(x, 2),
            1 / F.pad(x, (1, 1), value=-0.0),
        ],
        lambda: [torch.tensor([torch.finfo().min, torch.finfo().max, torch.finfo().tiny, -0.0, 2.0])],
    ),
    "jumps_see_rounded_values": (
        lambda x, y: [(x * 100).floor().long(), (x * 100).float().long(), (y * y).isinf()],
        lambda: [floats(50, dtype=torch.bfloat16), torch.tensor([300.0, 3.0]).half()],
    ),
    "operands_wrap": (
        lambda x, y: [x % -3, torch.maximum(x.to(torch.int8), y)],
        lambda: [torch.arange(250, 256).byte(), torch.tensor(200)],
    ),
    "padding_after_fusion": (lambda a, b: F.pad(a.exp() @ b.exp(), (1, 1)), lambda: [floats(5, 1), floats(1, 7)]),
    "broadcast_gradient": (
        lambda g, i: torch.ops.aten.embedding_dense_backward(g.expand(4, 5, 8), i.expand(4, 5), 6, -1, False),
        lambda: [floats(8), torch.arange(5)],
    ),
    "shifted_sums_stay_small": (shifted_sums, lambda: [floats(2, 300)]),
    "triplet_loss": (F.triplet_margin_loss, lambda: [floats(9, 31), floats(9, 31), floats(9, 31)]),
    "embedding_backward": (
        lambda g, i: torch.ops.aten.embedding_dense_backward(g, i, 6, 1, False),
        lambda: [floats(3, 9, 5), ints(3, 9, low=0, high=6)],
    ),
    "matrix_and_vector": (
        lambda a, v: [a @ v, v @ a.T, v[None] @ a.T, torch.outer(v, v)],
        lambda: [floats(19, 37), floats(37)],
    ),
    "batched_matmul": (
        lambda a, b, c: torch.baddbmm(c, a, b.mT, beta=2, alpha=3),
        lambda: [floats(3, 5, 21), floats(3, 18, 21), floats(18)],
    ),
    "half_matmul": (
        lambda a, b, c: F.linear(a.sigmoid(), b, c).relu(),
        lambda: [floats(*shape, dtype=torch.bfloat16) for shape in [(2, 9, 70), (35, 70), (35,)]],
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_eager(name, target):
    function, draw = CASES[name]
    plan = check(function, draw(), target)
    assert not left_to_pytorch(plan)
    if target == "interpreter":
        runtime.build(compiled(function, draw(), target), H100)


@pytest.mark.parametrize("target", TARGETS)
def test_fitted_activations_are_within_a_few_ulps_of_each_result(target):
    functions = each(torch.tanh, F.softplus, F.mish, F.gelu, lambda x: F.gelu(x, approximate="tanh"))
    (x,) = placed([torch.cat([torch.linspace(-12, 12, 2001), torch.logspace(-30, 30, 61)])], target)
    results = run(compiled(functions, [x], target), [x], target)
    for number, (actual, truth) in enumerate(zip(results, functions(x.double()), strict=True)):
        # The argument of an exponential may be rounded. In a GELU, PyTorch's own 1 + erf cancels.
        scale = truth.abs() * (1 + x.clamp(max=0).abs() / 4) if number < 3 else x.abs() / 2
        assert ((actual - truth).abs() <= 3 * torch.finfo().eps * scale).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_activations_of_16_bits_are_within_an_ulp_of_each_result(dtype, target):
    functions = each(torch.tanh, F.gelu)
    small = torch.logspace(-3.5, 0, 300)
    (x,) = placed([torch.cat([torch.linspace(-3.8, 12, 2001), small, -small, torch.tensor([6e4])]).to(dtype)], target)
    for actual, truth in zip(run(compiled(functions, [x], target), [x], target), functions(x.double()), strict=True):
        assert ((actual - truth).abs() <= 0.75 * torch.finfo(dtype).eps * truth.abs()).all()


@pytest.mark.parametrize("target", TARGETS)
def test_one_index_for_a_whole_row_that_is_padded(target):
    def padded(table):
        rows, columns = (torch.arange(count, device=table.device) for count in (5, 4096))
        return F.pad((table * columns)[rows[:, None], columns], (0, 8))

    plan = check(padded, [floats(5, 1)], target)
    assert len(plan.kernels) == 1 and (target == "cpp" or runtime.resources(plan, H100))


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises(index, target):
    table, indices = placed([floats(5, 12), torch.tensor([0, 4, 2])], target)
    plan = compiled(F.embedding, [indices, table], target)
    indices[1] = index
    with pytest.raises(IndexError):
        run(plan, [indices, table], target)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.exp(), torch.ones(3, dtype=torch.float64)),
        (lambda x: x.exp(), torch.ones(0, 3)),
        (lambda x: x.sort().values, torch.ones(3)),
        (lambda x: torch.rand_like(x), torch.ones(3)),
        (lambda x: 7 // x, torch.ones(3, dtype=torch.int64)),
    ],
)
def test_what_cannot_be_lowered_stays_a_call(function, x):
    assert left_to_pytorch(compiled(function, [x], "cpp"))


def test_what_as_strided_reads_is_laid_out_by_pytorch():
    def function(x, y):
        return torch.slice_scatter(x[2:], y, 0, 0, 1).as_strided((2,), (1,), 8) + 1

    check(function, [floats(6, 4), floats(1, 4)], "cpp")


def test_statistics_that_come_in_another_type_than_foretold():
    def function(x, mean, variance):
        _, average, _ = torch.native_batch_norm(x.sort().values, None, None, None, None, True, 0.1, 1e-5)
        return F.batch_norm(x, mean.clone(), variance.clone(), training=True) + average.to(x.dtype)

    check(function, [floats(*shape, dtype=torch.bfloat16).abs() for shape in [(4, 3), (3,), (3,)]], "cpp")


def test_a_long_chain_of_views_and_decompositions_compiles():
    def function(x):
        for _ in range(45):
            x = F.hardshrink(x.t().unsqueeze(0).transpose(1, 2).squeeze(0).view(6, 4)).view(4, 6)
        return x

    assert not left_to_pytorch(check(function, [floats(4, 6)], "cpp"))


@pytest.mark.parametrize("target", TARGETS)
def test_the_slopes_of_gelu_and_silu_are_right_everywhere_and_need_no_slow_function(target):
    def slopes(g, x):
        gelu, silu = torch.ops.aten.gelu_backward, torch.ops.aten.silu_backward
        return gelu(g, x), gelu(g, x, approximate="tanh"), silu(g, x)

    far = torch.logspace(1, 15, 200)
    x = torch.cat([torch.linspace(-12, 12, 4001), far, -far, torch.tensor([math.nan, math.inf, -math.inf])])
    tensors = placed([torch.ones_like(x), x], target)
    plan = compiled(slopes, tensors, target)
    for ours, truth in zip(run(plan, tensors, target), slopes(*(each.double() for each in tensors)), strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=2e-6, equal_nan=True)
    assert not any(slow in kernel.source for kernel in plan.kernels for slow in ("erf", "div_rn", "libdevice.exp"))


@pytest.mark.parametrize("target", TARGETS)
def test_a_sigmoid_below_the_least_normal_number_still_scales_a_large_gradient(target):
    def function(gradient, x):
        return torch.ops.aten.silu_backward(gradient, x), gradient * x.sigmoid()

    tensors = placed([torch.full((64,), 1e9), torch.linspace(-88.3, -87.0, 64)], target)
    found = run(compiled(function, tensors, target), tensors, target)
    truth = function(*(each.double() for each in tensors))
    torch.testing.assert_close([each.double() for each in found], list(truth), rtol=1e-3, atol=0)
