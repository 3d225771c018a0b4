"""Whole models: what is right passes, the check keeps its power, and its cost stays small."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.judge import check_callables, examination, memory, runs


def in_float64(model):
    """Another right implementation, which follows the model's weights and updates its statistics."""

    def call(*args):
        wide = copy.deepcopy(model).double()
        result = wide(*(arg.double() if arg.is_floating_point() else arg for arg in args))
        for ours, theirs in zip(model.buffers(), wide.buffers(), strict=True):
            ours.copy_(theirs) if model.training else None
        return result.float()

    return call


def verdict(model, candidate, *args):
    return check_callables(model, {"it": candidate}, args, redraw_weights=True)["it"]


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *args):
        return self.call(self.layer, *args).contiguous()


def blocks(count):
    layers = [[nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(inplace=True)] for _ in range(count)]
    return nn.Sequential(*(layer for block in layers for layer in block)).eval()


LAYERS = {
    "lstm": lambda: Calling(nn.LSTM(16, 16, 2, bidirectional=True), lambda lstm, x: lstm(x)[0]).eval(),
    "gru": lambda: Calling(nn.GRU(16, 16), lambda gru, x: gru(x)[1]).eval(),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
    "causal": lambda: Calling(None, lambda _, x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True)),
    "training": lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(8), nn.Hardswish(inplace=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_passes_in_float64_and_not_in_bfloat16(name, device):
    model, x = LAYERS[name]().to(device), torch.rand(6, 8, 16, device=device)
    right = verdict(model, in_float64(model), x)
    assert right.passed, right.reason
    assert verdict(model, lambda x: model(x * 1.03).bfloat16().float(), x).status == "rejected"


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_nan_behind_a_padding_mask_may_go_either_way(is_fused, skips, device):
    def reference(layer, x, padding):
        return torch.cat(layer(x, x if is_fused else x * 1, x, key_padding_mask=padding, need_weights=True), -1)

    def by_hand(x, padding, drops_all=False):
        projected = F.linear(x, layer.in_proj_weight, layer.in_proj_bias)
        q, k, v = projected.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores, hidden = q @ k.mT / math.sqrt(8), padding[:, None, None]
        weights = (
            scores.masked_fill(hidden, -math.inf) if skips else scores + torch.where(hidden, -math.inf, 0)
        ).softmax(-1)
        mixed = (weights[..., None] * v[:, :, None].masked_fill(hidden[..., None] & skips, 0)).sum(-2)
        mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), math.nan)
        result = torch.cat([layer.out_proj(mixed.transpose(1, 2).flatten(2)), weights.mean(1)], -1)
        return result.nan_to_num() if drops_all else result

    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(device)
    model, x = Calling(layer, reference).eval(), torch.rand(4, 12, 16, device=device)
    padding = torch.arange(12, device=device) >= torch.tensor([[12], [9], [5], [7]], device=device)
    right = verdict(model, by_hand, x, padding)
    assert right.passed, right.reason
    assert verdict(model, lambda *args: by_hand(*args, drops_all=True), x, padding).status == "rejected"


def test_random_numbers_from_the_cpu_are_the_same_for_both(device):
    model = Calling(nn.Dropout(), lambda dropout, x: dropout(x) / 3 + torch.randn(16).to(x.device))
    x = torch.rand(8, 16, device=device)
    assert verdict(model, lambda x: F.dropout(x) * (1 / 3) + torch.randn(16).to(x.device), x).passed
    assert not verdict(model, lambda x: F.dropout(x) / 3 + torch.randn(2, 16)[1].to(x.device), x).passed


def test_a_small_fault_in_the_first_of_many_layers_shows_and_the_weights_come_back(device):
    model, x = blocks(30).to(device), torch.rand(4, 8, 32, device=device)
    before = copy.deepcopy(model.state_dict())
    assert verdict(model, lambda x: model[1:](model[0](x) - model[0].bias[:, None]), x).status == "rejected"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_calls_of_a_check_do_not_grow_with_the_weights():
    def calls(count):
        model, made = Calling(blocks(count), lambda layers, x: layers(x) * layers[1].weight.sqrt()[:, None]).eval(), []
        model.register_forward_hook(lambda *_: made.append(None))
        assert verdict(model, model, torch.rand(4, 8, 32)).passed
        return len(made)

    assert calls(20) <= calls(5)


@pytest.fixture
def truths(monkeypatch):
    """Makes small tensors count as large, and lists the sizes of the truths that are computed."""
    sizes, result = [], runs.Runs.result

    def noted(*args):
        sizes.append((truth := result(*args)).numel())
        return truth

    monkeypatch.setattr(memory, "block_size", lambda device: 4096)
    monkeypatch.setattr(runs.Runs, "result", noted)
    return sizes


def test_eagers_own_values_need_only_the_truth_for_the_controls(truths, device):
    model, x = blocks(1).to(device), torch.rand(32, 8, 128, device=device)
    assert verdict(model, model, x).passed
    assert truths == [x.numel() // 32] * 2


@pytest.mark.parametrize("row", [0, 17, 31])
def test_a_fault_that_one_hazard_brings_out_in_one_slice_is_found(row, truths, device):
    def kernel(x):
        result = x.double().softmax(1).float()
        result[row] = x[row].exp() / x[row].exp().sum()
        return result

    found = verdict(lambda x: x.softmax(1), kernel, torch.rand(32, 1024, device=device))
    assert (found.finding.draw, found.finding.mismatch.index[0]) == ("huge inputs", row)


def test_swapped_elements_count_as_a_changed_input(device):
    def swapping(x):
        result = x * 2
        x[0, :2] = x[0, :2].flip(0)
        return result

    for rows in (4, 2048):
        assert verdict(lambda x: x * 2, swapping, torch.rand(rows, 1024, device=device)).finding.check == "inputs"


@pytest.mark.parametrize("row", [13, 31])
def test_small_values_that_are_wrong_in_one_slice_are_found_among_larger_differences(row, truths, device):
    def kernel(x):
        result = x.double().sigmoid().float()
        result[row].masked_fill_(x[row] < -20, 0)
        return result

    found = verdict(torch.sigmoid, kernel, torch.rand(32, 1024, device=device))
    assert (found.finding.draw, found.finding.mismatch.index[0]) == ("huge inputs", row)


def test_hazards_share_a_draw_only_when_rows_keep_apart(monkeypatch, device):
    def two_sums(x, dims):
        mean = x.mean(dims, keepdim=True)
        return (x - mean) * torch.rsqrt((x * x).mean(dims, keepdim=True) - mean * mean + 1e-5)

    def failing_draw(dims):
        x = torch.rand(64, 256, device=device)
        return verdict(lambda x: F.layer_norm(x, x.shape[dims[0] :]), lambda x: two_sums(x, dims), x).finding.draw

    monkeypatch.setitem(examination._DEAR, device, 0)
    assert (failing_draw((1,)), failing_draw((0, 1))) == ("rows of many hostile kinds", "inputs far above zero")


def test_garbage_in_one_result_does_not_excuse_the_next(device):
    def reference(x):
        return (x * 0.01 + 1e5 - 1e5) * (x.min() < 0), x.relu()

    def kernel(x):
        return reference(x)[0] + 100 * (x.min() < 0), x.clone()

    assert "output[1]" in verdict(reference, kernel, torch.rand(16, 64, device=device)).reason
