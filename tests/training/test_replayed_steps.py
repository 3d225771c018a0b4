"""Steps that are CUDA graphs. On a CPU a mock graph does its work again, into the tensors that it first gave."""

import copy
import math
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from trainable import Speaker, assert_same_step, convnet

import burnish
from burnish.engines import replayed_steps
from burnish.pipeline import entering, line, training
from burnish.pipeline.measure import Pace
from burnish.runtime import graphs, internals
from burnish.runtime.graphs import Recorder
from burnish.runtime.memory import fill


def again(run):
    first = []

    def replay():
        made = run()
        first.extend(() if first else made)
        return [old if old is new else fill(old, new.clone()) for old, new in zip(first, made, strict=True)]

    return replay


@pytest.fixture
def counts(monkeypatch, device):
    """Graphs are kept whether or not they are quicker."""
    counts = Counter()

    def recorder(where):
        record = Recorder(where) if device == "cuda" else again

        def counting(run):
            replay = record(run)
            counts["recordings"] += 1
            return lambda: counts.update(["replays"]) or replay()

        return counting

    monkeypatch.setattr(replayed_steps, "Recorder", recorder)
    monkeypatch.setattr(line, "way_to_enter", lambda _: lambda race, name, make: race.enter(name, *make(False)))
    if device == "cpu":
        monkeypatch.setattr(replayed_steps, "stays_on_the_card", lambda plan, may_draw: bool(plan.steps))
        monkeypatch.setattr(training, "refusing_to_wait", nullcontext)
        monkeypatch.setattr(internals, "stream_getter", lambda: lambda index: 0)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
        monkeypatch.setattr(torch.cuda, "memory_snapshot", list)
    return counts


@pytest.fixture
def replayed(untuned, counts, device):
    """A model, its twin, the first as graphs, and two batches."""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).to(device)
    batches = torch.randn(2, 16, 8, device=device)
    fast = untuned(model, batches[0].clone())
    for _ in range(2):
        fast(batches[0].clone()).sum().backward()
    model.zero_grad()
    counts.clear()
    return model, copy.deepcopy(model), fast, *(each.clone() for each in batches)


def assert_alike(model, twin):
    assert_close(model.state_dict(), twin.state_dict())
    assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])


def test_steps_follow_eager_and_what_they_gave_stays_as_it_was(replayed, counts):
    model, twin, fast, *batches = replayed
    seen = []
    for side in (fast, twin):
        optimiser, given = torch.optim.SGD(side.parameters(), 0.1), []
        for batch in batches * 2:
            optimiser.zero_grad()
            (result := side(batch)).square().mean().backward()
            optimiser.step()
            given += [result, *(each.grad for each in side.parameters())]
        seen.append(given)
    assert_close(*seen)
    assert_alike(model, twin)
    assert counts == {"replays": 8}


def test_a_second_forward_pass_does_not_disturb_what_the_first_has_saved(replayed, counts):
    model, twin, fast, first, second = replayed
    for side in (fast, twin):
        (side(first) * side(second)).sum().backward()
    assert_alike(model, twin)
    assert counts == {"replays": 2}


def test_a_retained_graph_keeps_its_values_and_one_that_is_dropped_frees_them(replayed, counts):
    model, twin, fast, first, second = replayed
    for side in (fast, twin):
        side(second)
        loss = side(first).square().sum()
        loss.backward(retain_graph=True)
        side(second)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        side(second).sin().sum().backward()
    assert_alike(model, twin)
    assert counts == {"replays": 6}


def test_weights_that_have_moved_are_read_where_they_now_lie(replayed, counts):
    model, twin, fast, batch, _ = replayed
    for each in (model, twin):
        each[0].weight.data = each[0].weight.data * 2
    for side in (fast, twin) * 3:
        side(batch).sin().sum().backward()
    assert_alike(model, twin)
    assert counts == {"recordings": 2, "replays": 4}


def test_autograd_hears_of_writes_to_weights_and_to_statistics(replayed):
    model, _, fast, batch, _ = replayed
    version, result = model[1].running_mean._version, fast(batch)
    assert model[1].running_mean._version > version
    model[3].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_hooks_on_saved_tensors_are_handed_them_all(untuned, counts, device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), torch.randn(4, 8, device=device)
    fast = untuned(model, x)
    counts.clear()
    for _ in range(3):
        assert_same_step(lambda x: checkpoint(fast, x, use_reentrant=False), model, x)
    assert not counts


def test_without_the_memory_to_record_steps_go_on_launch_by_launch(replayed, monkeypatch):
    model, twin, fast, batch, _ = replayed
    monkeypatch.setattr(replayed_steps, "Recorder", lambda _: refusing)
    refusing, model[0].weight.data = Mock(side_effect=torch.OutOfMemoryError), model[0].weight.data.clone()
    for side in (fast, twin) * 4:
        side(batch).sin().sum().backward()
    assert_alike(model, twin)
    assert refusing.call_count == 1


def test_generated_kernels_and_dropout_are_replayed_and_survive_a_bundle(counts, device, tmp_path):
    model, batch = Speaker(dropout=0.1).to(device), [*torch.randint(50, (2, 2, 8), device=device)]
    batch = [each.clone() for each in batch]
    fast = burnish.optimize(model, batch, train=True, force=True, budget=0, on_miss="raise")
    assert fast.report.winner == "burnish", fast.report.notes
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", model)
    counts.clear()
    for _ in range(3):
        assert_same_step(loaded, model, *map(torch.randint_like, batch, (50, 50)))
    assert counts == {"recordings": 2, "replays": 4}


def test_convolutions_are_replayed(untuned, counts, device):
    model, x = convnet().to(device), torch.randn(4, 3, 8, 8, device=device)
    fast = untuned(model, x)
    for _ in range(3):
        assert_same_step(fast, model, torch.randn_like(x), **{"rtol": 1e-2, "atol": 1e-3} if device == "cuda" else {})
    assert counts["replays"] >= 4


class SavedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(square := x @ x)
        return square.sum()

    @staticmethod
    def backward(context, _):
        return context.saved_tensors[0]


def test_a_gradient_that_is_a_saved_value_outlasts_the_next_step(untuned, counts, device):
    batches = [torch.randn(64, 64, device=device, requires_grad=True) for _ in range(4)]
    fast = untuned(lambda x: SavedGradient.apply(x), batches[0])
    counts.clear()
    assert_close([torch.autograd.grad(fast(x), x)[0] for x in batches], [x @ x for x in batches])
    assert counts["replays"] >= 3


def test_a_write_to_an_argument_reaches_the_one_that_was_given(untuned, counts, device):
    layer, batches = nn.Linear(8, 8).to(device), [3 * torch.randn(4, 8, device=device) for _ in range(3)]
    fast = untuned(lambda x: layer(x.clamp_(-1, 1)), batches[0])
    counts.clear()
    for x in batches:
        for _ in range(3):
            fast(x.mul_(2)).sum().backward()
            assert x.abs().max() == 1
    assert counts["replays"] >= 6


def test_weights_that_keep_moving_are_not_recorded_for_ever(replayed, counts):
    model, _, fast, batch, _ = replayed
    kept = []
    for _ in range(12):
        kept.append(model[0].weight.data)
        model[0].weight.data = kept[-1].clone()
        for _ in range(2):
            fast(batch).sum().backward()
    assert 0 < counts["recordings"] <= 14


def test_a_backward_pass_that_cannot_be_recorded_frees_the_graphs(replayed, counts, monkeypatch):
    model, twin, fast, batch, _ = replayed
    model[0].weight.data, held = model[0].weight.data.clone(), graphs.held_bytes()
    attempts = [again, Mock(side_effect=torch.OutOfMemoryError)]
    monkeypatch.setattr(replayed_steps, "Recorder", lambda _: lambda run: attempts.pop(0)(run))
    for side in (fast, twin) * 4:
        side(batch).sin().sum().backward()
    assert_alike(model, twin)
    assert not attempts and graphs.held_bytes() < held


def test_graphs_that_fail_the_last_check_leave_the_plan_without_them(untuned, counts, device, monkeypatch):
    monkeypatch.setattr(replayed_steps, "_copies", lambda tensors: [2 * each for each in tensors])
    model, x = nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)
    fast = untuned(model, x)
    assert any(note.startswith("With CUDA graphs, Burnish's plan failed") for note in fast.report.notes)
    for _ in range(3):
        assert_same_step(fast, model, x)


@pytest.mark.parametrize(
    ("plain", "replayed", "limit", "entries"),
    [
        (Pace(1e-3, 0.5e-3), 0.9e-3, None, [True, False]),
        (Pace(1e-3, 0.5e-3), 0.99e-3, None, [True, False, True]),
        (Pace(1e-3, 0.98e-3), 1.02e-3, None, [True, False]),
        (Pace(1e-3, 0.98e-3), 1.1e-3, None, [True, False, True]),
        (Pace(1e-3, 0.98e-3), math.inf, None, [True, False, True]),
        (Pace(1e-3, 0.98e-3), 0.5e-3, 99, [True, False, True]),
        (Pace(1.0, 1.0), 0.5, None, [True]),
    ],
)
def test_graphs_are_kept_if_they_gain_enough_and_fit(plain, replayed, limit, entries):
    race = Mock(entrants={"ours": None}, pace=Mock(side_effect=[plain, Pace(replayed, 0)]), peak=lambda _: 100)
    recipe = SimpleNamespace(device=SimpleNamespace(kind="cuda"), graphs={})
    assert entering.replayed_if_quicker(race, "ours", lambda frugal: (recipe, frugal), limit) == entries[-1]
    assert [each.args[-1] for each in race.enter.call_args_list] == entries
