"""Backward passes: right ones must pass, and honest bugs must not."""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import burnish
from burnish.core.precision import Precision
from burnish.judge import check_callables, memory, outcome
from burnish.judge.gradients import Backward
from burnish.judge.noise import Noise
from burnish.judge.oracle import Oracle
from burnish.judge.rounding import Rounding, to_tf32
from burnish.judge.trace import Trace

aten = torch.ops.aten
KINDS = ["float32", "bfloat16", "autocast"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def judged(model, candidate, *args, autocast=False):
    backward = Backward(dict(model.named_parameters()) if isinstance(model, nn.Module) else {})
    with torch.autocast("cpu", enabled=autocast):
        candidates = {"it": partial(backward.shown, candidate)}
        return check_callables(MethodType(backward.shown, model), candidates, args)["it"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.last = nn.Embedding(20, 32), nn.LayerNorm(32), nn.RMSNorm(32)
        self.qkv, self.up, self.head = nn.Linear(32, 96), nn.Linear(32, 32), nn.Linear(32, 20)

    def forward(self, tokens, x):
        x = x + self.embedding(tokens)
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(self.last(x + F.gelu(self.up(x)))).flatten(0, 1).float(), tokens.flatten())


def mlp():
    layers = nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32), nn.SiLU(), nn.Linear(32, 16), nn.Tanh()
    return nn.Sequential(*layers), [torch.randn(24, 32)]


def transformer():
    return Block(), [torch.randint(20, (3, 16)), torch.randn(3, 16, 32)]


def cnn():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 8, 3, stride=2), nn.GroupNorm(2, 8), nn.Sigmoid(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*first, *second), [torch.randn(4, 3, 16, 16)]


def built(make, kind):
    model, args = make()
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    return model.to(dtype), [arg.to(dtype).requires_grad_() if arg.is_floating_point() else arg for arg in args]


def in_float64(model):
    """It rounds nowhere inside, as if all were one kernel."""
    twin = copy.deepcopy(model).double()

    def call(*args):
        state = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in held.items()}
        wide = tuple(arg.double() if arg.is_floating_point() else arg for arg in args)
        result = torch.func.functional_call(twin, state, wide)
        for name, buffer in model.named_buffers():
            buffer.copy_(state[name])
        return result.to(args[-1].dtype) if result.ndim else result

    held = model.state_dict(keep_vars=True)
    return call


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
@pytest.mark.parametrize("make", [mlp, transformer, cnn])
def test_a_pass_that_never_rounds_is_right(make, kind):
    model, args = built(make, kind)
    verdict = judged(model, in_float64(model), *args)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize(("make", "kind"), [(transformer, "autocast"), (cnn, "float32")])
def test_inductors_backward_pass_is_right(make, kind):
    model, args = built(make, kind)
    verdict = judged(model, torch.compile(model), *args, autocast=kind == "autocast")
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [mlp, transformer, cnn])
def test_a_gradient_that_is_a_tenth_too_large_is_not(make, kind):
    model, args = built(make, kind)

    def candidate(*args):
        *rest, x = args
        return model(*rest, x + (x - x.detach()) / 10)

    assert "in the gradient of input" in judged(model, candidate, *args, autocast=kind == "autocast").reason


@pytest.mark.parametrize("factor", [0.0, 1e-3])
def test_a_recurrent_layers_gradients_have_a_truth(factor):
    model, x = nn.LSTM(8, 8), torch.randn(5, 3, 8, requires_grad=True)

    def candidate(x):
        weights = {name: weight.double() for name, weight in model.named_parameters()}
        output, states = torch.func.functional_call(twin, weights, (x + (x - x.detach()) * factor).double())
        return output.float(), tuple(state.float() for state in states)

    twin = copy.deepcopy(model)
    verdict = judged(model, candidate, x)
    assert verdict.status == ("rejected" if factor else "passed"), verdict.reason
    assert torch.backends.mkldnn.enabled


def norm(bug=None):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            centred = x.float() - x.float().mean(-1, keepdim=True)
            rstd = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
            ctx.save_for_backward(centred * rstd, rstd, weight)
            return (centred * rstd * weight).to(x.dtype)

        @staticmethod
        def backward(ctx, incoming):
            normed, rstd, weight = ctx.saved_tensors
            scaled = incoming.float() * weight
            count = normed.size(-1) - (bug == "n - 1")
            level = 0 if bug == "a term dropped" else scaled.flip(-1).sum(-1, keepdim=True) / count
            of_x = (scaled - level - normed * (scaled * normed).cumsum(-1)[:, -1:] / count) * rstd
            of_weight = torch.zeros_like(weight, dtype=torch.bfloat16 if bug == "half sums" else torch.float32)
            for terms in (incoming * normed)[: -1 if bug == "a row left out" else None]:
                of_weight += terms
            return of_x.to(incoming.dtype), of_weight.to(weight.dtype)

    return Norm.apply


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", [None, "a term dropped", "n - 1", "half sums", "a row left out"])
def test_a_norms_own_backward(bug, dtype):
    x, weight = (torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in ((512, 16), (16,)))
    verdict = judged(lambda x, weight: F.layer_norm(x.float(), (16,), weight.float()).to(dtype), norm(bug), x, weight)
    assert verdict.status == ("rejected" if bug else "passed"), verdict.reason
    assert not bug or "the gradient of input" in verdict.reason


def attention(bug=None):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, key, value):
            ctx.save_for_backward(query, key, value)
            return F.scaled_dot_product_attention(query, key, value)

        @staticmethod
        def backward(ctx, incoming):
            query, key, value, given = (tensor.float() for tensor in (*ctx.saved_tensors, incoming))
            weights = (query @ key.mT / 4).softmax(-1)
            of_weights = given @ value.mT
            level = 0 if bug == "a term dropped" else (weights * of_weights).sum(-1, keepdim=True)
            of_scores = (weights * (of_weights - level)).to(torch.half if bug == "half" else incoming.dtype).float()
            found = of_scores @ key / 4, of_scores.mT @ query / 4, weights.to(incoming.dtype).float().mT @ given
            return tuple(each.to(incoming.dtype) for each in found)

    return Attention.apply


@pytest.mark.parametrize(
    ("bug", "dtype"),
    [(None, torch.float32), (None, torch.bfloat16), ("half", torch.float32), ("a term dropped", torch.bfloat16)],
)
def test_attentions_own_backward(bug, dtype, device):
    args = [torch.randn(2, 2, 24, 16, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    verdict = judged(lambda *args: F.scaled_dot_product_attention(*args), attention(bug), *args)
    assert verdict.status == ("rejected" if bug else "passed"), verdict.reason


def grouped_attention(x):
    mask = torch.arange(8.0, dtype=x.dtype, device=x.device).expand(8, 8)
    return F.scaled_dot_product_attention(x * 1.1, x[:, :2].sin(), x[:, 2:].cos(), mask, scale=0.3, enable_gqa=True)


FUNCTIONS = {
    "attention": grouped_attention,
    "causal": lambda x: F.scaled_dot_product_attention(x * 1.1, x.sin(), x.cos(), is_causal=True),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "batch norm": lambda x: F.batch_norm(x.detach(), None, None, x[0, :, 0, 0], x[1, :, 0, 0], training=True),
    "layer norm": lambda x: F.layer_norm(x, (8,), x[0, 0, 0]),
    "convolution": lambda x: F.conv2d(x, x[:, :2, :3, :3], x[0, 0, 0, :2], stride=2, groups=2),
    "transposed": lambda x: F.conv_transpose2d(x, x[0, :, None, :3, :3], stride=2),
    "pools": lambda x: F.interpolate(F.avg_pool2d(F.max_pool2d(x, 3, 1), 3, 1), scale_factor=2, mode="bilinear"),
    "embedding": lambda x: F.embedding(
        torch.arange(40).to(x.device) % 7, x[0, 0], padding_idx=2, scale_grad_by_freq=True
    ),
    "gates": lambda x: F.glu(F.mish(F.elu(x)) + F.softplus(x) + F.logsigmoid(x) + F.hardswish(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_truth_is_float64s_and_noise_is_of_roundings_size(name, device):
    x = torch.randn(2, 4, 8, 8, device=device, requires_grad=True)
    incoming, wide = torch.randn_like(FUNCTIONS[name](x)), x.double()
    (expected,) = torch.autograd.grad(FUNCTIONS[name](wide), wide, incoming.double())
    for rounding, least, most in ((None, 0, 1e-13), (Rounding(Precision(), 0, Noise(), False), 1e-7, 3e-5)):
        with Oracle(rounding) as oracle:
            (found,) = torch.autograd.grad(FUNCTIONS[name](x), x, incoming)
        assert least <= (oracle.truth(found) - expected).norm() / expected.norm() < most


def test_what_autograd_saved_is_not_taken_for_given():
    x = torch.randn(4, 8, requires_grad=True)
    backward = Backward({})
    with Trace() as trace:
        backward.shown(lambda x: F.layer_norm(x.exp().softmax(-1), (8,)).data * x.tanh(), x)
    given = {id(value.given) for step in trace.steps for value in step.operands if value.given is not None}
    assert trace.is_pure
    assert len(given) == 2  # x, and the incoming gradient


@pytest.mark.parametrize("name", ["attention", "softmax", "batch norm", "layer norm", "convolution"])
def test_a_large_backward_pass_is_judged_in_slices(name, monkeypatch):
    monkeypatch.setattr(memory, "block_size", lambda device: 256)
    function, x = FUNCTIONS[name], torch.randn(2, 4, 8, 8, requires_grad=True)
    verdict = judged(function, lambda x: function(x.double()).float(), x)
    assert verdict.passed, verdict.reason
    assert judged(function, lambda x: function(x + (x - x.detach()) / 1000), x).status == "rejected"


def convolution_gradients(incoming, x, weight):
    return aten.convolution_backward(incoming, x, weight, [8], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)


@pytest.mark.parametrize("is_permitted", [False, True])
def test_a_convolutions_gradients_may_use_tf32_where_cudnns_flag_permits(is_permitted):
    def coarse(*args):
        return *convolution_gradients(*map(to_tf32, args))[:2], args[0].sum((0, 2, 3))

    args = torch.randn(2, 8, 6, 6), torch.randn(2, 4, 6, 6), torch.randn(8, 4, 3, 3)
    precision = Precision(tf32_convolution=is_permitted)
    verdict = check_callables(convolution_gradients, {"it": coarse}, args, precision=precision)["it"]
    assert verdict.passed == is_permitted, verdict.reason


def operator_cases():
    x, incoming, weight = torch.randn(4, 4, 8, 8), torch.randn(4, 4, 8, 8), torch.randn(8)
    _, mean, rstd = aten.native_layer_norm(x, [8], weight, None, 1e-5)
    yield aten.native_layer_norm_backward, (incoming, x, [8], mean, rstd, weight, weight + 1, [True] * 3)
    _, mean, rstd = aten.native_batch_norm(x, weight[:4], None, None, None, True, 0.1, 1e-5)
    yield aten.native_batch_norm_backward, (incoming, x, weight[:4], None, None, mean, rstd, True, 1e-5, [True] * 3)
    _, mean, rstd = aten.native_group_norm(x, weight[:4], None, 4, 4, 64, 2, 1e-5)
    yield aten.native_group_norm_backward, (incoming, x, mean, rstd, weight[:4], 4, 4, 64, 2, [True] * 3)
    yield aten._softmax_backward_data, (incoming, x.softmax(-1), -1, torch.float32)
    yield aten._log_softmax_backward_data, (incoming, x.log_softmax(-1), -1, torch.float32)
    for op in (aten.gelu_backward, aten.silu_backward, aten.tanh_backward, aten.sigmoid_backward):
        yield op, (incoming, x.sigmoid())
    yield aten.embedding_dense_backward, (incoming, torch.randint(5, (4, 4, 8)), 5, -1, False)
    labels = torch.randint(8, (8,))
    yield aten.nll_loss_backward, (torch.tensor(1.0), x[0, 0], labels, weight, 1, -100, torch.tensor(8.0))
    window = [3, 3], [1, 1], [1, 1], [1, 1], False
    yield aten.max_pool2d_with_indices_backward, (incoming, x, *window, aten.max_pool2d_with_indices(x, *window)[1])


@pytest.mark.parametrize("name", [op.__name__ for op, _ in operator_cases()])
def test_a_backward_operator_may_be_taken_apart(name):
    op, args = next(case for case in operator_cases() if case[0].__name__ == name)
    apart = torch._decomp.decomposition_table.get(op.default) or pytest.skip("this PyTorch cannot take it apart")

    def wrong(first, *rest):
        return op(first * 1.0001, *rest)

    verdicts = check_callables(lambda *args: op(*args), {"apart": apart, "wrong": wrong}, args)
    assert verdicts["apart"].passed, verdicts["apart"].reason
    assert verdicts["wrong"].status == "rejected"


def test_two_gradients_may_be_one_tensor_but_not_two_views_of_it():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(context, x, a, b, as_views):
            context.as_views = as_views
            return x + a + b

        @staticmethod
        def backward(context, gradient):
            total = gradient.sum(0)
            return None, *(total.view(-1) if context.as_views else total for _ in range(2)), None

    shown, args = Backward({}).shown, (torch.randn(16, 8), *(torch.randn(8, requires_grad=True) for _ in range(2)))
    candidates = {views: lambda *args, views=views: shown(Sum.apply, *args, views) for views in (False, True)}
    verdicts = check_callables(lambda *args: shown(lambda x, a, b: x + a + b, *args), candidates, args)
    assert verdicts[False].passed and "is a view of the gradient of input 1" in verdicts[True].reason


@pytest.mark.parametrize(
    "first, second, overlap",
    [(slice(4), 3, True), (slice(3), 3, False), ((..., slice(4)), (..., slice(4, 8)), False), (2, slice(1, 4), True)],
)
def test_a_gradient_may_share_a_storage_with_another_but_no_element(first, second, overlap):
    def form(*gradients):
        return outcome.form(outcome.Named({outcome.GRADIENT + str(at): x for at, x in enumerate(gradients)}), [])

    whole = torch.randn(4, 8)
    parts = whole[first], whole[second]
    assert bool(outcome.difference(form(*map(torch.clone, parts)), form(*parts))) == overlap


def test_a_complex_constant_may_be_in_the_backward_pass():
    x = torch.randn(8, 8, requires_grad=True)
    assert burnish.check(lambda x: torch.exp(1j * x).real, lambda x: torch.exp(x * 1j).real, (x,), backward=True).passed
