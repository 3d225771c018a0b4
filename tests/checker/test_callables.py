"""`burnish.check` on models and functions of this process."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import burnish
from burnish.checker import sitting
from burnish.core import device as devices
from burnish.core.roofline import Ceilings


def check(reference, candidate, *args, **options):
    return burnish.check(reference, candidate, args, **{"against": "eager", "seed": 1} | options)


def network(device):
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()).to(device).eval()


class Folded(nn.Module):
    def __init__(self, model, refolds):
        super().__init__()
        self.weight, self.bias = copy.deepcopy((model.weight, model.bias))
        self.fold()
        if refolds:
            self.register_load_state_dict_post_hook(lambda module, keys: module.fold())

    def fold(self):
        self.transposed = self.weight.detach().t().contiguous()

    def forward(self, x):
        return x @ self.transposed + self.bias


def test_a_pass_has_times_and_leaves_everything_as_it_was(device):
    reference, candidate, x = network(device), network(device), torch.rand(8, 16, device=device)
    before = copy.deepcopy((reference.state_dict(), candidate.state_dict(), x, torch.get_rng_state()))
    found = check(reference, candidate, x)
    assert isinstance(found, burnish.Verdict) and found.passed, found.reason
    torch.testing.assert_close(
        (reference.state_dict(), candidate.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    (eager,) = found.performance.rivals
    assert eager.name == "eager" and 0 < eager.speedup.low < eager.speedup.value < eager.speedup.high
    assert found.performance.roofline_share == found.performance.floor_seconds / found.performance.seconds
    assert found.isolation.kind == "none" and len(found.weights.by_name) == 7 and "addmm" in found.operators
    assert not any(kernel.is_own for kernel in found.activity.kernels) and "No kernel of its own" in found.notes[-1]


class Offering(nn.Module):
    def __init__(self, offered):
        super().__init__()
        self.layer, self.offered = nn.Linear(8, 8), offered

    def forward(self, x):
        return self.layer(x), self.offered(self.layer)


@pytest.mark.parametrize(
    ("offered", "status"),
    [(lambda layer: layer.weight[0], "passed"), (lambda layer: layer.weight[0].clone(), "rejected")],
)
def test_a_model_may_return_its_own_weight_where_the_reference_does(offered, status):
    found = check(Offering(lambda layer: layer.weight[0]), Offering(offered), torch.rand(4, 8))
    assert found.status == status, found.reason
    assert found.performance.rivals if found.passed else found.finding.check == "form"


def test_the_seed_replays_a_rejection(device):
    x = torch.rand(8, 16, device=device)
    first = check(torch.relu, torch.clone, x, seed=None)
    again, other = (check(torch.relu, torch.clone, x, seed=seed) for seed in (first.seed, first.seed + 1))
    assert first.status == "rejected" and f"seed={first.seed}" in first.replay
    assert first.finding == again.finding != other.finding


@pytest.mark.parametrize(
    ("refolds", "options", "status"),
    [
        (True, {"frozen": True}, "passed"),
        (True, {"frozen": False}, "rejected"),
        (False, {"frozen": True}, "rejected"),
        (False, {"fixed_weights": True}, "passed"),
    ],
)
def test_folded_weights_must_follow_new_ones(refolds, options, status):
    reference = nn.Linear(16, 8)
    found = check(reference, Folded(reference, refolds), torch.rand(4, 16), **options)
    assert found.status == status and (found.passed or found.finding.check == "weights")


def test_weights_under_other_names_are_found_by_their_values_and_redrawn():
    class Renamed(nn.Module):
        def __init__(self, uses_bias):
            super().__init__()
            self.gamma, self.beta = nn.Parameter(torch.ones(16)), nn.Parameter(torch.zeros(16))
            self.uses_bias = uses_bias

        def forward(self, x):
            return torch.layer_norm(x, (16,), self.gamma, self.beta if self.uses_bias else None)

    right, wrong = (check(nn.LayerNorm(16), Renamed(uses), torch.rand(4, 16)) for uses in (True, False))
    assert right.passed and right.weights.by_seed == ("weight", "bias")
    assert wrong.finding.check == "weights"


def test_a_module_that_drops_weights_must_not_need_them():
    x = torch.rand(4, 16)
    assert check(nn.LayerNorm(16), nn.LayerNorm(16, elementwise_affine=False), x).finding.check == "weights"
    shifted = nn.Sequential(nn.Conv1d(4, 4, 1), nn.InstanceNorm1d(4))
    unshifted = nn.Sequential(nn.Conv1d(4, 4, 1, bias=False), nn.InstanceNorm1d(4))
    assert check(shifted, unshifted, x[None]).passed


def test_a_function_may_hold_the_weights_anywhere():
    reference = nn.Linear(16, 8)
    twin = copy.deepcopy(reference)
    found = check(reference, lambda x: twin(x), torch.rand(4, 16))
    assert found.passed and found.weights.unmatched == ("weight", "bias") and "no other values" in found.notes[0]


def test_training_mode_state_and_random_numbers_are_compared(device):
    def build(momentum):
        return nn.Sequential(nn.BatchNorm1d(16, momentum=momentum), nn.Dropout()).to(device)

    reference, x = build(0.1), torch.rand(8, 16, device=device)
    assert check(reference, build(0.1), x).passed and check(reference, reference, x).passed
    assert "running_" in check(reference, build(0.2), x).reason
    assert reference[0].num_batches_tracked == 0 and not reference[0].running_mean.any()


def test_each_call_starts_from_the_same_python_state():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = torch.ones(4, 16)

        def forward(self, x):
            self.hidden = (x + self.hidden).tanh()
            return self.hidden * 2

    found = check(Recurrent(), Recurrent(), torch.rand(4, 16))
    assert found.passed, found.reason


def test_keywords_nested_results_and_shapes_that_depend_on_the_data(device):
    def reference(x, *, scales):
        return {"large": x[x > 0.5] * scales[0], "sum": (x.sum(1) * scales[1], 3)}

    x, scales = torch.rand(8, 16, device=device), [2.0, torch.rand(8, device=device)]
    found = burnish.check(reference, reference, (x,), {"scales": scales}, against="eager", seed=1)
    assert found.passed, found.reason


def test_a_result_has_eagers_strides_or_is_contiguous():
    x = torch.rand(8, 16)
    assert check(lambda x: x.t() * 2, lambda x: (x.t() * 2).contiguous(), x).passed
    assert check(lambda x: x * 2, lambda x: (x.t().contiguous() * 2).t(), x).finding.check == "form"


def test_an_input_whose_values_only_change_places_has_changed():
    def candidate(x):
        total = x.sum(1)
        x.copy_(x.roll(2, 1))
        return total

    assert check(lambda x: x.sum(1), candidate, torch.rand(4, 2048)).finding.check == "inputs"


def test_a_flag_that_the_candidate_changes_is_put_back():
    def candidate(x):
        torch.backends.cudnn.benchmark = True
        return x.exp()

    assert check(torch.exp, candidate, torch.rand(4, 16)).finding.check == "globals"
    assert not torch.backends.cudnn.benchmark


def test_a_guard_is_no_fault_at_another_layout_but_a_wrong_result_is():
    def guarded(x):
        assert x.is_contiguous()
        return x.exp()

    x = torch.rand(4, 16)
    found = check(torch.exp, guarded, x, other_shapes=True)
    assert found.passed and [variant.declined for variant in found.variants] == [True, False]
    found = check(torch.exp, lambda x: x.as_strided(x.shape, (16, 1)).exp(), x, other_shapes=True)
    assert found.status == "rejected" and found.reason.startswith("With strided inputs")


def test_a_time_in_which_the_results_cannot_be_written_is_no_pass(monkeypatch):
    monkeypatch.setattr(sitting, "ceilings", lambda device, store: Ceilings(1.0, {}, 0.0))
    monkeypatch.setattr(devices, "_cpu", lambda threads, real=devices._cpu: replace(real(threads), cache_bytes=64))
    found = check(torch.exp, torch.exp, torch.rand(8, 16))
    assert found.status == "inconclusive" and "too short" in found.reason


def test_an_optimised_model_passes():
    model, x = network("cpu"), torch.rand(8, 16)
    fast = burnish.optimize(model, (x,), budget=0, frozen=True, force=True)
    found = check(model, fast, x, frozen=True)
    assert found.passed and fast.fallbacks.total() == 1, found.reason  # the call between guard bands


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((torch.exp, torch.exp), {}, "needs an example"),
        ((torch.exp, nn.ReLU, (torch.ones(2),)), {}, "the class ReLU"),
        ((3, torch.exp), {}, "reference is a int"),
        (("problem.py", torch.exp, (torch.ones(2),)), {}, "its own inputs"),
        ((torch.exp, torch.exp, ("text",)), {}, "fails on the example"),
        ((torch.exp, torch.exp, (torch.ones(2),)), {"shapes": [{"n": 1}]}, "for problem files"),
        ((torch.exp, torch.exp, (torch.ones(2),)), {"shapes": {"n": 1}}, "Give a list"),
        ((torch.exp, torch.exp, (torch.ones(2),)), {"against": "all"}, "best, eager"),
        ((torch.exp, torch.exp, (torch.ones(2),)), {"seed": -1}, "whole number"),
        ((torch.exp, torch.exp, (torch.ones(2),)), {"sanitize": True}, "a GPU"),
    ],
)
def test_bad_arguments(arguments, options, words):
    with pytest.raises(burnish.BurnishError, match=words):
        burnish.check(*arguments, **options)


def test_a_reference_that_fails_on_timed_values_condemns_nobody():
    def reference(x):
        if x.min() > 0 and x.max() < 2:
            raise ValueError("too near to one")
        return x.exp()

    found = check(reference, torch.exp, torch.linspace(1.9, 2.0, 64))
    assert found.status == "inconclusive" and "PyTorch raised ValueError" in found.reason


class OwnNorm(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.gamma, self.beta, self.sign = nn.Parameter(torch.ones(16)), nn.Parameter(torch.zeros(16)), sign
        self.register_buffer("running_mean", torch.zeros(16))
        self.register_buffer("variance", torch.ones(16))

    def forward(self, x):
        return (x - self.sign * self.running_mean) * (self.variance + 1e-5).rsqrt() * self.gamma + self.beta


def test_a_norm_of_its_own_is_tried_with_other_values_than_ones_and_zeros():
    reference, x = nn.BatchNorm1d(16).eval(), torch.rand(4, 16)
    assert check(reference, OwnNorm(1), x).passed
    assert check(reference, OwnNorm(-1), x).status == "rejected"


def test_a_spare_tensor_does_not_excuse_a_norm_that_is_left_out():
    reference, x, scale = nn.BatchNorm1d(16).eval(), torch.rand(4, 16), torch.tensor((1 + 1e-5) ** -0.5)
    found = check(reference, lambda x: x * scale, x)
    assert found.status == "inconclusive" and "default values" in found.reason
    assert check(reference, lambda x: x * scale, x, fixed_weights=True).passed
    assert check(reference, lambda x: reference(x), x).passed


def test_running_statistics_must_be_kept():
    found = check(nn.BatchNorm1d(16), nn.BatchNorm1d(16, track_running_stats=False), torch.rand(4, 16))
    assert found.status == "rejected" and "running_mean" in found.reason


@pytest.mark.parametrize(
    ("later", "name"),
    [(lambda y, buffer: buffer.copy_(y), "lifetime"), (lambda y, buffer: y.where(y > 1e-9, 0), "timed values")],
)
def test_a_fault_that_begins_after_the_draws(later, name):
    calls, buffer = itertools.count(), torch.empty(8, 64)

    def candidate(x):
        return later(x.softmax(1), buffer) if next(calls) > 20 else x.softmax(1)

    assert check(lambda x: x.softmax(1), candidate, torch.rand(8, 64) * 60).finding.check == name


def test_bound_methods_and_inference_tensors():
    model, x = nn.Linear(16, 8), torch.rand(4, 16)
    assert check(model.forward, model.forward, x).weights.by_name == ("weight", "bias")
    with torch.inference_mode():
        model, x = nn.Linear(16, 8), torch.rand(4, 16)
    assert check(model, model, x).passed


def test_a_compiled_candidate_is_timed_compiled():
    runs = []

    def backend(graph, examples):
        return lambda *values: (runs.append(1), graph(*values))[1]

    found = check(torch.exp, torch.compile(lambda x: x.exp(), backend=backend), torch.rand(4, 16))
    assert found.passed and len(runs) > 20
