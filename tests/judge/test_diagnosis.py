"""A rejection says where the wrong elements lie, and what kind of bug it looks like."""

import math

import pytest
import torch
import torch.nn.functional as F

from burnish.judge import check_callables, hazards, location
from burnish.judge.diagnosis import band
from burnish.judge.expectation import Expectation
from burnish.judge.outcome import values
from burnish.judge.rounding import to_tf32
from burnish.judge.subject import Subject

ALL = slice(None)
PLACES = {
    "everywhere": [ALL],
    "in one element": [(1, 7, 9)],
    "in the last element": [(-1, -1, -1)],
    "in row 3": [(ALL, 3)],
    "in column 17": [(..., 17)],
    "in the last 6 columns": [(..., slice(64, None))],
    "in the last index of dimension 0": [-1],
    "in the first 16 rows": [(ALL, slice(16))],
    "in all but the first 16 columns": [(..., slice(16, None))],
    "in 1 of every 4 columns": [(..., slice(3, None, 4))],
    "in the first and last columns": [(..., 0), (..., -1)],
    "on the border of the last two dimensions": [(..., 0), (..., -1), (ALL, 0), (ALL, -1)],
    "in the last 8 rows and the last 6 columns": [(..., slice(64, None)), (ALL, slice(32, None))],
    "in all but the first tile of 16 by 16": [(..., slice(16, None)), (ALL, slice(16, None))],
    "in the last 100 elements, from offset 11100 on": [(-1, -1), (-1, -2, slice(40, None))],
}


@pytest.mark.parametrize("words", PLACES)
def test_the_place_is_named(words, device):
    wrong = torch.zeros(4, 40, 70, dtype=torch.bool, device=device)
    for index in PLACES[words]:
        wrong[index] = True
    assert location.pattern(wrong, int(wrong.sum())).words == words


@pytest.mark.parametrize(
    ("share", "words"), [(0.001, "here and there"), (0.03, "here and there"), (0.5, "all over, among right ones")]
)
def test_chance_makes_no_pattern(share, words):
    masks = torch.rand(30, 4, 40, 70) < share
    assert {location.pattern(wrong, int(wrong.sum())).words for wrong in masks} == {words}


def spoilt(result, index, value):
    result[index] = value
    return result


def greatest(x, middle=None):
    """Of each run of nine."""
    taps = [*x.unfold(1, 9, 1).unbind(2)]
    taps[4] = taps[4] if middle is None else middle[:, 4:-4]
    return torch.stack(taps).amax(0)


def unwritten(x):
    return torch.full_like(x, -1, dtype=torch.int32).view(torch.float32)


def truncated(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


def norm(x, eps=1e-5, correction=0):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, correction=correction) + eps)


def two_sums(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5)


def half_sum(x):
    return sum(x.split(2, -1)).sum(-1)


def cached(function):
    kept = {}
    return lambda x: kept.setdefault(x.data_ptr(), function(x)).clone()


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def pool(x, counts_padding=False):
    return F.avg_pool2d(x[None], 3, 1, 1, count_include_pad=counts_padding)


def flat_tail(x):
    return spoilt(x.exp().flatten(), slice(x.numel() // 1024 * 1024, None), 0).view_as(x)


ROWS, SQUARE, MATMUL = [(25, 500)], [(48, 48)], [(40, 160), (160, 72)]

# name: (reference, kernel, shapes of the inputs, a part of the guess)
BUGS = {
    "tail not stored": (torch.exp, lambda x: spoilt(x.exp(), (ALL, slice(448, None)), 0), ROWS, "tail mask"),
    "last block not launched": (torch.exp, flat_tail, ROWS, "tail mask"),
    "tail not summed": (lambda x: x.sum(-1), lambda x: x[:, :448].sum(-1), ROWS, "tail mask"),
    "padding lanes": (lambda x: x.exp().sum(-1), lambda x: F.pad(x, (0, 12)).exp().sum(-1), ROWS, "padding lanes"),
    "max from 0": (lambda x: x.amax(-1), lambda x: x.amax(-1).clamp(min=0), ROWS, "starts at 0"),
    "ignored strides": (lambda x: x[:, ::2].exp(), lambda x: x[:, :250].exp(), ROWS, "stride"),
    "grid limit": (torch.exp, lambda x: spoilt(x.exp(), slice(65535, None), 0), [(70000, 2)], "65,535"),
    "no max": (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, keepdim=True), ROWS, "subtraction"),
    "two sums": (layer_norm, two_sums, ROWS, "two sums"),
    "half accumulator": (lambda x: x.sum(-1), half_sum, [torch.bfloat16, *ROWS], "half-precision accumulator"),
    "half inside": (torch.sigmoid, lambda x: x.half().sigmoid().float(), ROWS, "half precision"),
    "silent tf32": (torch.mm, lambda a, b: to_tf32(a) @ to_tf32(b), MATMUL, "TF32"),
    "truncated tf32": (torch.mm, lambda a, b: truncated(a) @ truncated(b), MATMUL, "cut down to TF32"),
    "tanh gelu": (F.gelu, lambda x: F.gelu(x, approximate="tanh"), ROWS, "GELU"),
    "epsilon": (layer_norm, lambda x: norm(x, 1e-6), ROWS, "epsilon"),
    "epsilon, barely": (layer_norm, lambda x: norm(x, 1.001e-5), ROWS, "epsilon"),
    "n - 1": (layer_norm, lambda x: norm(x, correction=1), ROWS, "n - 1"),
    "store for atomic": (lambda x: x.sum(0), lambda x: x[-8:].sum(0), ROWS, "atomic"),
    "split sum stored": (
        lambda a, b: (a - 0.5) @ (b - 0.5),
        lambda a, b: (a[:, 80:] - 0.5) @ (b[80:] - 0.5),
        MATMUL,
        "atomic",
    ),
    "not reset": (lambda x: x.sum(-1), lambda x: x.sum(-1).cumsum(0), ROWS, "not reset"),
    "nan dropped": (torch.relu, lambda x: torch.where(x > 0, x, 0), ROWS, "NaN dropped"),
    "truncation": (lambda a: a // 7, lambda a: a.div(7, rounding_mode="trunc"), [torch.int64, *ROWS], "truncates"),
    "swapped axes": (torch.exp, lambda x: x.exp().t().contiguous(), SQUARE, "swapped axes"),
    "pool edges": (pool, lambda x: pool(x, True), SQUARE, "pool's edge"),
    "unwritten": (torch.exp, unwritten, ROWS, "never written"),
    "zeros": (torch.exp, torch.zeros_like, ROWS, "zero"),
    "missing scale": (lambda x: x.exp() / 8, torch.exp, ROWS, "factor of 8:"),
    "cached": (torch.exp, cached(torch.exp), ROWS, "cached"),
    "last of ties": (lambda x: x.argmax(1), lambda x: 499 - x.flip(1).argmax(1), ROWS, "ties"),
    "zero as padding": (greatest, lambda x: greatest(x, spoilt(x.clone(), x == 0, -math.inf)), SQUARE, "ties"),
    "relu as identity": (torch.relu, torch.clone, ROWS, "like the example's"),
    "infinity": (torch.sigmoid, lambda x: x.sigmoid() + x * 0, ROWS, "infinity"),
    "wrong dtype": (torch.exp, lambda x: x.double().exp(), ROWS, "cast"),
    "in place": (torch.exp, torch.exp_, ROWS, "in place"),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_kind_of_bug_is_guessed(name, device):
    reference, kernel, shapes, words = BUGS[name]
    dtype, *shapes = shapes if isinstance(shapes[0], torch.dtype) else (torch.float32, *shapes)
    args = [(torch.rand(shape, device=device) * (1 if dtype.is_floating_point else 50)).to(dtype) for shape in shapes]
    finding = check_callables(reference, {"kernel": kernel}, args)["kernel"].finding
    assert words in finding.likely, finding


def test_a_mismatch_in_a_late_slice_has_the_index_and_the_place_of_the_whole(device):
    x = torch.rand(64, 8, 50, device=device)
    expectation = Expectation(Subject(x.exp, [x], block=x.numel() // 4))
    result = spoilt(x.exp(), slice(41, None), 0.0)
    result[57, 3, 9] = math.inf
    found = expectation.grade(expectation.form, values(result)).symptoms.mismatch
    assert (found.where, found.wrong, found.total) == ("in the last 23 indices of dimension 0", 23 * 400, x.numel())
    assert found.index[0] >= 41 and found.got == result[found.index] and found.true == x.double().exp()[found.index]


def test_a_banded_draw_tells_which_hazard_it_was():
    x = torch.randn(16, 64)
    hazards.banded(x, torch.Generator())
    assert band(x.exp().isinf()) is hazards.huge
