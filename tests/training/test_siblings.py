"""Projections of one input go forward and back together, and grouped heads are not repeated."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from trainable import assert_same_step

from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.training import backward_from, chunks, joined_gradients, plans_of
from burnish.core.device import H100
from burnish.pipeline import training


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(training, "plans_of", lambda joint, saving, _, *rest: plans_of(joint, saving, H100, *rest))
    monkeypatch.setattr(training, "backward_from", lambda *given: backward_from(*given[:3], H100, given[-1]))


def passes(fast):
    """The forward plan, and the backward from all results."""
    forward, backward, *_ = (graph.plan for graph in fast._recipe.graphs.values())
    return forward, backward


def products(fast):
    return tuple(sum(kind_of(call) in ("mm", "addmm") for call in plan.steps) for plan in passes(fast))


def attend(q, k, v, groups=1, **options):
    q, k, v = (each.unflatten(-1, (-1, 8)).transpose(1, 2) for each in (q, k, v))
    k, v = (each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


class Projections(nn.Module):
    def __init__(self, function, widths=(32, 32, 32), biases=(True, True, True)):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(nn.Linear(32, width, bias) for width, bias in zip(widths, biases, strict=True))

    def forward(self, x):
        return self.function(x, *self.layers)


def attention(x, q, k, v):
    return x + attend(q(x), k(x), v(x), q.out_features // k.out_features)


def tokens():
    return torch.randn(2, 6, 32, requires_grad=True)


@pytest.mark.usefixtures("as_on_a_gpu")
class TestProjections:
    @pytest.mark.parametrize("widths", [(32, 32, 32), (32, 16, 16)])
    @pytest.mark.parametrize("biases", [(True, True, True), (False, False, False), (True, False, True)])
    def test_three_take_one_product_forward_and_two_back(self, untuned, widths, biases):
        fast = untuned(model := Projections(attention, widths, biases), tokens())
        assert products(fast) == (1, 2)
        assert_same_step(fast, model, tokens())

    def test_no_two_gradients_share_memory(self, untuned):
        untuned(model := Projections(attention), tokens())(tokens()).sum().backward()
        assert len({weight.grad.untyped_storage().data_ptr() for weight in model.parameters()}) == 6

    def test_under_autocast(self, untuned):
        model = nn.Sequential(nn.LayerNorm(32), Projections(attention))
        with torch.autocast("cpu", torch.bfloat16):
            fast = untuned(model, tokens())
            assert_same_step(fast, model, tokens(), rtol=0.02, atol=1e-4)
        assert products(fast)[1] == 2

    def test_gradients_in_float16_are_added_in_float32(self, untuned):
        model = Projections(lambda x, q, k, v: q(x := x + 1).float() + k(x).float() + v(x).float(), biases=[False] * 3)
        for layer in model.layers:
            nn.init.eye_(layer.weight)
        with torch.autocast("cpu", torch.float16):
            (gradient,) = torch.autograd.grad(untuned(model, tokens())(x := tokens()).sum() * 30_000, x)
        assert gradient.unique().tolist() == [90_000]

    def test_those_that_go_in_chunks_stay_apart(self, untuned, monkeypatch):
        monkeypatch.setattr(chunks, "LEAST_BYTES", 0)
        model = Projections(lambda x, *heads: sum(head(x).logsumexp(1).mean() for head in heads), [256] * 3)
        fast = untuned(model, torch.randn(512, 32, requires_grad=True))
        assert max(math.prod(spec.shape) for plan in passes(fast) for spec in plan.specs.values()) <= 256 * 256

    def test_dropout_meets_the_strides_that_it_meets_in_eager(self, untuned):
        model = Projections(lambda x, *layers: sum(torch.native_dropout(layer(x), 0.5, True)[0] for layer in layers))
        forward, _ = passes(untuned(model, tokens()))
        assert [forward.specs[call.reads[0]].strides for call in forward.steps if call.draws] == [(192, 32, 1)] * 3

    @pytest.mark.parametrize(("frozen", "back"), [((0, 1, 2), 1), ((0,), 3), ((1,), 5)])
    def test_frozen_weights_get_no_gradient(self, untuned, frozen, back):
        model = Projections(attention)
        for at in frozen:
            model.layers[at].requires_grad_(False)
        fast = untuned(model, tokens())
        assert products(fast)[1] == back
        assert_same_step(fast, model, tokens())

    def test_tied_weights_get_the_sum(self, untuned):
        model = Projections(attention)
        model.layers[2].weight = model.layers[0].weight
        assert_same_step(untuned(model, tokens()), model, tokens())

    def test_a_weight_that_the_loss_does_not_reach_gets_no_gradient(self, untuned):
        model = Projections(lambda x, q, k, v: ((q(x) * k(x)).sum(), v(x).sin()))
        untuned(model, tokens())(tokens())[0].backward()
        assert [layer.weight.grad is None for layer in model.layers] == [False, False, True]

    def test_one_whose_gradient_follows_from_anothers_stays_apart(self, untuned):
        model = Projections(lambda x, q, k, v: k(q(x).sin() + x) * x)
        fast = untuned(model, tokens())
        assert products(fast) == (2, 4)
        assert_same_step(fast, model, tokens())

    def test_gradients_stay_apart_where_copying_them_costs_more_than_it_spares(self, untuned, monkeypatch):
        monkeypatch.setattr(joined_gradients, "_LAUNCH", 0)
        assert products(untuned(Projections(attention), tokens())) == (1, 6)

    def test_nothing_is_joined_without_rewrites(self, untuned):
        assert products(untuned(Projections(attention), tokens(), rewrites=False)) == (3, 6)


def heads_of_keys(fast):
    calls = [(plan, call) for plan in passes(fast) for call in plan.steps if "attention" in call.op]
    return [plan.specs[call.given["key"].name].shape[1] for plan, call in calls]


@pytest.mark.parametrize(
    ("options", "heads"),
    [({}, 2), ({"is_causal": True}, 2), ({"attn_mask": torch.randn(6, 6)}, 4)],
)
def test_attention_without_a_mask_takes_the_heads_unrepeated(untuned, options, heads):
    model = Projections(lambda x, q, k, v: attend(q(x), k(x), v(x), 2, **options), (32, 16, 16))
    fast = untuned(model, tokens())
    assert heads_of_keys(fast) == [heads, heads]
    assert_same_step(fast, model, tokens())


def test_the_gradients_of_unrepeated_heads_are_planned_as_pytorch_lays_them_out(untuned):
    def function(x, q, k, v):
        k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2).contiguous() for layer in (k, v))
        k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q(x).unflatten(-1, (-1, 8)).transpose(1, 2), k, v)

    _, backward = passes(untuned(Projections(function, (32, 16, 16)), tokens()))
    (call,) = (call for call in backward.steps if "attention" in call.op)
    assert [backward.specs[name].strides for name in call.writes[1:]] == [(96, 8, 16, 1)] * 2


def test_heads_that_are_repeated_in_another_order_stay_so(untuned):
    def tiled(x, *layers):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in layers)
        k, v = (each[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    fast = untuned(model := Projections(tiled, (32, 16, 16)), tokens())
    assert heads_of_keys(fast) == [4, 4]
    assert_same_step(fast, model, tokens())
