import copy

import pytest
import torch
from language_models import VOCABULARY, small
from quantised import weights_of
from torch import nn

import burnish
from burnish import Weights
from burnish.core.formats import format_of
from burnish.quant import calibration
from burnish.quant.layers import PackedEmbedding, PackedLinear
from burnish.quant.quantiser import packed, quantise
from burnish.quant.twin import packed_in

TEXT, OTHER = torch.randint(VOCABULARY, (2, 3, 120), generator=torch.Generator().manual_seed(0))


def account(lm, format, **wishes):
    return quantise(lm, Weights(format, text=TEXT, calibration=OTHER, **wishes))[1]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 64), nn.Linear(64, 2)).eval()


def test_searched_clipping_beats_the_largest_weight():
    weights = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
    scales = weights.abs().amax(1, keepdim=True) / 3
    plain = (weights / scales).round() * scales
    assert (weights_of(packed(weights, format_of("int3"))) - weights).norm() < 0.8 * (plain - weights).norm()


@pytest.mark.parametrize("format", ["int3", "nf4", "intfp4", "learned4"])
def test_gptq_errs_less_on_inputs_like_those_that_it_saw(format):
    torch.manual_seed(0)
    weights, mixing = torch.randn(40, 200), torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
    seen, unseen = torch.randn(2, 1000, 200) @ mixing
    errors = [
        (unseen @ (weights_of(packed(weights, format_of(format), moments=moments)) - weights).T).norm()
        for moments in (None, seen.T @ seen)
    ]
    assert errors[1] < 0.5 * errors[0]


def test_a_rotation_spreads_outliers():
    weights = torch.randn(40, 192, generator=torch.Generator().manual_seed(0))
    weights[:, ::50] *= 30
    plain, turned = (packed(weights, format_of("int4"), rotates) for rotates in (False, True))
    assert (weights_of(turned) - weights).norm() < 0.7 * (weights_of(plain) - weights).norm()
    x = torch.randn(3, 192)
    torch.testing.assert_close(PackedLinear(turned, None)(x), x @ weights_of(turned).T, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_twin_computes_with_the_dequantised_weights_and_the_model_stays(family):
    lm = small(family)
    before, by_hand = copy.deepcopy(lm.state_dict()), copy.deepcopy(lm)
    twin, found = quantise(lm, Weights("int4/32", text=TEXT))
    for name in packed_in(twin):
        by_hand.get_submodule(name).weight.copy_(twin.get_submodule(name).weight)
    torch.testing.assert_close(twin(TEXT).logits, by_hand(TEXT).logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(lm.state_dict(), before, rtol=0, atol=0)
    assert isinstance(twin.get_input_embeddings(), PackedEmbedding) == (family == "gpt2")
    assert found.bits == 4.5 and found.bytes < found.original_bytes

    theirs, ours = (each(TEXT, labels=TEXT) for each in (lm, by_hand))
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (theirs, ours))
    agreement = (p.logits.argmax(-1) == q.logits.argmax(-1)).float().mean()
    expected = 357, theirs.loss.exp(), ours.loss.exp(), torch.distributions.kl_divergence(p, q).mean(), agreement
    assert tuple(vars(found.loss).values()) == pytest.approx(tuple(map(float, expected)), rel=3e-3)


def test_moments_are_the_same_in_several_passes(monkeypatch):
    lm = small("llama", num_hidden_layers=1)
    whole = account(lm, "int3", method="gptq")
    monkeypatch.setattr(calibration, "MOST_BYTES", 1)
    assert account(lm, "int3", method="gptq") == whole and whole.loss.kl < account(lm, "int3").loss.kl


def test_bits_go_to_the_layer_that_matters():
    class Uneven(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud = nn.Linear(128, 64), nn.Linear(128, 64)

        def forward(self, x):
            return self.faint(x) / 100 + self.loud(x).relu_()

    x = torch.randn(50, 128)
    found = quantise(Uneven(), Weights(["int2", "int4", "int6"], bits=4.2), lambda model: model(x))[1]
    assert found.formats == {"faint": "int2", "loud": "int6"} and found.bits == 4.125 and 0 < found.error < 0.05


def test_a_limit_on_quality_takes_no_more_bits_than_it_needs():
    lm = small("llama", num_hidden_layers=1)
    low, high = account(lm, "int3"), account(lm, "int6")
    found = account(lm, ["int3", "int6"], max_kl=low.loss.kl / 4)
    assert high.loss.kl < found.loss.kl <= low.loss.kl / 4 and low.bits < found.bits < high.bits


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max_kl": 1e-4}, "KL divergence is"),
        ({"min_agreement": 0.99}, "agree at"),
        ({"max_perplexity_rise": 0.01}, "perplexity rises"),
    ],
)
def test_past_a_limit_it_refuses(limit, message):
    lm = small("llama", num_hidden_layers=1)
    own = lm.generate(TEXT[:, :2], attention_mask=torch.ones(3, 2), min_new_tokens=40, max_new_tokens=40)
    with pytest.raises(burnish.QualityError, match=message):
        burnish.optimize_decode(lm, weights=Weights("int2", text=own, **limit))


def test_what_is_kept_hooked_or_tiny_stays():
    model = mlp()
    assert set(quantise(model, Weights("int8"))[1].formats) == {"0", "2"}
    assert set(quantise(model, Weights("int8", keep="*2"))[1].formats) == {"0"}
    model[0].register_forward_hook(lambda *given: -given[2])
    assert set(quantise(model, Weights("int8"))[1].formats) == {"2"}
    assert isinstance(quantise(model[2], Weights("int8"))[0], PackedLinear)


def test_a_tied_embedding_refuses_an_unknown_token():
    table = quantise(small("gpt2"), Weights("int8"))[0].get_input_embeddings()
    for token in (-1, VOCABULARY):
        with pytest.raises(IndexError):
            table(torch.tensor([token]))


def with_nan():
    model = mlp()
    model[2].weight.data[3, 4] = torch.nan
    return model


@pytest.mark.parametrize(
    ("model", "wishes", "message"),
    [
        (with_nan, {}, "weight of 2 holds NaN"),
        (nn.ReLU, {}, "nothing to quantise"),
        (lambda: torch.relu, {}, "needs a module"),
        (mlp, {"keep": "head"}, "matches none"),
        (mlp, {"keep": "*"}, "beside those to keep"),
        (mlp, {"keep": 3}, "keep is 3"),
        (mlp, {"format": []}, "list of formats is empty"),
        (mlp, {"text": "Some words", "tokenizer": "gpt2"}, "one that is loaded"),
        (mlp, {"method": "gptq", "calibration": torch.ones(9, 3)}, "tuples of arguments"),
        (mlp, {"bits": 4}, "need 4.208 bits"),
        (mlp, {"max_kl": 0.1}, "needs a text"),
        (mlp, {"max_kl": -1}, "number from 0"),
        (mlp, {"method": "awq"}, "method is 'awq'"),
        (mlp, {"method": "gptq"}, "Give `calibration`"),
        (mlp, {"format": ["int4", "int8"]}, "give a size"),
        (mlp, {"text": TEXT}, "causal language model"),
        (lambda: small("gpt2"), {"text": "Some words"}, "Give `tokenizer`"),
        (lambda: small("gpt2"), {"text": TEXT[:, :1]}, "too short"),
        (lambda: small("gpt2"), {"text": TEXT + 1}, "token outside"),
    ],
)
def test_bad_input_is_refused(model, wishes, message):
    with pytest.raises(burnish.BurnishError, match=message):
        quantise(model(), Weights(**{"format": "int4"} | wishes))


@pytest.mark.parametrize(("kind", "most"), [("int8", 0.015), ("fp8", 0.05)])
def test_only_many_rows_are_multiplied_in_eight_bits(kind, most):
    model, x = mlp()[0], torch.randn(4, 8, 64) * torch.logspace(-9, 9, 8)[:, None]
    model.bias = None
    plain, narrow = (quantise(model, Weights("int4/32", activations=each))[0] for each in (None, kind))
    errors = (narrow(x) - plain(x)).norm(dim=-1) / plain(x).norm(dim=-1)
    assert most / 5 < errors.min() and errors.max() < most and torch.equal(narrow(x[:3]), plain(x[:3]))
    x[0, 0], x[0, 1, 5] = 0, torch.nan
    assert not narrow(x)[0, 0].any() and narrow(x)[0, 1].isnan().all() and narrow(x)[1:].isfinite().all()


def test_each_of_the_two_can_be_cast_alone():
    model, x = mlp(), torch.randn(3, 64)
    twin = quantise(model, Weights("int4"))[0]
    expected = twin(x)
    assert model.half()(x.half()).dtype == torch.float16 and torch.equal(twin(x), expected)
    torch.testing.assert_close(twin.double()(x.double()).float(), expected)
    assert model[0].bias.dtype == torch.float16 and twin[0].packed.scales.dtype == torch.bfloat16


def test_formats_are_chosen_without_gradients_and_in_float64():
    x, wishes = torch.randn(200, 64).double(), Weights(["int2", "int8"], method="gptq", bits=9)
    found = quantise(mlp().double(), wishes, torch.no_grad()(lambda model: model(x)))[1]
    assert set(found.formats.values()) == {"int8"}


def test_a_kept_embedding_keeps_the_layer_that_it_is_tied_to():
    twin, found = quantise(small("gpt2"), Weights("int8", keep="*wte"))
    assert "lm_head" not in found.formats and twin.lm_head.weight is twin.transformer.wte.weight


def test_gradients_pass_eight_bit_activations():
    twin, x = quantise(mlp()[0], Weights("int8", activations="int8"))[0], torch.randn(40, 64, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(twin(x).sum(), x)[0][0], twin.weight.sum(0))


def test_levels_must_fit_the_models_type():
    with pytest.raises(burnish.BurnishError, match="cannot hold"):
        quantise(mlp().half(), Weights(burnish.Format("wide", 8, "e5m2")))
