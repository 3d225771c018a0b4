"""What a run puts into its report for the page, and into its journal for whoever watches."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from reports import REPORT, SEARCHES
from torch import nn

from burnish.core.report import Progress
from burnish.pipeline import describing, journal
from burnish.runtime import bundle


@torch.library.custom_op("describing::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        y = x @ self.weight.sort().values
        y = y.tanh()
        return twice(twice(y)).topk(2).values


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path))
    return tmp_path


def test_a_bundle_holds_all_that_the_page_shows(tuned, device, frozen, tmp_path):
    tuned(Mixed().to(device), torch.randn(4, 16, device=device), frozen=frozen).save(tmp_path / "bundle")
    _, report = bundle.read(tmp_path / "bundle")
    assert (report.model, report.arguments) == ("Mixed in test_describing.py", ("float32[4, 16]",))
    assert report.flags["budget"] == "0 s" and report.ceilings.bandwidth > 0
    assert report.contenders[0].speedup.value == report.contenders[0].seconds / report.contenders[1].seconds

    (region,), (search,) = report.regions, report.searches
    assert [(each.op, each.text) for each in region.anatomy.operations] == [
        ("aten.mm.default", "y = x @ self.weight.sort().values"),
        ("aten.tanh.default", "y = y.tanh()"),
    ]
    assert region.anatomy.kernels == report.kernels and region.anatomy.work.flops == 2 * 4 * 16 * 16
    winner = search.candidates[search.winner]
    assert (search.key, winner.seconds, winner.verdict) == (region.anatomy.key, region.seconds, region.anatomy.verdict)
    assert 0 < winner.verdict.error < 1e-5

    left = [(each.anatomy.operations[0].op, each.count, "custom" in each.reason) for each in report.left]
    sorted_at_each_call = [("aten.sort.default", 1, False)] * (not frozen)
    assert left == [*sorted_at_each_call, ("describing.twice.default", 2, True), ("aten.topk.default", 1, False)]
    assert all(each.seconds > 0 for each in report.left)
    assert journal.read(journal.runs()[0]).report == report


def test_why_a_call_is_left(unsearched):
    def model(x, total):
        total += x
        return x + torch.rand_like(x), x.sort()

    report = unsearched(model, torch.ones(4), torch.zeros(4), frozen=True).report
    reasons = {each.anatomy.operations[0].op.split(".")[1]: each.reason for each in report.left}
    assert "random" in reasons["rand_like"] and "writes" in reasons["copy_"] and "no lowering" in reasons["sort"]


def test_a_fault_in_describing_a_run_does_not_cost_its_result(tuned, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    for name in ("line.ceilings", "measure.why_left", "journal.encode"):
        monkeypatch.setattr(f"burnish.pipeline.{name}", broken)
    model, x = Mixed(), torch.randn(4, 16)
    fast = tuned(model, x, frozen=True)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.report.kernels and (fast.report.ceilings, fast.report.left) == (None, ())
    assert sum("The report lacks" in note and "ALLOC_FAILED" in note for note in fast.report.notes) == 2


def test_any_callable_has_a_name():
    models = nn.ReLU(), Mixed().forward, partial(max, 1), torch.relu
    assert list(map(describing.model_name, models)) == ["ReLU", "forward in test_describing.py", "partial", "relu"]


def test_a_journal_keeps_the_search_through_later_stages_and_ends_with_the_run(home):
    heard = []
    with pytest.raises(KeyboardInterrupt), journal.Journal("Net", "card", heard.append) as tell:
        tell(Progress("search", "tried 5", 0.5, lambda: SEARCHES[:2]))
        tell(Progress("agent", "asking", 0.1, lambda: SEARCHES[2:]))
        tell(Progress("check", "assembling"))
        (file,) = journal.runs()
        entry = journal.read(file)
        assert journal.is_running(file) and (entry.stage, entry.searches, entry.report) == ("check", SEARCHES, None)
        raise KeyboardInterrupt
    assert not journal.is_running(file) and len(heard) == 3


def test_a_run_that_was_killed_is_not_running(home):
    (home / "runs").mkdir()
    gone = subprocess.Popen([sys.executable, "-c", ""])
    gone.wait()
    for name in (f"{2**62}-{gone.pid}", f"1-{os.getpid()}"):  # the second began before this process did
        assert not journal.is_running(home / "runs" / f"{name}.json")


def test_only_the_latest_runs_are_kept_and_those_that_still_run(home):
    with journal.Journal("silent", "card", None):
        pass
    with journal.Journal("long", "card", None) as long:
        long(Progress("capture"))
        for number in range(12):
            with journal.Journal(str(number), "card", None) as short:
                short.conclude(replace(REPORT, searches=()))
        assert [journal.read(file).model for file in journal.runs()] == [*map(str, range(11, 2, -1)), "long"]
        assert len(list((home / "runs").iterdir())) == 2 * 9 + 1


def test_a_run_goes_on_where_no_journal_can_be_written(home):
    (home / "runs").write_text("a file")
    with journal.Journal("Net", "card", (heard := []).append) as tell:
        tell(Progress("capture"))
        tell.conclude(REPORT)
    assert heard == [Progress("capture")] and not journal.runs()
