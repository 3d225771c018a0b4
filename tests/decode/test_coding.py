import pytest
import torch
from language_models import VOCABULARY, padded, small

import burnish
from burnish.decode import coding, floor


@pytest.mark.parametrize("width", [32, 80])
@pytest.mark.parametrize(("kind", "top"), [("int8", 127), ("int4", 7)])
def test_each_element_is_within_half_a_step(kind, top, width):
    x = torch.randn(2, 3, 9, width) * torch.logspace(-9, 9, 9)[:, None]
    x[0, 0, 0], x[0, 0, 1, 0] = 0, torch.nan
    codes, scales = coding.encoded(x, kind)
    found = coding.decoded(codes, scales, kind)
    assert codes.nbytes * 8 == x.numel() * coding.BITS[kind] and found[0, 0, 1, 0].isnan()
    is_near = (found - x).abs() <= x.abs().amax(-1, keepdim=True) / top * 0.501
    assert is_near.all(-1).logical_not().nonzero().tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_decoder_with_a_coded_cache_is_near_the_model_and_says_how_near(device, tmp_path):
    lm = small("llama", device=device, num_hidden_layers=1)
    wishes = burnish.Weights(None, text=torch.randint(VOCABULARY, (70,)))
    options = {"max_batch": 1, "budget": 0, "force": True, "on_miss": "raise"}
    fast = burnish.optimize_decode(lm, 64, **options, weights=wishes, kv_cache="int8")
    assert fast.prefill_report.winner == "burnish" and 0 < fast.report.quantisation.loss.kl < 1e-3
    fast.save(tmp_path)
    asked = padded(9, device=device) | {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    expected = torch.cat(lm.generate(**asked).logits)
    for side in (fast, burnish.load(tmp_path, lm)):
        assert 1e-4 < (torch.cat(side.generate(**asked).logits) - expected).abs().max() < 0.1


def test_its_cost_counts_towards_a_limit_and_a_bad_name_is_refused():
    lm, text = small("llama", num_hidden_layers=1), torch.randint(VOCABULARY, (70,))
    with pytest.raises(burnish.QualityError, match="KL divergence"):
        burnish.optimize_decode(lm, weights=burnish.Weights("int8", text=text, max_kl=0.003), kv_cache="int4")
    with pytest.raises(burnish.BurnishError, match="kv_cache is 'fp8'"):
        burnish.optimize_decode(lm, kv_cache="fp8")
    with pytest.raises(burnish.BurnishError, match="With no format"):
        burnish.optimize_decode(lm, weights=burnish.Weights(None, text=text))


def test_the_floor_counts_codes_and_scales():
    lm = small("llama", num_hidden_layers=1)
    assert floor.token_bytes(lm, 11, kv_cache="int4") - floor.token_bytes(lm, 10, kv_cache="int4") == 2 * 2 * (16 + 4)
