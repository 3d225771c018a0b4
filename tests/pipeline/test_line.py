"""The whole line, with kernels."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import BurnishError, FallbackWarning, pipeline, runtime
from burnish.core.verdict import Timing
from burnish.engines import ExportEngine
from burnish.pipeline import Options, race


def stack(device="cpu"):
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.GELU()))).to(device).eval()


def test_equal_regions_are_tuned_once_and_the_report_accounts_for_them(tuned, device):
    model, x, stages = stack(device), torch.randn(4, 16, device=device), []
    fast = tuned(model, x, listener=lambda progress: stages.append(progress.stage))
    assert_close(fast(x), model(x))
    report = fast.report
    assert [(region.ops, region.count) for region in report.regions] == [(("addmm", "gelu"), 3)]
    assert report.winner == "burnish" and report.kernels and 0 < report.kernel_share <= 1
    assert [(each.name, each.verdict.passed, each.seconds > 0) for each in report.contenders] == [
        ("eager", True, True),
        ("burnish", True, True),
    ]
    assert list(dict.fromkeys(stages)) == ["capture", "search", "check", "race"]


@pytest.mark.gpu
def test_a_launch_bound_model_replays_a_graph_and_its_results_last(tuned, frozen):
    model = nn.Sequential(*(stack("cuda") for _ in range(8)))
    first, second = torch.randn(2, 4, 16, device="cuda")
    fast = tuned(model, first, frozen=frozen)
    assert all(graph.cuda_graph for graph in fast._recipe.graphs.values())
    assert_close([fast(first), fast(second)], [model(first), model(second)])


def test_a_plan_that_fails_the_last_check_is_not_handed_over(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    right = ExportEngine.__call__
    monkeypatch.setattr(ExportEngine, "__call__", lambda *arguments: right(*arguments) * 1.001)
    model, x = stack(), torch.randn(4, 16)
    with pytest.warns(FallbackWarning, match="no compiler.*failed the last check.*You get eager PyTorch"):
        fast = burnish.optimize(model, (x,), frozen=True, force=True)
    fast.save(tmp_path / "bundle")
    for result in (fast, burnish.load(tmp_path / "bundle", model)):
        assert result.report.winner == "eager" and torch.equal(result(x), model(x))


def test_when_torch_compile_wins_the_user_gets_it_with_eagers_semantics(judges, monkeypatch, tmp_path, device):
    def rigged(calls, device, seconds):
        return {name: Timing((1.0 if name == fastest else 2.0,) * 7) for name in calls}

    class Model(nn.Linear):
        def forward(self, x):
            return x @ self.weight.t(), x / 1.0

    fastest = "torch.compile" + " reduce-overhead" * (device == "cuda")
    monkeypatch.setattr(race, "interleave", rigged)
    model, x = Model(4, 4).to(device), torch.randn(2, 4, device=device)
    fast = pipeline.run(model, (x,), None, Options(budget=0), judge=judges(device))
    report = fast.report
    assert (report.winner, report.best_pytorch, report.speedup.value) == (fastest, fastest, 0.5)
    assert not report.kernels and report.kernel_share == 0 and "PyTorch is faster" in report.notes[-1]
    fast.save(tmp_path / "bundle")
    for result in (fast, burnish.load(tmp_path / "bundle", model)):
        results = [result(x + step) for step in range(4)]
        assert_close(results, [model(x + step) for step in range(4)])
        assert result(x)[1].data_ptr() != x.data_ptr() and not result.fallbacks


def test_a_baseline_that_does_not_compile_is_only_noted(judges, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no luck")

    monkeypatch.setattr("burnish.capture.internals.inductor", broken)
    options = Options(budget=0, frozen=True, force=True, always_race=True, bare_baselines=True)
    report = pipeline.run(stack(), (torch.randn(4, 16),), None, options, judge=judges("cpu")).report
    assert (report.winner, report.best_pytorch) == ("burnish", "eager")
    assert [note.partition(" is not used")[0] for note in report.notes if "no luck" in note] == [
        "torch.compile",
        "torch.compile freezing",
    ]


def test_a_baseline_that_only_a_fresh_draw_faults_is_timed_and_cannot_win(judges, monkeypatch):
    def rigged(calls, device, seconds):
        return {name: Timing((1.0 if name == "torch.compile" else 2.0,) * 7) for name in calls}

    monkeypatch.setattr(race, "interleave", rigged)
    monkeypatch.setattr("burnish.capture.internals.inductor", lambda *_: lambda x: (x.clone(),))
    report = pipeline.run(nn.ReLU(), (torch.rand(4, 16),), None, Options(budget=0), judge=judges("cpu")).report
    (baseline,) = (each for each in report.contenders if each.name == "torch.compile")
    assert (baseline.seconds, baseline.verdict.status, report.best_pytorch) == (1.0, "rejected", "eager")


def test_a_script_with_no_main_guard_and_a_class_with_no_source(tmp_path):
    script = tmp_path / "script.py"
    script.write_text('''
import torch, burnish
print("started")
exec("""
class Model(torch.nn.Module):
    def forward(self, x):
        return (x * 2).softmax(-1)
""")
x = torch.randn(4, 16)
fast = burnish.optimize(Model(), (x,), budget=0, force=True, on_miss="raise")
torch.testing.assert_close(fast(x), Model()(x))
print(len(fast.report.kernels))
''')
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n1\n", "")


def exhausting(x):
    return x.new_empty(1 << 50)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (nn.Linear(3, 3), (torch.ones(4),), "fails on the example with RuntimeError.*Make sure"),
        (nn.Linear(3, 3), (), "missing 1 required"),
        (nn.Linear(3, 3), {"input": torch.ones(3)}, "Give a tuple"),
        (nn.Linear(3, 3, device="meta"), (torch.ones(3),), "no compiler for meta"),
        (nn.LazyLinear(3), (torch.ones(3),), "lazy parameters"),
        (nn.Linear, (torch.ones(3),), "Give an instance"),
        (exhausting, (torch.ones(3),), "Memory ran out on cpu"),
    ],
)
def test_bad_input_gets_one_message(judges, model, args, message):
    with pytest.raises(BurnishError, match=message):
        pipeline.run(model, args, None, Options(), judge=judges("cpu"))


@pytest.mark.gpu
def test_mixed_devices_are_named(judges):
    with pytest.raises(BurnishError, match=r"one device.*args\.0 is on cpu"):
        pipeline.run(stack("cuda"), (torch.ones(4, 16),), None, Options(), judge=judges("cuda"))


def test_budgets():
    assert [Options(budget).seconds for budget in (0, 2.5, "90s", " 10m", "1.5h", "7")] == [0, 2.5, 90, 600, 5400, 7]
    for budget in (-1, float("nan"), float("inf"), "soon", "-3s", None, True):
        with pytest.raises(BurnishError, match="not a length of time"):
            Options(budget)
    with pytest.raises(BurnishError, match="on_miss"):
        Options(on_miss="ignore")


def test_the_profile_counts_work_and_bounds_the_gain(device, frozen):
    model = nn.Sequential(stack(device), nn.Unflatten(1, (1, 16)), nn.Conv1d(1, 2, 3).to(device))
    profile = pipeline.profile(model, (torch.randn(4, 16, device=device),), None, frozen)
    entries = {entry.ops: entry for entry in profile.entries}
    layer, convolution = entries["addmm", "gelu"], entries[("convolution",)]
    assert (layer.count, layer.lowered, layer.flops, layer.bytes) == (3, True, 2 * 4 * 16 * 16, 4 * (256 + 16 + 128))
    assert (convolution.count, convolution.lowered, convolution.flops) == (1, True, 2 * 4 * 2 * 14 * 3)
    assert sum(entry.share for entry in profile.entries) == pytest.approx(1)
    assert all(entry.best_speedup >= 1 and 0 < entry.roofline_share <= 1 for entry in profile.entries)
