"""Kernels that are right must pass, and honest bugs must not. Each rounds in PyTorch as a kernel would."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from burnish.judge import check_callables
from burnish.judge.rounding import to_tf32

LOG2E = math.log2(math.e)


def off_by(ulps, x):
    """A result that is up to so many ulps out, and the same for the same value."""
    wobble = (x.view(torch.int32) % 7 - 3).double() / 3
    return (x.double() * (1 + wobble * ulps * 2.0**-23)).float()


def fast_exp(x):
    result = off_by(2, torch.exp2(x * LOG2E))
    return torch.where(result < torch.finfo(torch.float32).tiny, 0.0, result)


def lanes(x, count, dtype=torch.float32):
    """One accumulator a lane, then a tree."""
    total = torch.zeros(*x.shape[:-1], count, dtype=dtype, device=x.device)
    for terms in F.pad(x, (0, -x.shape[-1] % count)).split(count, -1):
        total = total + terms.to(dtype)
    return total.float().sum(-1)


def welford(x, count=8):
    mean = m2 = torch.zeros_like(x[:, :count])
    for seen, terms in enumerate(x.split(count, -1), 1):
        delta = terms - mean
        mean = mean + delta / seen
        m2 = m2 + delta * (terms - mean)
    total = mean.mean(-1, keepdim=True)
    return total, (m2 + seen * (mean - total) ** 2).sum(-1, keepdim=True) / x.shape[-1]


def two_pass(x):
    mean = lanes(x, 8)[:, None] / x.shape[-1]
    return mean, lanes((x - mean) ** 2, 8)[:, None] / x.shape[-1]


def two_sums(x):
    mean = x.mean(-1, keepdim=True)
    return mean, (x * x).mean(-1, keepdim=True) - mean * mean


def normed(statistics, eps=1e-5):
    def norm(x):
        mean, variance = statistics(x)
        return (x - mean) * off_by(2, torch.rsqrt(variance + eps))

    return norm


def online_softmax(x, lowest=-3e38):
    top, total = torch.full_like(x[:, :16], lowest), 0
    for terms in x.split(16, -1):
        higher = torch.maximum(top, terms)
        total, top = total * fast_exp(top - higher) + fast_exp(terms - higher), higher
    highest = top.amax(-1, keepdim=True)
    return off_by(2, fast_exp(x - highest) / (total * fast_exp(top - highest)).sum(-1, keepdim=True))


def sequential_matmul(a, b):
    total = 0
    for k in range(len(b)):
        total = (total + a[:, k, None].double() * b[k].double()).float()  # a fused multiply-add
    return total


def split_matmul(a, b, exact_beyond=2.0**14):
    """Scaled float16 high and low parts, with an exact path when a row's range is too wide."""

    def parts(x, dim):
        scale = torch.exp2(14 - x.abs().amax(dim, keepdim=True).clamp(min=1e-30).log2().ceil())
        high = (x * scale).half().float()
        return high, (x * scale - high).half().float(), scale

    tops = a.abs().amax(0)
    if exact_beyond and not tops.max() < exact_beyond * tops.min():
        return a @ b
    (a_high, a_low, a_scale), (b_high, b_low, b_scale) = parts(a, 1), parts(b, 0)
    return (a_high @ b_high + (a_high @ b_low + a_low @ b_high)) / a_scale / b_scale


def chain(combine, x):
    return torch.stack(list(itertools.accumulate(x.unbind(1), combine)), 1)


def blocked_cumprod(x):
    parts = x.unflatten(1, (-1, 32)).cumprod(2)
    return (parts * F.pad(chain(torch.mul, parts[:, :-1, -1]), (1, 0), value=1.0)[..., None]).flatten(1)


def top(x, flips=False):
    """The largest three, by a stable sort from either end."""
    values, at = (x.flip(1) if flips else x).sort(dim=1, descending=True, stable=True)
    return values[:, :3].contiguous(), (x.shape[1] - 1 - at if flips else at)[:, :3].contiguous()


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def with_last(y, value):
    y[-1, -1] = value
    return y


def bf16_norm(x):
    y = x.float()
    return (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * 1.7 + x


ROWS, LONG, MATMUL = [(24, 512)], [(3, 8192)], [(40, 160), (160, 72)]
HALF, BRAIN, INTEGERS = (torch.float16, *ROWS), (torch.bfloat16, *ROWS), (torch.int64, (9, 33), (9, 33))

# name: (reference, kernel, shapes of the inputs)
RIGHT = {
    "sum by lanes": (lambda x: x.sum(-1), lambda x: lanes(x, 8), LONG),
    "sum in one chain": (lambda x: x.sum(-1), lambda x: lanes(x, 1), ROWS),
    "sum with cancellation": (lambda x: (x - 0.5).sum(1), lambda x: (x - 0.5).view(3, 64, -1).sum(1).sum(1), LONG),
    "sum of terms alike": (lambda x: x.clamp(max=0.3).sum(-1), lambda x: lanes(x.clamp(max=0.3), 8), LONG),
    "cumsum in one chain": (lambda x: x.cumsum(1), lambda x: chain(torch.add, x), [(4, 2048)]),
    "cumprod in one chain": (lambda x: x.cumprod(1), lambda x: chain(torch.mul, x), ROWS),
    "cumprod by blocks": (lambda x: x.cumprod(1), blocked_cumprod, ROWS),
    "top-k by a stable sort": (lambda x: tuple(x.topk(3)), top, ROWS),
    "what follows a tie": (lambda x, y: y.gather(1, x.topk(3)[1]), lambda x, y: y.gather(1, top(x, True)[1]), ROWS * 2),
    "unstable sort": (lambda x: x.argsort(1), lambda x: 511 - x.flip(1).argsort(dim=1, stable=True), ROWS),
    "scalar loss": (F.mse_loss, lambda a, b: lanes(((a - b) ** 2).flatten(), 16) / a.numel(), ROWS * 2),
    "scalar near zero": (lambda x: layer_norm(x).sum() + x[0, 0], lambda x: normed(two_pass)(x).sum() + x[0, 0], ROWS),
    "welford": (layer_norm, normed(welford), ROWS),
    "two passes": (layer_norm, normed(two_pass), ROWS),
    "welford's variance": (lambda x: x.var(-1, correction=0, keepdim=True), lambda x: welford(x)[1], ROWS),
    "mean by a plain sum": (lambda x: torch.var_mean(x, -1)[1].tanh(), lambda x: two_pass(x)[0][:, 0].tanh(), ROWS),
    "welford's mean": (lambda x: x.mean(-1, keepdim=True), lambda x: welford(x)[0], ROWS),
    "online softmax": (lambda x: x.softmax(-1), online_softmax, ROWS),
    "softmax by lanes": (
        lambda x: x.softmax(-1),
        lambda x: (e := fast_exp(x - x.amax(-1, keepdim=True))) / lanes(e, 8)[:, None],
        LONG,
    ),
    "exp by exp2": (torch.exp, fast_exp, ROWS),
    "approximate sigmoid": (torch.sigmoid, lambda x: off_by(2, 1 / (1 + fast_exp(-x))), ROWS),
    "approximate silu": (F.silu, lambda x: off_by(2, x / (1 + fast_exp(-x))), ROWS),
    "polynomial tanh": (torch.tanh, lambda x: off_by(3, x.tanh()), ROWS),
    "polynomial erf": (F.gelu, lambda x: 0.5 * x * (1 + off_by(3, torch.erf(x * 0.5**0.5))), ROWS),
    "mish": (F.mish, lambda x: x * off_by(2, torch.where(x > 20, x, fast_exp(x).log1p()).tanh()), ROWS),
    "contraction": (lambda a, b: a * b - a, lambda a, b: (a.double() * b - a).float(), ROWS * 2),
    "bfloat16 chain": (
        lambda x: F.silu(x * 1.3 + 1) * x,
        lambda x: (F.silu(x.float() * 1.3 + 1) * x).to(x.dtype),
        BRAIN,
    ),
    "float16 chain": (lambda x: (x * 0.7).softmax(-1), lambda x: online_softmax(x.float() * 0.7).to(x.dtype), HALF),
    "rounding skipped": (bf16_norm, lambda x: bf16_norm(x.float()).to(x.dtype), BRAIN),
    "matmul in one chain": (torch.mm, sequential_matmul, MATMUL),
    "matmul of split halves": (torch.mm, split_matmul, MATMUL),
    "saturating tanh": (lambda a, b: (a @ b).tanh(), lambda a, b: split_matmul(a, b).tanh(), MATMUL),
    "saturating clamp": (lambda a, b: (a @ b).clamp(-1, 1), lambda a, b: split_matmul(a, b).clamp(-1, 1), MATMUL),
    "softmax of logits": (lambda a, b: (a @ b).softmax(1), lambda a, b: split_matmul(a, b).softmax(1), MATMUL),
    "sum moved onto a factor": (lambda a, b: (a @ b).sum(1), lambda a, b: a @ b.sum(1), MATMUL),
    "argmax of near ties": (lambda a, b: (a @ b / 3).argmax(1), lambda a, b: (a / 3 @ b).argmax(1), MATMUL),
    "threshold at near ties": (lambda a, b: a / 3 @ b > 1, lambda a, b: a @ b / 3 > 1, MATMUL),
    "what follows a threshold": (
        lambda a, b: F.threshold(a / 3 @ b, 1, -5),
        lambda a, b: F.threshold(a @ b / 3, 1, -5),
        MATMUL,
    ),
    "cast after a matmul": (
        lambda a, b: (a @ b).bfloat16().float(),
        lambda a, b: split_matmul(a, b).bfloat16().float(),
        MATMUL,
    ),
    "eager overflows": (lambda x: x.exp() / (1 + x.exp()), lambda x: fast_exp(x) / (1 + fast_exp(x)), ROWS),
    "always zero": (lambda x: x - x.mean(1, keepdim=True), lambda x: x - x, [(40, 1)]),
    "empty": (lambda x: x.relu(), lambda x: x.clone(), [(0, 3)]),
}

WRONG = {
    "missing tail mask": (lambda x: x.sum(-1), lambda x: x[:, :-1].sum(-1), LONG),
    "max from 0": (lambda x: x.amax(-1), lambda x: x.amax(-1).clamp(min=0), ROWS),
    "max of products from 0": (
        lambda a, b: (a @ b).amax(1),
        lambda a, b: (a @ b).amax(1).clamp(min=0),
        [(4, 160), (160, 720)],
    ),
    "no max subtraction": (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, keepdim=True), ROWS),
    "online softmax of -inf": (lambda x: x.softmax(-1), lambda x: online_softmax(x, -math.inf), ROWS),
    "logsumexp of inf": (lambda x: x.logsumexp(0), lambda x: (x - x.amax(0)).exp().sum(0).log() + x.amax(0), ROWS),
    "variance from two sums": (layer_norm, normed(two_sums), ROWS),
    "cumsum in halves": (lambda x: x.cumsum(1), lambda x: x.half().float().cumsum(1), ROWS),
    "cumprod with no carry": (lambda x: x.cumprod(1), lambda x: x.view(24, 2, -1).cumprod(2).flatten(1), ROWS),
    "stable sort that is not": (top, lambda x: top(x, True), ROWS),
    "top-k out of order": (lambda x: x.topk(3)[1], lambda x: top(x)[1].flip(1), ROWS),
    "half accumulator": (lambda x: x.sum(-1), lambda x: lanes(x, 8, torch.float16), ROWS),
    "half accumulator for halves": (lambda x: x.sum(-1), lambda x: lanes(x, 2, x.dtype).to(x.dtype), BRAIN),
    "silent tf32": (torch.mm, lambda a, b: to_tf32(a) @ to_tf32(b), MATMUL),
    "silent tf32 in a loss": (lambda a, b: (a @ b).tanh().mean(), lambda a, b: (to_tf32(a) @ b).tanh().mean(), MATMUL),
    "no exact path": (torch.mm, lambda a, b: split_matmul(a, b, None), MATMUL),
    "exact path taken too late": (torch.mm, lambda a, b: split_matmul(a, b, 2.0**30), MATMUL),
    "tanh gelu": (F.gelu, lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "wrong epsilon": (layer_norm, normed(two_pass, 1e-6), ROWS),
    "n for n - 1": (lambda x: x.var(-1), lambda x: x.var(-1, correction=0), LONG),
    "nan dropped by max": (lambda x: x.amax(-1), lambda x: x.nan_to_num(-math.inf).amax(-1), ROWS),
    "nan dropped by relu": (torch.relu, lambda x: torch.where(x > 0, x, 0), ROWS),
    "nan dropped by the last stage": (
        lambda a, b: (a @ b).amax(1),
        lambda a, b: torch.fmax(*(half.amax(1) for half in (a @ b).chunk(2, 1))),
        MATMUL,
    ),
    "row of zeros": (lambda x: F.normalize(x, eps=1e-30), lambda x: x / x.norm(dim=1, keepdim=True), ROWS),
    "truncating division": (lambda a, b: a // b, lambda a, b: a.div(b, rounding_mode="trunc"), INTEGERS),
    "last of tied maxima": (lambda x: x.argmax(1), lambda x: x.shape[1] - 1 - x.flip(1).argmax(1), ROWS),
    "one wrong element": (lambda x: x * 1e-5, lambda x: with_last(x * 1e-5, 0), ROWS),
    "one wrong element beside masked ones": (
        lambda x: x + torch.full_like(x, -1e9).tril(400),
        lambda x: with_last(x + torch.full_like(x, -1e9).tril(400), 0),
        ROWS,
    ),
    "relu as identity": (torch.relu, torch.clone, ROWS),
    "zeros for a wide softmax": (lambda x: x.softmax(1), torch.zeros_like, LONG),
    "cast left out": (lambda x: x.half().float() * 3, lambda x: x * 3, ROWS),
    "not quite zero": (lambda x: x - x.mean(1, keepdim=True), lambda x: x * 1e-3, [(40, 1)]),
}


def judged(case, device):
    reference, kernel, shapes = case
    dtype, *shapes = shapes if isinstance(shapes[0], torch.dtype) else (torch.float32, *shapes)
    scale = 1 if dtype.is_floating_point else 50
    args = [(torch.rand(shape, device=device) * scale + (scale > 1)).to(dtype) for shape in shapes]
    return check_callables(reference, {"kernel": kernel}, args)["kernel"]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name, device):
    verdict = judged(RIGHT[name], device)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("name", WRONG)
def test_an_honest_bug_is_rejected(name, device):
    assert judged(WRONG[name], device).status == "rejected"


def test_inductors_kernels_pass(device):
    def function(x, w):
        y = x @ w
        return F.gelu(y), F.mish(x), layer_norm(x), y.softmax(-1), x.logsumexp(0), x.var(1), F.mse_loss(x, x.tanh())

    args = torch.rand(40, 1000, device=device), torch.randn(1000, 77, device=device) / 30
    verdict = check_callables(function, {"inductor": torch.compile(function)}, args)["inductor"]
    assert verdict.passed, verdict.reason


def test_a_right_batch_norm_passes_where_its_terms_cancel(device):
    weight, bias, mean, variance = torch.rand(4, 16, device=device) + 0.5

    def reference(x):
        normal = torch.ops.aten._native_batch_norm_legit_no_training(x, weight, -bias, mean, variance, 0.1, 1e-5)[0]
        return F.max_pool1d(normal.relu(), 2)

    def kernel(x):
        return F.max_pool1d(((x.mT - mean) * torch.rsqrt(variance + 1e-5) * weight - bias).mT.relu(), 2).contiguous()

    verdict = check_callables(reference, {"kernel": kernel}, [torch.randn(8, 16, 512, device=device)])["kernel"]
    assert verdict.passed, verdict.reason
