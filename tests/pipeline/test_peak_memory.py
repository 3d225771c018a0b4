"""Peak memory, of each contender."""

import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish.core.device import Device
from burnish.judge import peak_bytes
from burnish.runtime import Executable

MIB = 1 << 20


def test_the_peak_is_the_most_that_is_held_at_once(device):
    x = torch.ones(MIB // 4, device=device)
    assert peak_bytes(lambda: x.sin().cos().tan(), Device.of(device)) == 2 * MIB


def test_an_arena_that_would_raise_the_peak_above_eagers_is_left_out(tuned, tmp_path):
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(True), nn.Linear(512, 512), nn.ReLU(True), nn.Linear(512, 512))
    x, cpu = torch.randn(1024, 8), Device.of("cpu")
    fast = tuned(model, x, frozen=True)
    assert [each.peak_bytes for each in fast.report.contenders] == [4 * MIB, 4 * MIB]
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", model)
    assert_close(loaded(x), model(x))
    assert peak_bytes(lambda: loaded(x), cpu) == 4 * MIB

    (graph,) = fast._recipe.graphs.values()
    with_arena = Executable(graph.plan, cpu, [model.get_parameter(paths[0]) for paths in fast._recipe.export.held])
    with_arena(x)
    assert peak_bytes(lambda: with_arena(x), cpu) == 6 * MIB  # though it is kept between calls


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(MIB // 4)

    def forward(self, x):
        self.last = self.last + x
        return self.last.sum()


def test_state_that_a_call_replaces_is_measured_in_silence(unsearched, capfd):
    fast = unsearched(Remembers(), torch.ones(MIB // 4))
    assert [each.peak_bytes // MIB for each in fast.report.contenders] == [1, 1]
    assert not capfd.readouterr().err
