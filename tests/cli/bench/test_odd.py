import pytest
import torch

from burnish import BurnishError
from burnish.checker.problem import ProblemFile
from burnish.cli.bench import odd

SOURCE = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(colours, channels, window, stride=step, padding=border)
        self.norm = nn.GroupNorm(groups, channels)
        self.bias = nn.Parameter(torch.randn(bias_shape))
        self.linear = nn.Linear(wide, broad)

    def forward(self, x, y):
        x = nn.functional.max_pool2d(self.norm(self.conv(x)) + self.bias, pool)
        return x.sum(axis) / divisor, self.linear(y) + y

batch, colours, channels, groups = 16, 3, 64, 8
window, step, border, pool, axis, divisor = (4, 4), 2, 2, 2, 2, 4
image = (32, 48)
wide = broad = 20
bias_shape = (channels, 1, 1)
get_init_inputs = list
get_inputs = lambda: [torch.rand(batch, colours, *image), torch.rand(batch, wide)]
"""


def test_sizes_become_odd_as_far_as_the_model_allows_and_its_settings_stay(tmp_path):
    (tmp_path / "problem.py").write_text(SOURCE)
    source = ProblemFile(tmp_path / "problem.py")
    sizes = odd.odd_sizes(source)
    assert sizes == {
        "batch": (16, 15),
        "channels": (64, 56),
        "image.0": (32, 31),
        "image.1": (48, 47),
        "wide": (20, 19),
        "broad": (20, 19),
    }
    model, args, _ = odd.load(source, {name: new for name, (_, new) in sizes.items()}, torch.device("cpu"))
    assert [result.shape for result in model(*args)] == [(15, 56, 12), (15, 19)]


def test_a_problem_with_nothing_to_change_is_not_passed_off_as_odd(problem):
    with pytest.raises(BurnishError, match="no even size"):
        odd.odd_sizes(ProblemFile(problem()))
