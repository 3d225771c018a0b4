"""A model's search on several local places, which here are all one device."""

import os
import pickle
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from burnish import pipeline
from burnish.cli.app import app
from burnish.core.device import Device
from burnish.judge import Trial
from burnish.judge.channel import pickled
from burnish.judge.memory import Parcel
from burnish.search import Store, helping, spreading
from burnish.search.places import Local

OPTIONS = pipeline.Options(budget=0, force=True, all_gpus=True)


def model(x):
    """A sort stays with PyTorch, so there are four regions."""
    for step in (torch.exp, torch.tanh, torch.sigmoid):
        x = step(x * 2).sort().values
    return x.softmax(-1)


@dataclass(eq=False)
class Watched(Local):
    started: list = field(default_factory=list)

    def start(self, command, environment):
        self.started.append(super().start(command, environment))
        return self.started[-1]


@pytest.fixture
def cards(monkeypatch, tmp_path, device):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path))
    found = [Watched(Device.of(device), name) for name in ("the first", "the second")]
    monkeypatch.setattr(helping, "local", lambda device: found)
    return found


def optimized(x, options=OPTIONS, listener=None):
    fast = pipeline.run(model, (x,), None, options, listener)
    torch.testing.assert_close(fast(x), model(x))
    assert [len(region.kernels) for region in fast.report.regions] == [1] * 4
    return fast.report


def test_a_place_that_is_killed_costs_nothing_and_the_result_is_a_local_runs(cards, device, monkeypatch, caplog):
    x, checked, add = torch.randn(8, 40, device=device), [], Store.add_attempt

    def add_attempt(store, key, attempt):
        add(store, key, attempt)
        if attempt.verdict:
            checked.append(key)
            if len(checked) == 1:
                os.killpg(cards[0].started[0].pid, signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "add_attempt", add_attempt)
        patch.setattr(Trial, "__init__", lambda *_: pytest.fail("the model's own process judged a region"))
        spread = optimized(x, listener=(news := []).append)
        last = [each for each in news if each.searches][-1].searches()
        assert {each.key: each for each in last} == {each.key: each for each in spread.searches}
        assert "The search on the first goes on elsewhere" in caplog.text
        assert len(checked) == len(set(checked)) == 4, "nothing was lost, or done twice"
        assert all(each.moment for search in spread.searches for each in search.candidates)
        assert optimized(x).regions == spread.regions
    assert [[process.is_alive for process in card.started] for card in cards] == [[False], [False]]

    with Store() as store:
        store.query("DELETE FROM attempts")
        store.query("DELETE FROM searches")
    alone = optimized(x, pipeline.Options(budget=0, force=True))
    assert [each.anatomy.kernels for each in alone.regions] == [each.anatomy.kernels for each in spread.regions]


def test_what_no_place_can_do_is_done_at_home(cards, device, monkeypatch, caplog):
    monkeypatch.setattr(spreading, "SEARCHER", [sys.executable, "-c", "exit('no such card')"])
    optimized(torch.randn(8, 40, device=device))
    assert caplog.text.count("no such card") == 2


@pytest.mark.parametrize(("words", "takes_all"), [([], True), (["--device", "cpu:0"], False)])
def test_the_command_takes_all_cards_unless_one_is_named(monkeypatch, words, takes_all):
    monkeypatch.setattr(pipeline, "run", lambda model, args, kwargs, options, listener: sys.exit(10 + options.all_gpus))
    demo = Path(__file__).parents[2] / "examples/demo.py"
    assert CliRunner().invoke(app, ["optimize", str(demo), *words]).exit_code == 10 + takes_all


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_an_input_arrives_with_its_layout_and_without_what_it_is_a_view_of(device, dtype):
    whole = torch.nn.Parameter(torch.randn(1000, 100, device=device).relu().to(dtype), requires_grad=False)
    whole.loader = lambda: None
    for view in (whole[5:7].t(), whole[3, ::2].expand(1000, 50), whole[0, 0], whole[:0]):
        arrived = pickle.loads(data := pickled(Parcel(view)))
        assert arrived.equal(view) and arrived.stride() == view.stride() and len(data) < 3000
    assert pickle.loads(pickled(Parcel(whole))).equal(whole)
