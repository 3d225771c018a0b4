import pytest
import torch
import torch.nn.functional as F

from burnish.core.precision import Precision
from burnish.judge import operators
from burnish.judge.expectation import Expectation
from burnish.judge.noise import Noise
from burnish.judge.oracle import Oracle
from burnish.judge.outcome import values
from burnish.judge.rounding import Rounding, convolution_terms, to_tf32
from burnish.judge.slices import Replay
from burnish.judge.subject import Subject
from burnish.judge.widened import transposed_in_pieces


def truth(function, *args):
    with torch.no_grad(), Oracle() as oracle:
        result = function(*args)
    return oracle.truth(result)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-13)


def test_a_cast_to_float32_inside_does_not_round_the_truth(device):
    x = torch.randn(5, 7, device=device).bfloat16()
    assert_exact(truth(lambda x: (x * 1.1).float().softmax(-1), x), (x.double() * 1.1).softmax(-1))


def test_a_narrowing_cast_is_kept(device):
    x = torch.randn(5, 7, device=device)
    assert_exact(truth(lambda x: x.exp().half().float() / 3, x), x.double().exp().half().double() / 3)


def test_the_function_sees_its_own_dtype(device):
    x = torch.randn(5, device=device)
    assert_exact(truth(lambda x: x / 3 + torch.finfo(x.dtype).eps, x), x.double() / 3 + 2.0**-23)


def test_writes_through_views_reach_the_truth(device):
    def function(x):
        y = x / 3
        y[1:].mul_(y[:1].clone()).t()[0].add_(0.1)
        return y

    x = torch.randn(5, 7, device=device)
    assert_exact(truth(function, x), function(x.double()))


def test_random_numbers_are_those_of_eager(device):
    x = torch.randn(50, device=device)
    torch.manual_seed(1)
    kept, noise = F.dropout(torch.ones_like(x), 0.5), torch.randn_like(x)
    torch.manual_seed(1)
    actual = truth(lambda x: F.dropout(x, 0.5) / 3 + torch.randn_like(x), x)
    assert_exact(actual, x.double() * kept / 3 + noise)


def test_a_custom_operator_is_never_handed_doubles():
    seen = set()

    @torch.library.custom_op("burnish_judge_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        seen.add(x.dtype)
        return x * 2

    x = torch.randn(50)
    assert_exact(truth(lambda x: twice(x.exp()) / 3, x), x.double().exp().float().double() * 2 / 3)
    assert seen == {torch.float32}


def test_an_operator_with_no_float64_kernel_runs_as_it_is(device):
    lstm, x = torch.nn.LSTM(4, 6).to(device), torch.randn(5, 2, 4, device=device)
    actual = truth(lambda x: lstm(x)[0], x)
    torch.testing.assert_close(actual, lstm.double()(x.double())[0], rtol=1e-3, atol=1e-3)


def test_fused_attention_has_a_truth(device):
    q, k, v = torch.randn(3, 2, 4, 16, 8, device=device).half()
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_exact(truth(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), q, k, v), expected)


def test_complex_views_keep_their_truth():
    def rotate(x):
        pairs = torch.view_as_complex(x / 3)
        return torch.view_as_real(pairs * pairs)

    x = torch.randn(5, 2)
    assert_exact(truth(rotate, x), rotate(x.double()))


@pytest.mark.parametrize("is_permitted", [False, True])
def test_the_yardstick_is_at_the_permitted_precision(is_permitted):
    a, b = torch.randn(2, 64, 64)
    expectation = Expectation(Subject(lambda: a @ b, [a, b], precision=Precision(tf32_matmul=is_permitted)))
    assert (expectation.grade(expectation.form, values(to_tf32(a) @ to_tf32(b))).fault is None) == is_permitted
    assert expectation.grade(expectation.form, values(a.bfloat16().float() @ b.bfloat16().float() * 1.01)).fault


@pytest.mark.parametrize(
    ("name", "training", "expected"),
    [
        ("native_batch_norm", True, ["running_mean", "running_var"]),
        ("_native_batch_norm_legit", False, []),
        ("_native_batch_norm_legit_functional", True, []),
    ],
)
def test_batch_norm_writes_only_when_it_trains_in_place(name, training, expected):
    arguments = {"running_mean": torch.ones(1), "running_var": torch.ones(1), "training": training}
    assert operators.written(getattr(torch.ops.aten, name).default, arguments) == expected


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("mask", ["none", "padding", "causal"])
def test_a_noisy_run_of_fused_attention_is_near_its_truth(mask, norm_first, device):
    activation = "gelu" if device == "cpu" else "relu"  # a GPU's fused GELU is the tanh form
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first)
    layer, x = layer.to(device).eval(), torch.randn(3, 6, 16, device=device)
    hidden = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    causal, padding = hidden if mask == "causal" else None, hidden[2:5] if mask == "padding" else None

    def function():
        weights = layer.self_attn(x, x, x, padding, attn_mask=causal)[1]
        grouped = F.scaled_dot_product_attention(x[None], x[None, :1], x[None, :1], causal, enable_gqa=True)
        return torch.cat([layer(x, causal, padding), weights, grouped[0]], -1)

    with torch.no_grad(), Oracle(Rounding(Precision(), 0, Noise(), has_nan=False)) as oracle:
        noisy = oracle.truth(function())
    assert 1e-6 < (noisy - truth(function)).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["match", "tf32", "bf16"])
@pytest.mark.parametrize("function", [torch.bmm, torch.conv1d, torch.conv_transpose1d])
def test_bfloat16_operands_pass_only_when_asked_for_and_its_sums_never(name, function):
    a, b = torch.randn(2, 24, 24, 24)
    expectation = Expectation(Subject(lambda: function(a, b), [a, b], precision=Precision.granted(name, "cuda")))
    left, right = a.bfloat16().float(), b.bfloat16().float()
    assert (expectation.grade(expectation.form, values(function(left, right))).fault is None) == (name == "bf16")
    narrow, term = torch.zeros(()), function(left, right) / 200
    for _ in range(200):
        narrow = (narrow + term).bfloat16().float()
    assert expectation.grade(expectation.form, values(narrow)).fault


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 2), (3, 2, 1), (2, 2, 4), (7, 1, 1)])
def test_the_terms_of_a_convolution_are_those_of_its_fullest_sum(transposed, stride, dilation, groups):
    weight = torch.ones((8, 12 // groups, 3, 5) if transposed else (12, 8 // groups, 3, 5))
    arguments = {"weight": weight, "stride": [stride], "dilation": [dilation] * 2, "transposed": transposed}
    arguments |= {"groups": groups, "padding": [0, 0], "output_padding": [0, 0], "bias": None}
    assert convolution_terms(arguments) == torch.convolution(torch.ones(1, 8, 20, 20), **arguments).max()


@pytest.mark.parametrize("is_shared", [False, True])
def test_candidates_share_the_slices_of_the_truth(is_shared, monkeypatch):
    x = torch.rand(64, 64) + 1
    expectation = Expectation(Subject(lambda: x.sqrt() / 3, [x], block=1024, is_shared=is_shared))
    right = values((x.double().sqrt() / 3).float())
    assert not expectation.grade(expectation.form, right).fault
    replayed, part = [], Replay.part
    monkeypatch.setattr(Replay, "part", lambda *arguments: replayed.append(arguments) or part(*arguments))
    assert not expectation.grade(expectation.form, right).fault
    assert bool(replayed) != is_shared
    next(iter(right.values()))[40, 7] *= 1.0001
    assert expectation.grade(expectation.form, right).fault


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_transposed_convolution_in_pieces_is_the_same(device, has_bias):
    x, weight, bias = (torch.randn(shape, device=device).double() for shape in ((2, 3, 4, 5, 6), (3, 7, 3, 3, 2), 7))
    arguments = {"input": x, "weight": weight, "bias": bias if has_bias else None, "transposed": True, "groups": 1}
    arguments |= {"stride": [2, 1, 2], "padding": [1, 1, 0], "dilation": [1, 2, 1], "output_padding": [1, 0, 0]}
    torch.testing.assert_close(transposed_in_pieces(arguments, 3), torch.convolution(**arguments))
