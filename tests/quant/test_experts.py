import copy

import pytest
import torch
from language_models import FAMILIES, USUAL, VOCABULARY, padded, small
from quantised import weights_of
from torch.testing import assert_close

from burnish import Weights
from burnish.core.formats import format_of
from burnish.decode.floor import token_bytes
from burnish.quant import calibration, quality, storage
from burnish.quant.quantiser import packed, quantise
from burnish.quant.text import windows
from burnish.quant.twin import layers_of, packed_in, twin_of

TEXT = torch.randint(VOCABULARY, (2, 60), generator=torch.Generator().manual_seed(0))
STACKS = ["model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"]


@pytest.fixture(params=["mixtral", "gpt_oss"])  # whose matrices lie the other way
def lm(request, monkeypatch):
    monkeypatch.setitem(FAMILIES, "gpt_oss", USUAL | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32})
    return small(request.param, num_hidden_layers=1)


@pytest.mark.parametrize("way", ["eager", "batched_mm", "grouped_mm"])
def test_experts_compute_with_the_dequantised_weights_and_the_model_stays(lm, way):
    lm.set_experts_implementation(way)
    before, dense = lm(**padded(7)).logits, copy.deepcopy(lm)
    twin, account = quantise(lm, Weights("int4/64", method="gptq", rotate=True, calibration=TEXT))
    for name, matrix in packed_in(twin).items():
        layer, weights = layers_of(dense)[name], weights_of(matrix)
        weights = weights.unflatten(0, (4, -1)) if layer.stack else weights
        layer.weight.copy_(weights.mT if layer.stack and layer.modules[0].is_transposed else weights)
    assert_close(twin(**padded(7)).logits, dense(**padded(7)).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(lm(**padded(7)).logits, before)
    assert set(STACKS) < account.formats.keys() and all(each.ndim < 3 for each in twin.parameters())


@pytest.mark.parametrize(("keep", "left"), [("*.experts", []), ("*down_proj", STACKS[:1]), (STACKS[0], STACKS[1:])])
def test_they_can_be_kept(lm, keep, left):
    assert [name for name in quantise(lm, Weights("int4", keep=keep))[1].formats if name in STACKS] == left


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_tied_stack_is_packed_once_or_not_at_all(is_hooked):
    lm = small("mixtral")
    first, second = (layer.mlp.experts for layer in lm.model.layers)
    second.down_proj = first.down_proj
    if is_hooked:
        second.register_forward_hook(lambda *_: None)
    twin = quantise(lm, Weights("int8"))[0]
    assert [name for name in packed_in(twin) if name.endswith("down_proj")] == ([] if is_hooked else STACKS[1:])
    x, routes = torch.randn(3, 128), {"top_k_index": torch.tensor([[0, 3]] * 3), "top_k_weights": torch.ones(3, 2)}
    expected = second(hidden_states=x, **routes)
    assert (twin.model.layers[1].mlp.experts(hidden_states=x, **routes) - expected).norm() < 0.03 * expected.norm()


def test_their_loss_is_foretold_on_the_same_scale_as_a_linear_layers():
    lm = small("mixtral", num_hidden_layers=1)
    layers, uses = layers_of(lm), windows(TEXT, lm, None, lm.device, "text")
    stakes = calibration.sensitivities(lm, list(layers.values()), uses, False)
    assert not any(each.requires_grad for each in lm.parameters())

    def foretold_over_found(name):
        (rows, columns), matrix = stakes[layers[name]], packed(layers[name].matrix, format_of("int5"))
        found = quality.loss_on(uses, lm, twin_of(lm, {name: matrix})).kl
        return rows @ (weights_of(matrix) - layers[name].matrix) ** 2 @ columns / found

    assert all(0.5 < foretold_over_found(name) / foretold_over_found("lm_head") < 2 for name in STACKS)


def test_they_load_with_no_weights_at_full_size(lm, tmp_path):
    twin = quantise(lm, Weights("nf4"))[0]
    storage.write(tmp_path / "weights", packed_in(twin))
    for layer in (layers_of(lm)[name] for name in STACKS):
        setattr(layer.modules[0], layer.stack, torch.nn.Parameter(layer.weight.to("meta")))
    loaded = storage.twin_from(tmp_path / "weights", lm, torch.device("cpu"))
    assert torch.equal(loaded(**padded(7)).logits, twin(**padded(7)).logits)


def test_the_floor_counts_only_the_codes_of_those_that_are_routed_to():
    few, many = (quantise(small("mixtral", num_local_experts=n), Weights("int4/64"))[0] for n in (4, 8))
    routers = 2 * 4 * 128 * 4  # layers, more experts, their inputs, and bytes
    assert token_bytes(many, 0) - token_bytes(few, 0) == routers


def test_the_floor_counts_codes_once_that_are_read_with_two_tables(lm):
    once, twice = (token_bytes(quantise(lm, Weights(format))[0], 0) for format in ("nvfp4", "intfp4"))
    assert twice == pytest.approx(once, rel=0.03)
