"""Peak memory, of each contender."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import pipeline, runtime
from burnish.core.device import Device
from burnish.core.verdict import Timing, Verdict
from burnish.judge import TOO_LITTLE_MEMORY, Trial, peak_bytes
from burnish.pipeline import line, peaks, race
from burnish.pipeline.example import Example
from burnish.pipeline.retuning import options_of
from burnish.pipeline.tuning import tune
from burnish.runtime import Executable
from burnish.runtime.recipe import Baseline

MIB = 1 << 20


def test_the_peak_is_the_most_that_is_held_at_once(device):
    x = torch.ones(MIB // 4, device=device)
    assert peak_bytes(lambda: x.sin().cos().tan(), Device.of(device)) == 2 * MIB


@pytest.mark.gpu
def test_the_workspace_of_cublas_counts_though_it_was_taken_long_before():
    example = Example(nn.Linear(64, 64).cuda().requires_grad_(False), (torch.ones(8, 64, device="cuda"),), None)
    with example.borrowed():
        assert peaks.limit(example) < MIB <= peaks.peak_of(example, example.model)


@pytest.mark.gpu
def test_the_workspace_counts_beside_a_peak_that_comes_before_the_first_matmul():
    def model(x):
        small = x.repeat(MIB // 16, 1).sum(0, keepdim=True)
        return small @ small.T.expand(-1, 64)

    example = Example(model, (torch.ones(1, 256, device="cuda"),), None)
    with example.borrowed():
        assert peaks.peak_of(example, model) > peaks.limit(example) > 64 * MIB


def test_an_arena_that_would_raise_the_peak_above_eagers_is_left_out(tuned, tmp_path):
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(True), nn.Linear(512, 512), nn.ReLU(True), nn.Linear(512, 512))
    x, cpu = torch.randn(1024, 8), Device.of("cpu")
    fast = tuned(model, x, frozen=True)
    assert [each.peak_bytes for each in fast.report.contenders] == [4 * MIB, 4 * MIB]
    assert not fast.report.notes
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", model)
    assert_close(loaded(x), model(x))
    assert peak_bytes(lambda: loaded(x), cpu) == 4 * MIB

    (graph,) = fast._recipe.graphs.values()
    with_arena = Executable(graph.plan, cpu, [model.get_parameter(paths[0]) for paths in fast._recipe.export.held])
    with_arena(x)
    assert peak_bytes(lambda: with_arena(x), cpu) == 6 * MIB  # though it is kept between calls


def test_so_is_one_that_would_raise_it_only_a_little(tuned):
    widths = [8, 512, 512, 16]  # the result comes on top of an arena that is as large as eager's peak
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(True))]
    eager, ours = tuned(nn.Sequential(*layers), torch.randn(128, 8), frozen=True).report.contenders
    assert ours.peak_bytes == eager.peak_bytes == MIB // 2


def test_a_live_plans_packed_weights_are_told_apart(tuned):
    report = tuned(nn.GRU(8, 160), torch.randn(2, 1, 8)).report
    eager, ours = report.contenders
    assert ours.packed_bytes >= 3 * 160 * 160 * 4
    assert ours.peak_bytes - ours.packed_bytes < 2 * eager.peak_bytes
    (note,) = report.notes
    assert "weights that a live plan packs" in note and "kernels" not in note


def test_an_excess_that_remains_is_noted(unsearched):
    def model(x):
        return (x * 2).add_(1)  # which a plan does out of place

    (note,) = unsearched(model, torch.ones(MIB // 4), frozen=True).report.notes[1:]
    assert note.startswith("Burnish's plan holds 2.0 MiB at its peak, and eager only 1.0 MiB: its kernels keep")


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(MIB // 4)

    def forward(self, x):
        self.last = self.last + x
        return self.last.sum()


def test_state_that_a_call_replaces_is_measured_in_silence(unsearched, capfd):
    fast = unsearched(Remembers(), torch.ones(MIB // 4))
    assert [each.peak_bytes // MIB for each in fast.report.contenders] == [1, 1]
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("rivals_extra", "is_right", "winner", "our_peak"),
    [(0, True, "torch.compile", 4 * MIB), (3, True, "burnish", 6 * MIB), (3, False, "torch.compile", None)],
)
def test_a_frugal_plan_that_loses_to_a_wasteful_baseline_races_with_its_arena(
    rivals_extra, is_right, winner, our_peak, judges, monkeypatch
):
    peak_of, rounds = race.Race.peak, iter([3.0, 1.0])

    def peak(self, name):
        return peak_of(self, "eager") + rivals_extra * MIB if name == "torch.compile" else peak_of(self, name)

    def timed(calls, *_):
        seconds = {"eager": 4.0, "torch.compile": 2.0, "burnish": next(rounds)}
        return {name: Timing((seconds[name],) * 9) for name in calls}

    monkeypatch.setattr(race.Race, "peak", peak)
    monkeypatch.setattr(race, "interleave", timed)
    if not is_right:
        verdicts, doubt = race.Race._verdicts, iter([{"burnish": Verdict("inconclusive", "Once.")}])
        monkeypatch.setattr(race.Race, "_verdicts", lambda *given: verdicts(*given) | next(doubt, {}))
    monkeypatch.setattr(line, "baselines", lambda *_: [Baseline("default")])
    monkeypatch.setattr(line, "tune", lambda sites, device, options, *rest: tune(sites, device, forced, *rest))
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(True), nn.Linear(512, 512), nn.ReLU(True), nn.Linear(512, 512))
    options = pipeline.Options(0, frozen=True)
    forced = replace(options, force=True)
    report = pipeline.run(model, (torch.randn(1024, 8),), None, options, None, judges("cpu")).report
    assert (report.winner, report.contenders[-1].peak_bytes) == (winner, our_peak)


@pytest.mark.filterwarnings("ignore:Burnish returns a model")
def test_under_a_limit_only_what_keeps_to_it_can_win(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def model(x):
        return (x * 2).add_(1)  # which a plan does out of place

    def within(memory):
        fast = burnish.optimize(model, args := (torch.ones(MIB // 4),), frozen=True, force=True, memory=memory)
        fast.save(tmp_path / "bundle")
        assert options_of(tmp_path / "bundle", model, args, None, 0).memory == memory
        return fast.report

    assert within("3MiB").winner == "burnish"
    assert (report := within("eager")).winner == "eager" and "over the memory limit" in report.notes[-1]
    with pytest.raises(burnish.BurnishError, match=r"the leanest call holds 1\.0 MiB"):
        within("0.5MiB")


def test_a_limit_takes_the_place_of_eagers_peak(device, judges):
    """A CUDA graph's pool, like an arena, would still be there beside the result."""
    layers = [layer for _ in range(12) for layer in (nn.Linear(128, 128), nn.ReLU(True))]
    model, x = nn.Sequential(*layers, nn.Linear(128, 2048)).to(device), torch.randn(256, 128, device=device)

    def peak(limit):
        options = pipeline.Options(0, frozen=True, force=True, memory=limit)
        report = pipeline.run(model, (x,), None, options, None, judges(device)).report
        assert report.winner == "burnish"
        return report.contenders[-1].peak_bytes

    assert peak((roomy := peak("1GB")) - 1) < roomy


def test_regions_that_lacked_the_memory_for_their_check_are_noted(tuned, monkeypatch):
    monkeypatch.setattr(Trial, "check", lambda *_, **__: Verdict("inconclusive", TOO_LITTLE_MEMORY))
    notes = tuned(lambda x: x.sin() * 1.75, torch.ones(77)).report.notes
    assert any(note.startswith("For lack of memory to judge kernels, PyTorch keeps 1 of") for note in notes)
