"""With too little memory for a plain float64 run, the truth and the verdicts are the same."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from burnish.core.device import Device
from burnish.judge import outcome, peak_bytes
from burnish.judge.expectation import Expectation
from burnish.judge.gradients import Backward
from burnish.judge.reference import Reference
from burnish.judge.runs import TRUTH, Runs

LENGTH, WIDTH, CLASSES = 32, 32, 256


class Attending(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.into, self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)

    def forward(self, x):
        query, key, value = self.into(self.norm(x)).unflatten(-1, (16, -1)).transpose(1, 2).split([8, 4, 4], 1)
        query, key, value = (each.repeat(1, 1, 1, 2) for each in (query, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + mixed[..., :4].transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(F.silu(self.up(x))))


class Widening(nn.Sequential):
    def __init__(self, norm):
        super().__init__(nn.Linear(WIDTH, 256), norm, nn.ReLU(inplace=True), nn.Linear(256, WIDTH))

    def forward(self, x):
        return x + super().forward(x.flatten(0, 1)).view_as(x)


class Drifting(nn.Module):
    """It reads its state before it changes it, and again after."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.rand(256))

    def forward(self, x):
        x = x * self.level.clone()
        self.level[:128].add_(x.detach().mean())
        return x + self.level


class Patching(nn.Module):
    def forward(self, x):
        x = x.clone()
        x[:, :8] *= 2
        return x


class Classifying(nn.Module):
    def __init__(self, layer, depth):
        super().__init__()
        self.table = nn.Parameter(torch.randn(CLASSES, WIDTH) / 4)
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))

    def forward(self, ids):
        logits = self.layers(F.embedding(ids, self.table)) @ self.table.T
        return F.cross_entropy(logits.float().flatten(0, 1), ids.roll(1).flatten())


LAYERS = {
    "attention": Attending,
    "dropout": lambda: Attending(0.25),
    "batch norm": lambda: Widening(nn.BatchNorm1d(256)),
    "state": lambda: Widening(Drifting()),
    "state written twice through out=": lambda: Widening(spectral_norm(nn.Linear(256, 256), n_power_iterations=2)),
    "a write to a slice": lambda: Widening(Patching()),
}


def subjects(name, device, depth=4, rows=4):
    """One with room for anything, and one with too little."""
    torch.manual_seed(0)
    model = Classifying(LAYERS[name], depth).to(device)
    backward = Backward(dict(model.named_parameters()))
    reference = Reference(
        lambda ids: backward.shown(model, ids), [torch.randint(CLASSES, (rows, LENGTH), device=device)], {}
    )
    reference.seed = 1
    roomy = replace(reference.subject, block=1 << 30, state=dict(model.named_buffers()))
    return roomy, replace(roomy, block=rows << 12, room=depth * rows << 18), model


def runs_of(subject):
    expectation = Expectation(subject)
    return Runs(subject, expectation.trace, expectation.results, expectation.written), expectation.results


@pytest.mark.parametrize("name", LAYERS)
def test_the_truth_is_the_same_and_the_model_is_left_as_it_was(name, device):
    roomy, tight, model = subjects(name, device)
    before, drawn = {key: each.clone() for key, each in model.state_dict().items()}, torch.get_rng_state()
    (plain, results), (lean, _) = runs_of(roomy), runs_of(tight)
    assert lean._is_short_of_memory and not plain._is_short_of_memory
    for key, eager in results.items():
        truth = plain.result(TRUTH, key, None)
        torch.testing.assert_close(lean.result(TRUTH, key, None), truth, rtol=1e-9, atol=1e-12)
        assert not eager.is_floating_point() or not torch.equal(truth, eager.double())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), drawn)


@pytest.mark.parametrize("name", ["attention", "dropout", "batch norm"])
def test_the_truth_holds_under_half_as_much(name, device):
    def peak(subject):
        runs, _ = runs_of(subject)
        return peak_bytes(lambda: runs.result(TRUTH, "output", None), Device.of(device))

    roomy, tight, _ = subjects(name, device, depth=16, rows=16)
    assert peak(tight) < peak(roomy) / 2


def test_the_noise_is_as_large_and_a_runs_opposite_comes_after_another(device):
    roomy, tight, _ = subjects("attention", device)
    (plain, results), (lean, _) = runs_of(roomy), runs_of(tight)

    def noise(runs, run, key):
        return (runs.result(run, key, None) - runs.result(TRUTH, key, None)).flatten()

    for key in (key for key, result in results.items() if result.ndim == 2):
        assert 0.5 < noise(lean, 0, key).norm() / noise(plain, 0, key).norm() < 2
        other, opposite = (F.cosine_similarity(noise(lean, 0, key), noise(lean, run, key), 0, eps=0) for run in (1, 2))
        assert opposite < -0.9 and abs(other) < 0.5


@pytest.mark.parametrize(("dtype", "kept"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_a_noisy_run_is_kept_finer_than_its_result_and_the_truth_in_full(dtype, kept):
    runs, results = runs_of(Reference(torch.exp, [torch.randn(40, 70, dtype=dtype)], {}).subject)
    (name,) = results
    assert [runs.result(run, name, None).dtype for run in (TRUTH, 0)] == [torch.float64, kept]


@pytest.mark.parametrize("room", ["all", "one result", "none"])
def test_a_noisy_run_that_crowds_the_device_waits_on_the_host_as_far_as_that_has_room(room, device, monkeypatch):
    roomy, _, _ = subjects("batch norm", device)  # attention would be cut by the small block, and draw other noise
    call = Mock(side_effect=roomy.call)
    (crowded, results), (plain, _) = runs_of(replace(roomy, block=1 << 12, call=call)), runs_of(roomy)
    if room == "none":
        monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=1 << 16))
    elif room == "one result":
        crowded._has_room_on_host = lambda held: held <= 5 * 8 * max(each.numel() for each in results.values())
    call.reset_mock()
    for key in sorted([*results] * 2):  # as for each slice of a large one
        torch.testing.assert_close(crowded.result(5, key, None), plain.result(5, key, None))
    assert call.call_count == {"all": 1, "one result": len(results), "none": 2 * len(results)}[room]


def test_right_gradients_pass_and_one_that_is_a_little_off_does_not(device):
    roomy, tight, _ = subjects("batch norm", device)
    plain, results = runs_of(roomy)
    right = {
        key: plain.result(1, key, None).lerp(plain.result(TRUTH, key, None), 0.8).to(each.dtype)
        if each.is_floating_point()
        else each
        for key, each in results.items()
    }
    expectation, first = Expectation(tight), outcome.GRADIENT + "table"
    assert expectation.grade(expectation.form, right).fault is None
    assert first in expectation.grade(expectation.form, right | {first: right[first] * 1.001}).fault


def test_a_python_number_has_its_truth(device):
    x = torch.rand(64, 64, device=device)
    subject = replace(Reference(lambda x: x.exp().sum().item(), [x], {}).subject, room=1)
    assert runs_of(subject)[0].result(TRUTH, "output", None).item() == pytest.approx(
        x.double().exp().sum().item(), 1e-7
    )


def test_a_number_that_passes_through_python_keeps_its_budget(device):
    x = torch.randn(64, 64, device=device) + 1000
    subject = replace(Reference(lambda x: (x - x.mean().item()).tanh(), [x], {}).subject, room=1)
    expectation, exact = Expectation(subject), (x.double() - x.double().mean()).tanh().float()
    assert expectation.grade(expectation.form, {"output": exact}).fault is None


@pytest.mark.parametrize(
    "function", [lambda x, y: (x.exp() * y, x), lambda x, y: x.exp() + y, lambda x, y: torch.exp(1j * x).real * y]
)
def test_results_and_views_that_no_step_made_do_not_stop_a_sweep(function, device):
    inputs = [torch.randn(64, 64, device=device, requires_grad=True) for _ in range(2)]
    backward = Backward({})
    roomy = Reference(lambda *inputs: backward.shown(function, *inputs), inputs, {}).subject
    (plain, results), (lean, _) = runs_of(roomy), runs_of(replace(roomy, room=1))
    assert lean._can_sweep and lean._is_short_of_memory
    for key in results:
        torch.testing.assert_close(lean.result(TRUTH, key, None), plain.result(TRUTH, key, None), rtol=1e-9, atol=0)
