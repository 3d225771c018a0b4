"""Precision that is asked for by name."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import BurnishError, pipeline
from burnish.capture import trace
from burnish.core.device import H100
from burnish.core.plan import digest
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.verdict import Timing
from burnish.exchange.manifest import Manifest
from burnish.pipeline import Options, race
from burnish.search import Store


@pytest.fixture
def fastest(monkeypatch):
    """Rigs the race. In place of Inductor, the graph runs as it is."""
    monkeypatch.setattr("burnish.capture.internals.inductor", lambda module, *_: module)

    def rig(winner):
        def rigged(calls, device, seconds):
            return {name: Timing((1.0 if name == winner else 2.0,) * 7) for name in calls}

        monkeypatch.setattr(race, "interleave", rigged)

    return rig


def test_keys_and_tasks_from_before_bfloat16_still_hold():
    plan = trace(torch.relu, torch.ones(3)).canonical()
    problem = Problem(plan, H100, True, Precision(tf32_convolution=True))
    assert repr(problem.precision) == "Precision(tf32_matmul=False, tf32_convolution=True)"
    assert len({digest(Precision.granted(name, "cuda")) for name in ("match", "tf32", "bf16")}) == 3
    task = json.loads(Manifest("relu", "", 1, None, {}, (), problem, None).text())
    assert task["precision"] == {"tf32_matmul": False, "tf32_convolution": True}


def test_a_bad_name_is_refused():
    with pytest.raises(BurnishError, match=r"'fp8'\. Use one of match, tf32, bf16"):
        burnish.optimize(torch.relu, (torch.ones(3),), precision="fp8")


def test_autocast_is_handed_over_where_it_is_within_the_permission(judges, fastest, device, tmp_path):
    fastest("eager autocast")
    model, x = nn.Linear(64, 32, bias=False).to(device), torch.randn(16, 64, device=device)
    before = Precision.current()
    fast = pipeline.run(model, (x,), None, Options(0, precision="bf16"), judge=judges(device))
    assert (fast.report.winner, fast.report.precision) == ("eager autocast", "bf16")
    with Store() as store:
        assert next(store.problems("attempts"))[1].precision == Precision.granted("bf16", device)
    fast.save(tmp_path / "bundle")
    for result in (fast, burnish.load(tmp_path / "bundle", model)):
        assert_close(result(x), (x.bfloat16() @ model.weight.bfloat16().t()).float())
        assert not result.fallbacks and Precision.current() == before and not torch.is_autocast_enabled(device)


@pytest.mark.parametrize("winner", ["eager autocast", "torch.compile autocast"])
def test_a_replaced_weight_that_needs_gradients_gets_no_autocast(judges, fastest, winner):
    fastest(winner)
    model, x = nn.Linear(64, 32, bias=False).requires_grad_(False), torch.randn(16, 64)
    fast = pipeline.run(model, (x,), None, Options(0, precision="bf16"), judge=judges("cpu"))
    assert fast.report.winner == winner
    model.weight = nn.Parameter(torch.randn(32, 64))
    with torch.enable_grad(), pytest.warns(burnish.FallbackWarning, match="gradients"):
        assert_close(fast(x), model(x))


@pytest.mark.parametrize("is_benchmark", [False, True])
def test_storing_bfloat16_counts_in_a_benchmark_and_is_never_handed_over(judges, fastest, is_benchmark):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 300 - 300

    fastest("torch.compile autocast")
    options = Options(0, precision="bf16", bare_baselines=is_benchmark)
    report = pipeline.run(Model(64, 32), (torch.randn(16, 64),), None, options, judge=judges("cpu")).report
    (baseline,) = (each for each in report.contenders if each.name == "torch.compile autocast")
    assert (baseline.seconds, baseline.verdict.passed) == (1.0, is_benchmark)
    assert (report.best_pytorch == baseline.name) == is_benchmark


@pytest.mark.parametrize("winner", ["eager", "torch.compile", "burnish"])
def test_whoever_wins_runs_with_tf32_and_the_flags_stay_the_users(
    judges, fastest, device, monkeypatch, tmp_path, winner
):
    fastest(winner)
    granted = Precision.granted
    monkeypatch.setattr(Precision, "granted", lambda name, _: granted(name, "cuda"))  # a CPU has the flags too
    seen, before = [], Precision.current()

    @torch.library.custom_op(f"test_precision::spy_{device}_{len(winner)}", mutates_args=())
    def spy(x: torch.Tensor) -> torch.Tensor:
        seen.append(Precision.current())
        return x.clone()

    def model(x):
        return spy(x).relu()

    spy.register_fake(torch.empty_like)
    x = torch.randn(4, 8, device=device)
    fast = pipeline.run(model, (x,), None, Options(0, precision="tf32"), judge=judges(device))
    assert fast.report.winner == winner and Precision.current() == before
    assert any("no TF32" in note for note in fast.report.notes) == (device == "cpu")
    fast.save(tmp_path / "bundle")
    for result in (fast, burnish.load(tmp_path / "bundle", model)):
        assert_close(result(x), x.relu())
        assert (seen[-1], Precision.current(), result.fallbacks) == (Precision(True, True), before, {})


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "most"), [("match", 1e-5), ("tf32", 1e-3), ("bf16", 1e-2)])
def test_a_plan_spends_no_more_than_was_asked_for(judges, precision, most):
    model, x = nn.Sequential(nn.Linear(1024, 512), nn.GELU()).cuda(), torch.randn(512, 1024, device="cuda")
    options = Options(0, frozen=True, force=True, always_race=True, bare_baselines=True, precision=precision)
    report = pipeline.run(model, (x,), None, options, judge=judges("cuda")).report
    assert all(each.verdict.passed and each.seconds for each in report.contenders), report.notes
    assert report.winner == "burnish" and report.contenders[-1].verdict.error < most
    assert not Precision.current().tf32_matmul
