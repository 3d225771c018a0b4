"""Checks of gradients, for callables and for files."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish import BurnishError
from burnish.checker import Checker, Options, check_once

OPTIONS = {"against": "eager", "seed": 1, "backward": True}


def check(reference, candidate, *args, **options):
    return check_once(reference, candidate, args, None, None, Options(**OPTIONS | {"frozen": False} | options))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, bug):
        centred = x - x.mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.save_for_backward(x, centred * rstd, rstd, weight)
        ctx.bug, Normed.latest = bug, rstd
        return centred * rstd * weight + bias

    @staticmethod
    def backward(ctx, given):
        (x, normed, rstd, weight), bug = ctx.saved_tensors, ctx.bug
        rstd = Normed.latest if bug == "one workspace" else rstd
        incoming = torch.ones_like(given) if bug == "ignores grad_output" else given
        if bug == "ignores strides":
            incoming = given.as_strided(given.shape, (given.size(1), 1))
        elif bug == "views grad_output":
            incoming = given.view(-1).view_as(x)
        of_weight, of_bias = (incoming * normed).sum(0), incoming.sum(0)
        if bug == "half sums":
            of_weight = sum((incoming * normed).half()).float()
        scaled = incoming.mul_(weight) if bug == "writes grad_output" else incoming * weight
        level = 0 if bug == "drops a term" else scaled.mean(-1, keepdim=True)
        of_x = (scaled - level - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
        if bug == "writes its input":
            x.copy_(of_x)
        return of_x, -of_weight if bug == "wrong sign" else of_weight, None if bug == "no bias" else of_bias, None


class Norm(nn.Module):
    """Its weights have other names than the reference's."""

    def __init__(self, reference, bug=None):
        super().__init__()
        (self.gain, self.shift), self.bug = copy.deepcopy((reference.weight, reference.bias)), bug

    def forward(self, x):
        return Normed.apply(x, self.gain, self.shift, self.bug)


def test_a_right_backward_passes_and_leaves_everything_as_it_was(device):
    reference, x = nn.LayerNorm(32, device=device), torch.rand(24, 32, device=device)
    candidate, state = Norm(reference), torch.get_rng_state()
    found = check(reference, candidate, x)
    assert found.passed, found.reason
    assert "native_layer_norm_backward" in found.operators and "backward=True" in found.replay
    assert "gradients of input 0, weight, bias" in found.notes[0] and found.performance.best.name == "eager"
    assert not any(kernel.is_own for kernel in found.activity.kernels)
    assert all(tensor.grad is None for tensor in (x, *reference.parameters(), *candidate.parameters()))
    assert not x.requires_grad and torch.equal(state, torch.get_rng_state()) and (candidate.gain == 1).all()


@pytest.mark.parametrize(
    ("bug", "kind", "words", "likely"),
    [
        ("ignores grad_output", "values", "in the gradient of input 0", ""),
        ("drops a term", "values", "in the gradient of input 0", "term"),
        ("no bias", "form", "the gradient of bias is missing", "returns None"),
        ("wrong sign", "values", "in the gradient of weight", "a wrong sign"),
        ("half sums", "values", "in the gradient of weight", "half precision"),
        ("writes its input", "inputs", "it changed input 0", "in place"),
        ("writes grad_output", "inputs", "it changed the incoming gradient of output", "in place"),
        ("ignores strides", "values", "right when the incoming gradients are contiguous", "grad_output"),
        ("one workspace", "values", "right when no other forward pass comes before", "`ctx`"),
        ("views grad_output", "exception", "right when the incoming gradients are contiguous", "grad_output"),
    ],
)
def test_a_wrong_backward_is_rejected(bug, kind, words, likely, device):
    reference = nn.LayerNorm(32, device=device)
    found = check(reference, Norm(reference, bug), torch.rand(24, 32, device=device))
    assert (found.status, found.finding.check) == ("rejected", kind), found.reason
    assert words in found.reason and likely in found.finding.likely


@pytest.mark.parametrize("bug", [None, "no bias"])
def test_a_function_may_use_the_references_own_weights(bug):
    model = nn.LayerNorm(32)
    found = check(model, lambda x: Normed.apply(x, model.weight, model.bias, bug), torch.rand(24, 32))
    assert found.status == ("rejected" if bug else "passed"), found.reason


@pytest.mark.parametrize("scales", [True, False])
def test_a_losss_gradient_must_follow_the_incoming_one(scales):
    def reference(logits, labels):
        return F.cross_entropy(logits, labels.where(labels > 4, -100), reduction="sum") / 12

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            ctx.gradient = (logits.softmax(-1) - F.one_hot(labels, 20)) * (labels > 4)[:, None] / 12
            return reference(logits, labels)

        @staticmethod
        def backward(ctx, incoming):
            return ctx.gradient * incoming if scales else ctx.gradient, None

    found = check(reference, Loss.apply, torch.randn(12, 20), torch.randint(20, (12,)))
    assert found.passed == scales, found.reason


def test_a_nan_behind_a_mask_may_or_may_not_reach_a_gradient():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.is_open = x > 0
            return x.relu()

        @staticmethod
        def backward(ctx, incoming):
            return incoming * ctx.is_open

    def plain(query, key, value, mask):
        return torch.ops.aten._safe_softmax((query @ key.mT / 4).masked_fill(~mask, -torch.inf), -1) @ value

    found = check(F.scaled_dot_product_attention, plain, *torch.randn(3, 2, 2, 12, 16), torch.rand(2, 1, 12, 12) > 0.5)
    assert found.passed, found.reason
    found = check(F.relu, Gate.apply, torch.randn(8, 16))
    assert found.passed, found.reason


def test_marked_arguments_are_the_only_ones_differentiated():
    x, table = torch.randn(8, 16), torch.randn(16)
    found = check(torch.mul, lambda x, table: x * table.detach(), x, table)
    assert "the gradient of input 1 is missing" in found.reason
    assert check(torch.mul, lambda x, table: x * table.detach(), x.requires_grad_(), table, other_shapes=True).passed


def test_where_eager_has_no_gradient_zeros_pass_and_others_do_not():
    def reference(x, target):
        return x - target.detach()

    args = torch.randn(8, 16), torch.randn(8, 16)
    assert check(reference, lambda x, target: x - target.round().sign() * 0 - target.data, *args).passed
    assert "in the gradient of input 1" in check(reference, torch.sub, *args).reason


def test_weights_in_another_form_are_inconclusive():
    class Transposed(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(reference.weight.detach().T.clone())

        def forward(self, x):
            return x @ self.matrix

    reference = nn.Linear(8, 4, bias=False)
    found = check(reference, Transposed(), torch.randn(4, 8))
    assert found.status == "inconclusive" and "no gradients to compare" in found.reason


@pytest.mark.parametrize(
    ("reference", "x", "words"),
    [
        (torch.argmax, torch.ones(4), "nothing to differentiate"),
        (torch.neg, torch.arange(4), "nothing to differentiate"),
        (torch.relu_, torch.ones(4), "With gradients on, the reference fails"),
    ],
)
def test_a_reference_without_gradients_is_an_error(reference, x, words):
    with pytest.raises(BurnishError, match=words):
        check(reference, reference, x)


def test_torch_compile_is_a_rival_through_both_passes():
    found = check(lambda x: x * x.sigmoid(), F.silu, torch.randn(16, 32), against="best", frozen=True)
    assert found.passed, found.reason
    assert len(found.performance.rivals) == 2, found.notes


SQUARE = """\
import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, incoming):
        return {} * ctx.saved_tensors[0] * incoming


"""


def test_a_solution_file_is_judged_in_training_mode(written, device):
    init = "self.{} = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout())"
    problem = written("problem", "return self.net(x).square()", init.format("net"))
    right, wrong = (
        written(f"solution{factor}", "return Square.apply(self.own(x))", init.format("own"), SQUARE.format(factor))
        for factor in (2, 1)
    )
    with Checker(device) as checker:
        found = checker.check(problem, right, Options(**OPTIONS, shapes=[{"batch": 5}]))
        assert found.passed and found.mode == "train" and found.variants[0].verdict.passed, found.reason
        assert "--backward" in found.replay
        found = checker.check(problem, wrong, Options(**OPTIONS))
        assert found.finding.mismatch.result == "the gradient of input 0" and "factor of 0.5" in found.finding.likely
