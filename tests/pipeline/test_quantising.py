import copy

import pytest
import torch
from language_models import VOCABULARY, padded, small
from rich.console import Console
from safetensors.torch import load_file
from torch import nn

import burnish
from burnish import export, pipeline
from burnish.pipeline.quantising import quantised
from burnish.quant.quantiser import quantise
from burnish.report import summary
from burnish.report.closing import quantisation_remarks
from burnish.runtime import bundle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(200, 70), nn.LayerNorm(70), nn.GELU(), nn.Linear(70, 64)).eval()


@pytest.fixture(scope="module", params=DEVICES)
def optimised(request, private_home):
    model, x = mlp().to(request.param), torch.randn(2, 200, device=request.param)
    options = pipeline.Options(0, against="eager", weights=burnish.Weights("nvfp4", rotate=True))
    return model, x, pipeline.run(model, (x,), None, options)


@torch.no_grad()
def test_the_kernels_are_held_to_the_dequantised_weights_and_race_the_full_ones(optimised):
    model, x, fast = optimised
    by_hand, report = copy.deepcopy(model), fast.report
    for at in (0, 3):
        by_hand[at].weight.copy_(fast[at].weight)
    torch.testing.assert_close(fast(x), by_hand(x))
    assert (report.winner, report.best_pytorch, report.frozen) == ("burnish", "eager at full size", True)
    assert not report.left_to_pytorch and not fast.fallbacks and type(model[0]) is nn.Linear
    assert report.quantisation.error == pytest.approx(float((fast(x) - model(x)).norm() / model(x).norm()), rel=1e-3)
    with (console := Console(width=200)).capture() as shown:
        console.print(summary(report))
    assert "2 layers in nvfp4, by rounding after a rotation" in shown.get()


@torch.no_grad()
def test_a_bundle_holds_the_codes_and_needs_no_full_weights(optimised, tmp_path):
    _, x, fast = optimised
    fast.save(tmp_path / "a")
    assert load_file(tmp_path / "a/weights.safetensors")["0/words"].dtype == torch.int32
    hollow = mlp()
    for at in (0, 3):
        hollow[at].weight = nn.Parameter(hollow[at].weight.to("meta"))
    loaded = burnish.load(tmp_path / "a", hollow, check=True)
    assert torch.equal(loaded(x), fast(x)) and loaded.report.quantisation == fast.report.quantisation
    loaded.save(tmp_path / "a")
    bundle.update(tmp_path / "b", lambda: bundle.entries(tmp_path / "a"))
    assert torch.equal(burnish.load(tmp_path / "b", mlp())(x), fast(x))


def test_a_bundle_minds_its_model_and_its_weights(optimised, tmp_path):
    model, x, fast = optimised
    fast.save(tmp_path)
    tuned = mlp()
    tuned[3].weight.data *= 1.1
    faults = {"other weights than those of 3": tuned, "layer '3' of 64 x 70": mlp()[:3]}
    for message, other in (faults | {"0.bias is on the meta device": mlp().to("meta")}).items():
        with pytest.raises(burnish.BurnishError, match=message):
            burnish.load(tmp_path, other)
    with pytest.raises(burnish.BurnishError, match="holds quantised weights"):
        export.Subject(*bundle.read(tmp_path))
    with pytest.raises(burnish.BurnishError, match="holds quantised weights"):
        burnish.retune(tmp_path, model, (x,))
    file = tmp_path / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x77")
    with pytest.raises(burnish.BurnishError, match=r"weights\.safetensors has changed"):
        burnish.load(tmp_path, model)


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_gives_the_text_of_the_dequantised_model(device, tmp_path):
    lm = small("llama", device=device, num_hidden_layers=1, tie_word_embeddings=True)
    text = torch.randint(VOCABULARY, (2, 50))
    wishes = burnish.Weights("int4/32", method="gptq", text=text[0], calibration=text[1])
    fast = burnish.optimize_decode(lm, 64, max_batch=1, budget=0, force=True, on_miss="raise", weights=wishes)
    fast.save(tmp_path)
    assert len([*tmp_path.rglob("*.safetensors")]) == 1 and fast.report.quantisation.loss.tokens == 49
    by_hand = copy.deepcopy(lm)
    for name in fast.report.quantisation.formats:
        by_hand.get_submodule(name).weight.copy_(fast.get_submodule(name).weight)
    asked = padded(9, device=device) | {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    expected = by_hand.generate(**asked).logits
    for side in (fast, burnish.load(tmp_path, lm.cpu())):
        torch.testing.assert_close(side.generate(**asked).logits, expected, rtol=0, atol=1e-4)
        assert not any("levels" in op for op in side.report.left_to_pytorch)
        assert all(region.kernels for region in side.report.regions if "levels" in region.ops)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "library"), [("int8", "_int_mm"), ("fp8", "_scaled_mm")])
@torch.no_grad()
def test_many_rows_go_to_the_eight_bit_kernel(kind, library, device):
    model, x = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 64)).to(device), torch.randn(48, 128, device=device)
    fast = burnish.optimize(model, (x,), budget=0, force=True, weights=burnish.Weights("int4", activations=kind))
    assert fast.report.winner == "burnish" and any(library in op for op in fast.report.left_to_pytorch)
    assert all(region.kernels for region in fast.report.regions)
    assert (fast(x) - fast._original(x)).norm() < 1e-2 * model(x).norm()


def test_a_layer_that_a_closure_holds_is_refused():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)
            self.function = lambda x: self.layer(x)

        def forward(self, x):
            return self.function(x)

    with pytest.raises(burnish.BurnishError, match="A function in the model holds layer"):
        burnish.optimize(Closed(), (torch.randn(2, 64),), weights="int2")


def test_formats_are_chosen_from_an_example_of_inference_mode():
    model, options = mlp(), pipeline.Options(weights=burnish.Weights(["int2", "int8"], bits=12))
    with torch.inference_mode():
        found = quantised(model, (torch.randn(9, 200),), None, options, None)[1].quantisation
    assert set(found.formats.values()) == {"int8"}


def test_gptq_learns_from_the_example():
    model, x = mlp(), torch.randn(30, 200)
    options = (pipeline.Options(weights=burnish.Weights("int3", method=method)) for method in ("round", "gptq"))
    rounded, learnt = (quantised(model, (x,), None, each, None)[1].quantisation for each in options)
    assert learnt.error < rounded.error / 2
    assert ["fitted to that example" in " ".join(quantisation_remarks(each)) for each in (rounded, learnt)] == [0, 1]


def test_calibration_leaves_no_trace_in_its_arguments_or_in_the_twin():
    model, x = nn.Sequential(nn.SiLU(inplace=True), nn.BatchNorm1d(200), mlp()), torch.randn(9, 200)

    def twin(*calls):
        wishes = burnish.Weights(["int3", "int8"], bits=9, method="gptq", calibration=calls)
        return quantised(model, (x.clone(),), None, pipeline.Options(weights=wishes), None)[0]

    with torch.inference_mode():
        made_there = x.clone()
    assert twin([given := x.clone()], (made_there,), (x,))[1].num_batches_tracked <= 1
    assert torch.equal(given, made_there) and model[1].num_batches_tracked == 0
    with pytest.raises(burnish.BurnishError, match="calibration's arguments the model fails"):
        twin((torch.ones(9, 3),))


def test_eagers_memory_is_that_of_the_model_at_full_size():
    model, x = nn.Linear(1024, 1024), torch.randn(64, 1024)  # so many rows unpack the whole layer
    with pytest.raises(burnish.BurnishError, match=r"limit is 258\.6 KiB, and the leanest call holds [\d.]+ MiB"):
        burnish.optimize(model, (x,), weights="int4", budget=0, force=True, memory="eager")


def test_other_calls_to_learn_from_leave_the_example_as_a_fair_test():
    model, mixing = mlp(), torch.randn(20, 200)
    x, *others = (torch.randn(50, 20) @ mixing for _ in range(4))
    wishes = [burnish.Weights("int3"), burnish.Weights("int3", method="gptq", calibration=[*zip(others)])]
    rounded, learnt = (
        quantised(model, (x,), None, pipeline.Options(weights=each), None)[1].quantisation for each in wishes
    )
    assert learnt.error < rounded.error / 2 and not learnt.is_fitted_to_example


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_unpacks_experts_as_it_looks_them_up(device, tmp_path):
    lm = small("mixtral", device=device, num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    options = {"max_batch": 1, "budget": 0, "force": True, "on_miss": "raise", "against": "eager"}
    fast = burnish.optimize_decode(lm, 16, weights="int4/32", **options)
    fast.save(tmp_path)
    asked = padded(5, device=device) | {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = quantise(lm, burnish.Weights("int4/32"))[0].generate(**asked).logits
    torch.testing.assert_close(burnish.load(tmp_path, lm).generate(**asked).logits, expected, rtol=0, atol=1e-4)
    looking_up = [region for region in fast.report.regions if {"burnish.levels", "index", "bmm"} <= set(region.ops)]
    assert len(looking_up) == 2 and all(region.kernels for region in looking_up)
