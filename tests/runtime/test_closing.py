"""The copies with which a plan writes its new state onto its inputs."""

from dataclasses import replace

import pytest
import torch

from burnish.capture import trace
from burnish.core.device import Device
from burnish.core.plan import Call, Ref
from burnish.runtime import Executable
from burnish.runtime.closing import CLOSING

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def state(device="cpu"):
    return [*(torch.randn(n, device=device) for n in (3, 3, 5)), *(torch.tensor(n, device=device) for n in (1, 2))]


def step(a, b, c, m, n):
    for each in (a, b, c, m, n):
        each.mul_(2).add_(1)
    return a + b


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frugal", [False, True])
def test_they_take_one_call_for_each_type_and_count_as_writes(frugal, device):
    tensors = state(device)
    expected = [each.clone() for each in tensors]
    run = Executable(trace(step, *tensors), Device.of(device), frugal=frugal)
    for _ in range(2):
        versions = [each._version for each in tensors]
        assert torch.equal(run(*tensors)[0], step(*expected))
        assert all(map(torch.equal, tensors, expected))
        assert all(each._version > version for each, version in zip(tensors, versions, strict=True))
    assert run.source.count("copy_") == 2


@pytest.mark.parametrize("pairs", [[(0, 1), (1, 2), (2, 0)], [(3, 2), (0, 3), (1, 2)], [(0, 2), (3, 2), (0, 1)]])
def test_copies_whose_order_counts_keep_it(pairs):
    tensors = [torch.full((3,), float(number)) for number in range(4)]
    expected, plan = [each.clone() for each in tensors], trace(lambda *given: given[0] + 1, *tensors)
    names = [Ref(name) for name in plan.inputs]
    copies = [Call(CLOSING, (names[to], names[source]), {}, (f"c{at}",)) for at, (to, source) in enumerate(pairs)]
    run = Executable(replace(plan, steps=(*plan.steps, *copies)), Device.of("cpu"))
    run(*tensors)
    for to, source in pairs:
        expected[to].copy_(expected[source])
    assert all(map(torch.equal, tensors, expected))
    assert "foreach" not in run.source


def test_an_input_that_is_returned_is_still_itself():
    def returning(*tensors):
        step(*tensors)
        return tensors[0]

    tensors = state()
    expected = returning(*(each.clone() for each in tensors))
    (result,) = Executable(trace(returning, *tensors), Device.of("cpu"))(*tensors)
    assert result is tensors[0] and torch.equal(result, expected)
