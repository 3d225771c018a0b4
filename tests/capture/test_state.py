from abc import ABC

import numpy
import pytest
import torch
from torch import nn

from burnish.capture import Snapshot, State

CALLS = 0
SHIFT = torch.ones(2)


def counting(x):
    global CALLS
    CALLS += 1
    return x + SHIFT


def test_paths_read_like_a_state_dict_and_reach_globals():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    assert State(model).tensors.keys() == model.state_dict().keys()
    assert State(counting).tensors == {"SHIFT": SHIFT}
    assert not State(lambda layer: layer.SHIFT).tensors


def test_a_snapshot_undoes_every_kind_of_change():
    class Tally:
        __slots__ = ("total",)

    class Busy(nn.Module, ABC):
        instances_called = 0

        def __init__(self):
            super().__init__()
            self.weight, self.other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
            self.log, self.generator, self.tally = [], torch.Generator(), Tally()

        def forward(self, x, cache):
            Busy.instances_called += 1
            self.latest = self.tally.total = x
            self.log.append(numpy.random.rand())
            self.weight.data[0] += torch.rand((), generator=self.generator)
            self.other.data = torch.zeros(2)
            cache["x"] = counting(x.zero_())

    model, x, cache = Busy(), torch.ones(2), {}
    generator = model.generator.get_state()
    snapshot = Snapshot(model, (x,), {"cache": cache})
    assert snapshot.change() is None
    with snapshot.watching():
        model(x, cache)
    drawn = model.log[0]
    assert "Python state" in snapshot.change()
    snapshot.restore()
    assert (Busy.instances_called, CALLS, model.log, cache, numpy.random.rand()) == (0, 0, [], {}, drawn)
    assert not hasattr(model, "latest") and not hasattr(model.tally, "total")
    assert all(tensor.eq(1).all() for tensor in (x, model.weight, model.other))
    assert torch.equal(model.generator.get_state(), generator)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: nn.LayerNorm(2), lambda: nn.LayerNorm(2, eps=0.1)),
        (lambda: nn.GELU(), lambda: nn.GELU("tanh")),
        (lambda: lambda x: x + 1, lambda: lambda x: x - 1),
        (lambda: lambda x, act=torch.relu: act(x), lambda: lambda x, act=torch.tanh: act(x)),
    ],
)
def test_the_fingerprint_follows_code_and_settings(first, second):
    assert State(first()).fingerprint() == State(first()).fingerprint() != State(second()).fingerprint()
