import copy
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.judge import TOO_LITTLE_MEMORY, check_callables, depends_on_input


def verdict(reference, candidate, *args, **kwargs):
    return check_callables(reference, {"it": candidate}, args, kwargs)["it"]


@pytest.mark.parametrize(
    ("candidate", "word"),
    [
        (lambda x: (x * 1.0).double(), "dtype"),
        (lambda x: (x * 1.0)[None], "shape"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "has memory shared with input 0, where eager's has memory of its own"),
        (lambda x: (x * 1.0,), "output is missing"),
        (lambda x: (x * 1.0, x.neg_())[0], "changed input 0"),
        (lambda x: x[99], "raised IndexError"),
    ],
)
def test_form_and_side_effects_are_exact(candidate, word, device):
    x = torch.randn(4, 6, device=device)
    before = x.clone()
    verdicts = check_callables(lambda x: x * 1.0, {"wrong": candidate, "next": torch.clone}, (x,))
    assert verdicts["wrong"].status == "rejected" and word in verdicts["wrong"].reason
    assert verdicts["next"].passed
    assert torch.equal(x, before)


def test_a_rival_may_be_excused_its_strides_and_aliasing_and_nothing_else():
    def by_columns(x):
        return x.t().contiguous().t()

    rivals = {"right": by_columns, "wrong": lambda x: by_columns(x + 1), "wide": lambda x: by_columns(x).double()}
    rivals["alias"] = lambda x: x
    verdicts = check_callables(torch.clone, rivals | {"held": by_columns}, (torch.randn(4, 6),), any_layout=rivals)
    assert [name for name, verdict in verdicts.items() if verdict.passed] == ["right", "alias"]


def test_a_mutated_input_is_a_result(device):
    def shift(x):
        x[1:] = x[:-1].clone()
        return x * 2

    x = torch.randn(9, 5, device=device)
    assert verdict(shift, shift, x).passed
    assert "input 0" in verdict(shift, lambda x: torch.cat([x[:1], x[:-1]]) * 2, x).reason


def test_model_and_random_state_stay_as_they_were(device):
    class Model(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    model, x = Model(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()).to(device), torch.randn(9, 6, device=device)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    verdicts = check_callables(model, {"same": model, "no update": copy.deepcopy(model)}, (x,))
    assert verdicts["same"].passed and "1.num_batches_tracked is 0 where 1 is true" in verdicts["no update"].reason
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), random)


def test_keywords_dataclasses_and_python_numbers():
    @dataclass
    class Pair:
        first: object
        second: object

    def function(pair, *, scale):
        return {"pair": Pair(pair.first * scale, None), "total": pair.second.sum().item()}

    pair = Pair(torch.randn(3, 4), torch.randn(5, 1).expand(5, 3))
    assert verdict(function, function, pair, scale=2).passed
    assert (
        "total"
        in verdict(function, lambda pair, scale: function(pair, scale=scale) | {"total": 0.5}, pair, scale=2).reason
    )


def test_own_inputs_only_forgives_what_only_a_draw_shows():
    candidates = {"baseline": torch.clone, "ours": torch.clone}
    verdicts = check_callables(torch.relu, candidates, (torch.rand(4, 6),), own_inputs_only=["baseline"])
    assert verdicts["baseline"].passed
    assert verdicts["ours"].status == "rejected" and verdicts["ours"].seed is not None


def test_errors_are_measured_against_float64():
    x = torch.randn(40, 40)
    result = verdict(lambda x: x @ x, lambda x: (x.double() @ x.double()).float(), x)
    truth = x.double() @ x.double()
    assert result.reference_error == pytest.approx(float((x @ x - truth).norm() / truth.norm()))
    assert 0 < result.error < result.reference_error


def test_garbage_in_eager_is_inconclusive():
    def absorbed(x):
        return x + 1e13 - 1e13

    assert verdict(absorbed, torch.zeros_like, torch.randn(8, 32)).status == "inconclusive"


def test_too_little_memory_is_no_rejection():
    result = verdict(torch.relu, lambda x: torch.empty(1 << 60, dtype=torch.uint8), torch.randn(4))
    assert (result.status, result.reason) == ("inconclusive", TOO_LITTLE_MEMORY)


def test_inputs_stay_in_their_domains(device):
    def function(x, variance, labels, mask):
        return F.cross_entropy(x * variance.rsqrt() + mask, labels, reduction="none")

    def spy(*args):
        seen.append([arg.clone() for arg in args])
        return function(*args)

    seen, x = [], torch.rand(6, 4, device=device)
    labels, mask = torch.tensor([3, -100, 0, 1, 1, 2], device=device), (x > 0.5) * -1e4
    assert verdict(function, spy, x, x + 1, labels, mask).passed
    xs, variances, all_labels, masks = map(torch.stack, zip(*seen, strict=True))
    assert (xs < -100).any() and (variances > 100).any() and not (variances <= 0).any()
    assert (all_labels.sort().values == labels.sort().values).all() and (all_labels != labels).any()
    assert set(masks.unique().tolist()) == {0, -1e4} and (masks != 0).all(-1).any()


def test_an_operator_that_asserts_gets_only_the_examples_values(device):
    p, target = torch.rand(2, 8, 5, device=device)
    loss = nn.BCELoss(reduction="none")
    assert verdict(loss, loss, p, target).passed


def test_a_nan_behind_a_zero_factor_may_be_dropped():
    weight = torch.randn(16, 16).tril()

    def skipping(x):
        return torch.stack([x[:, column:] @ weight[column:, column] for column in range(16)], 1)

    assert verdict(lambda x: x @ weight, skipping, torch.randn(8, 16)).passed
    assert not verdict(lambda x: x @ weight, lambda x: x.nan_to_num() @ weight, torch.randn(8, 16)).passed


def test_a_verdict_says_when_the_truth_is_constant():
    functions = [lambda x: x.softmax(1).sum(1), lambda x: x.sum(1)]
    verdicts = [check_callables(each, {"same": each}, (torch.randn(8, 8),))["same"] for each in functions]
    assert [(verdict.passed, verdict.is_constant) for verdict in verdicts] == [(True, True), (True, False)]


def test_depends_on_input(device):
    x = torch.rand(8, 32, device=device)
    assert depends_on_input(lambda x: x.clamp(max=0), (x,))
    assert depends_on_input(lambda x: x.sum(), (x,))
    assert not depends_on_input(lambda x: (top := x.amax(1, keepdim=True)) - top.mean(1, keepdim=True), (x,))
    assert not depends_on_input(lambda x: x.softmax(1).sum(1), (x,))


def test_no_tensor_waits_for_the_garbage_collector():
    def function(x):
        result = F.layer_norm(x @ x, (32,))
        made.extend([weakref.ref(x.untyped_storage()), weakref.ref(result.untyped_storage())])
        return result

    made = []
    verdict(function, lambda x: function(x) * 1.001, torch.randn(32, 32))  # what is imported on first use keeps frames
    made.clear()
    gc.disable()
    try:
        check_callables(function, {"right": function, "wrong": lambda x: function(x) * 1.001}, (torch.randn(32, 32),))
        assert made and not any(storage() is not None for storage in made)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_results_that_the_next_call_overwrites():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).cuda(), torch.randn(32, 64, device="cuda")
    result = verdict(model, torch.compile(model, mode="reduce-overhead"), x)
    assert result.passed, result.reason


def test_a_path_that_only_padded_masks_take_is_met(device):
    def reference(x, is_padding):
        is_left_aligned = (is_padding[:, 1:] >= is_padding[:, :-1]).all()
        return x.masked_fill(is_padding & is_left_aligned, 0.0)

    args = torch.randn(4, 20, device=device), torch.zeros(4, 20, dtype=torch.bool, device=device)
    assert "padded masks" in check_callables(reference, {"kernel": lambda x, _: x.clone()}, args)["kernel"].reason
