"""The whole model's check, when kernels that passed on their own fail it."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from burnish.core.plan import Call, Ref, op_names
from burnish.core.problem import Candidate
from burnish.pipeline import tuning
from burnish.search import Outcome


class Sorted(nn.Module):
    """It stays with PyTorch, and so keeps the regions apart."""

    def forward(self, x):
        return x.sort().values


def model():
    layers = nn.Linear(8, 9), nn.Sigmoid(), Sorted(), nn.Linear(9, 10), nn.Tanh(), Sorted(), nn.Linear(10, 11)
    return nn.Sequential(*layers, nn.Softplus()).eval()


@pytest.fixture
def spoiling(monkeypatch):
    """A search whose winners are the references, but that those with these operators end in another call."""

    def spoil(ops, op="aten.mul.Scalar", operand=1.01):
        def winner(plan):
            if op_names(plan)[-1] not in ops:
                return plan
            (result,), early = plan.outputs, plan.renamed({plan.outputs[0]: "early"})
            last = Call(op, (Ref("early"), operand), {}, (result,))
            return replace(plan, steps=(*early.steps, last), specs=plan.specs | early.specs)

        def search(tasks, *args, **kwargs):
            return {task.problem.key: Outcome(Candidate(winner(task.problem.reference), "test")) for task in tasks}

        monkeypatch.setattr(tuning, "search", search)

    return spoil


@pytest.mark.parametrize("ops", [["tanh"], ["sigmoid", "softplus"]], ids="+".join)
def test_the_regions_at_fault_are_dropped_and_the_rest_kept(tuned, spoiling, ops):
    spoiling(ops)
    original, x = model(), torch.randn(4, 8)
    fast = tuned(original, x, frozen=len(ops) == 1)
    assert_close(fast(x), original(x))
    report = fast.report
    assert report.winner == "burnish" and report.contenders[-1].verdict.passed
    assert [region.ops[-1] for region in report.regions if "failed the last check" in region.reason] == ops
    assert all(note.startswith(f"The region of addmm, {op} ") for note, op in zip(report.notes, ops, strict=True))


def test_a_region_that_raises_is_found_too(tuned, spoiling):
    spoiling(["softplus"], "aten.view.default", (7,))
    (note,) = tuned(model(), torch.randn(4, 8), frozen=True).report.notes
    assert note.startswith("The region of addmm, softplus") and "It raised RuntimeError" in note


def test_no_region_is_blamed_for_a_fault_of_the_capture(tuned, spoiling):
    def two_faced(x):
        return x.sin() * (2 if torch.compiler.is_compiling() else 3)

    spoiling([])
    report = tuned(two_faced, torch.randn(4, 8), frozen=True).report
    assert report.winner == "eager" and not any(region.reason for region in report.regions)
    assert report.notes[0].startswith("Burnish's plan failed the last check")
