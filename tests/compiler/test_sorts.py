from dataclasses import replace

import pytest
import torch
from compiling import TARGETS, placed, run, traced
from torch.testing import assert_close


def sorted_types(plan):
    return [plan.specs[step.reads[0]].dtype for step in plan.steps if "sort" in step.op]


def arranged_alike(function, x, target):
    plan = traced(function, tensors := placed([x], target), target)
    if target == "interpreter":  # its calls name the card
        steps = [replace(step, kwargs={k: v for k, v in step.kwargs.items() if k != "device"}) for step in plan.steps]
        plan = replace(plan, steps=tuple(steps))
    assert_close(list(run(plan, tensors, target)), list(function(*tensors)))
    return plan


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("experts", "dtype"), [(256, torch.uint8), (257, torch.int16)])
def test_tokens_are_sorted_by_short_keys_and_back_by_no_sort(experts, dtype, target):
    def route(scores):
        chosen, order = scores.topk(4).indices.flatten().sort(stable=True)
        return chosen, order, *order.sort()

    assert sorted_types(arranged_alike(route, torch.randn(1100, experts), target)) == [dtype]


@pytest.mark.parametrize(
    ("function", "last"),
    [
        (lambda x: x.flatten().argsort().sort(descending=True), torch.int16),
        (lambda x: x.argsort(0).flatten().sort(stable=True), torch.int16),  # each place occurs in every column
        (lambda x: (x.topk(4).indices.flatten() - 1).sort(stable=True), torch.int64),
        (lambda x: x.topk(4).values.flatten().sort(stable=True), torch.float32),
    ],
)
def test_other_keys_are_still_sorted(function, last):
    assert sorted_types(arranged_alike(function, torch.randn(1100, 6), "interpreter"))[-1] == last
