import math

import pytest
import torch

from burnish.judge.screen import Screen


def softmaxes(device, dtype=torch.float32, rows=256):
    """Another right result, and eager's."""
    x = (torch.rand(rows, 513, device=device) * 40).to(dtype)
    powers = (x.double() - 20).exp()
    return {"y": (powers / powers.sum(-1, keepdim=True)).to(dtype)}, {"y": x.softmax(-1)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_what_passed_vouches_for_its_like_and_not_for_small_values_flushed(dtype, device):
    screen, (result, eager) = Screen(), softmaxes(device, dtype, rows=2048)
    assert screen.lets_through(eager, eager) and not screen.lets_through(result, eager)
    screen.learn(*softmaxes(device, dtype, rows=2048))
    assert screen.lets_through(result, eager)
    result["y"][-1].masked_fill_(result["y"][-1] < 1e-9, 0)
    assert not screen.lets_through(result, eager)


def test_one_choice_that_fell_otherwise_vouches_for_nothing(device):
    screen, (result, eager) = Screen(), softmaxes(device)
    result["y"][7] = eager["y"][8]
    screen.learn(result, eager)
    result, eager = softmaxes(device)
    assert screen.lets_through(result, eager) and not screen.lets_through({"y": result["y"] * 1.001}, eager)


def test_nan_and_integers_must_be_eagers(device):
    screen, (result, eager) = Screen(), softmaxes(device)
    result["y"][3, 3] = math.nan
    screen.learn(result, eager)
    assert not screen.lets_through(result, eager)
    eager["y"][3, 3] = math.nan
    assert screen.lets_through(result, eager)
    ours, theirs = ({"i": torch.tensor([1, last], device=device)} for last in (2, 3))
    screen.learn(ours, theirs)
    assert screen.lets_through(ours, ours) and not screen.lets_through(ours, theirs)
