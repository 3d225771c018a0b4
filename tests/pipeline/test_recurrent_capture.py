"""Recurrent layers stay whole, however they are called."""

import pytest
import torch
from torch import nn

from burnish import pipeline, runtime


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("layer", "options"), [(nn.GRU, {}), (nn.RNN, {}), (nn.LSTM, {"proj_size": 5})])
def test_under_autocast(unsearched, device, layer, options):
    model, x = layer(8, 16, 2, **options).to(device).eval(), torch.randn(6, 3, 8, device=device)
    with torch.autocast(device):
        fast = unsearched(model, x, frozen=True)
        torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0)
    whole = [*(op for region in fast.report.regions for op in region.ops), *fast.report.left_to_pytorch]
    assert any(op.startswith(layer.__name__.lower()) for op in whole)  # projections in 16 bits stay with PyTorch


def test_a_live_layer_serves_any_length(device, monkeypatch):
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    model = nn.GRU(3, 4).to(device).eval()
    options = pipeline.Options(0, False, "raise", force=True, dynamic="length=2..9")
    fast = pipeline.run(model, (torch.randn(5, 2, 3, device=device),), None, options)
    assert fast.report.winner == "burnish"
    x = torch.randn(7, 2, 3, device=device)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)


def test_with_keywords(unsearched):
    weights = list(nn.GRU(3, 4).parameters())
    flags = {"num_layers": 1, "dropout": 0.0, "train": False, "bidirectional": False, "batch_first": False}

    def model(x, h):
        return torch.gru(x, h, params=weights, has_biases=True, **flags)

    fast = unsearched(model, torch.randn(5, 2, 3), torch.randn(1, 2, 4), frozen=True)
    assert [region.ops for region in fast.report.regions] == [("gru",)]
