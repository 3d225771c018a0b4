"""A function that writes one row of a large cache is judged as strictly as any, and as quickly as if it returned it."""

import pytest
import torch

from burnish.judge import check_callables
from burnish.judge.expectation import Expectation
from burnish.judge.patches import Patch
from burnish.judge.reference import Reference
from burnish.judge.runs import TRUTH
from burnish.judge.spans import Span, cut

SLOTS, WIDTH, SLOT = 4096, 64, 7


def stepping(device, dtype=torch.bfloat16, spoil=lambda cache: None):
    """With float32 it is a right kernel that fuses all the layers."""
    weights = torch.randn(12, WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)).div(8).bfloat16().to(device)

    def step(cache, x):
        x = x.to(dtype)
        for weight in weights:
            x = (x @ weight.to(dtype)).sin()
        cache[SLOT] = x
        spoil(cache)
        return cache[SLOT] * 1

    return step


def arguments(device):
    return [torch.randn(shape, device=device).bfloat16() for shape in ((SLOTS, WIDTH), WIDTH)]


@pytest.mark.parametrize("span", [None, Span(0, 4, 9), Span(0, 6, 32), Span(1, 1, 40)])
def test_a_patch_gives_the_truth_back(span, device):
    eager = torch.randn(64, 32, device=device).T
    eager[0, :2] = torch.tensor([torch.nan, torch.inf])
    truth = eager.double()
    truth[5] += 1e-12
    torch.testing.assert_close(Patch.of(truth, eager).on(eager, span), cut(truth, span), rtol=0, atol=0, equal_nan=True)
    assert Patch.of(truth + 1e-12, eager) is None


def test_a_run_keeps_only_the_new_row_and_its_error_needs_no_noisy_run(device):
    cache, x = arguments(device)
    other, expectation = cache.clone(), Expectation(Reference(stepping(device), [cache, x], {}).subject)
    (name,) = expectation.written
    results = {"output": stepping(device, torch.float32)(other, x), name: other}
    truth = expectation._runs.result(TRUTH, name, None)
    other[SLOT] = truth[SLOT] + (expectation.results[name][SLOT] - truth[SLOT]).roll(1)  # eager's errors, elsewhere
    assert expectation.grade(expectation.form, results).fault is None
    assert list(expectation._runs._whole) == [TRUTH]
    assert expectation._runs._whole[TRUTH][name].nbytes <= 24 * WIDTH


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda cache: None, "passed"),
        (lambda cache: cache[SLOT + 1].mul_(1.05), "rejected"),
        (lambda cache: cache[-1, :1].neg_(), "rejected"),
        (lambda cache: cache[SLOT + 1 :].masked_fill_(cache[SLOT + 1 :].abs() < 2e-3, 0), "rejected"),
        (lambda cache: cache[SLOT].copy_(cache[SLOT].roll(1)), "rejected"),
    ],
)
def test_a_fault_is_found_in_the_new_row_and_in_those_that_were_only_kept(spoil, status, device):
    candidates = {"it": stepping(device, torch.float32, spoil)}
    assert check_callables(stepping(device), candidates, arguments(device), own_floats=True)["it"].status == status
