"""`skip_padding=`."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import BurnishError, pipeline, runtime
from burnish.engines import ExportEngine
from burnish.pipeline import Options, race, unpadding
from burnish.pipeline.example import Example
from burnish.runtime.skipping import grouped


class Encoder(nn.Embedding):
    def forward(self, ids, mask):
        x = super().forward(ids)
        shares = (x @ x.mT).masked_fill(mask[:, None] == 0, -1e9).softmax(-1)
        hidden = shares @ x
        return {"hidden": hidden, "again": hidden, "shares": shares, "first": hidden[:, 0]}


def batch(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(20, mask.shape), mask


@pytest.fixture
def skipping(monkeypatch):
    """With no search, and calls that cost nothing."""
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    fitted = unpadding.Unpadding.fitted
    monkeypatch.setattr(unpadding.Unpadding, "fitted", lambda *given: replace(fitted(*given), call_tokens=0.0))

    def optimize(model, args, mask="mask", frozen=True, **options):
        return pipeline.run(model, args, None, Options(0, frozen, "raise", force=True, skip_padding=mask, **options))

    return optimize


def test_rows_run_at_their_own_lengths_and_padding_holds_zeros(skipping, frozen, monkeypatch, tmp_path):
    model = Encoder(20, 4)
    fast = skipping(model, batch(32, 32, 32, 32), frozen=frozen)
    assert fast.report.winner == "burnish" and fast.report.ranges == ("batch=1..4", "length=8..32"), fast.report.notes
    fast.save(tmp_path / "bundle")
    shapes, call = [], ExportEngine.__call__
    monkeypatch.setattr(ExportEngine, "__call__", lambda *given: shapes.append(given[1][0].shape) or call(*given))
    ids, mask = batch(3, 30, 0, 7)
    mask[3, 2] = 0
    is_kept = batch(3, 30, 30, 7)[1].bool()
    wanted = model(ids, mask)
    for result in (fast, burnish.load(tmp_path / "bundle", model)):
        got = result(ids, mask)
        assert got["again"] is got["hidden"]
        assert_close(got["hidden"], wanted["hidden"] * is_kept[..., None], check_stride=True)
        assert_close(got["shares"], wanted["shares"] * is_kept[..., None] * is_kept[:, None])
        assert_close(got["first"], wanted["first"])
    assert shapes == [(2, 8), (2, 30)] * 2 * frozen


def test_a_mask_may_mark_the_padding_and_time_may_come_first(skipping):
    def model(steps, padding):
        return steps + steps.masked_fill(padding.T[..., None], 0).sum(0)

    dynamic = {"steps": "length=4..24, batch=2..3", "padding": "batch, length"}
    fast = skipping(model, (torch.randn(20, 2, 3), batch(20, 5)[1] == 0), "~padding", dynamic=dynamic)
    steps, padding = torch.randn(24, 3, 3), batch(2, 24, 9)[1] == 0
    assert_close(fast(steps, padding), model(steps, padding) * ~padding.T[..., None])
    assert fast.report.winner == "burnish"


def test_the_baselines_skip_padding_too():
    with (example := Example(Encoder(20, 4), batch(8, 4), None)).borrowed():
        names = [each.name for each in race.baselines(example, Options(skip_padding="mask"))]
    assert names == ["eager unpadded", "torch.compile unpadded"]


@pytest.mark.parametrize(
    ("model", "mask", "dynamic", "message"),
    [
        (lambda x, mask: x.float() + x.float().mean(1, True), "mask", None, "computes something else"),
        (lambda x, mask: (x * mask).float().cumsum(0), "mask", None, "computes something else"),
        (lambda x, mask: x + nn.functional.pad(x[:, 1:], (0, 1)), "mask", None, "must ignore the padded ones"),
        (lambda x, mask: x * (1 + (x.size(1) > 90)), "mask", "batch=1..3, length=8..99", "computes something else"),
        (lambda x, mask: (x * mask).sum(), "mask", None, "needs a dimension for the rows"),
        (lambda x, mask: (x * mask)[:, 1:], "mask", None, "fixed or the length"),
        (lambda x, mask: x, "attention_mask", None, "`skip_padding` names 'attention_mask', which holds no tensor"),
        (lambda x, mask: x, "mask", "batch=1..8", "must let both dimensions of mask vary"),
    ],
)
def test_a_model_that_cannot_skip_padding_is_refused(skipping, model, mask, dynamic, message):
    with pytest.raises(BurnishError, match=re.escape(message)):
        skipping(model, batch(32, 32, 32), mask, dynamic=dynamic)


@pytest.mark.parametrize("call_tokens", [0, 10, 40, 1000])
def test_no_other_grouping_is_cheaper(call_tokens):
    ends, lengths = [3, 30, 9, 8, 17, 2, 31, 16], [8, 16, 24, 31]

    def cost(cuts):
        used = [min(cut for cut in cuts if cut >= end) for end in ends]
        return sum(used) + call_tokens * len(set(used))

    groups = grouped(ends, lengths, call_tokens)
    assert sorted(row for rows, _ in groups for row in rows) == list(range(8))
    assert all(ends[row] <= length for rows, length in groups for row in rows)
    ways = (cuts for count in range(4) for cuts in itertools.combinations(lengths[:-1], count))
    assert sum(len(rows) * length + call_tokens for rows, length in groups) == min(cost([*cuts, 31]) for cuts in ways)
