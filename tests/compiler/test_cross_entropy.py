"""Cross-entropy reads its logits once in each pass."""

import pytest
import torch
from compiling import TARGETS, check, traced

from burnish.compiler.training.one_hot import with_one_hot_sums_known
from burnish.core.device import Device
from burnish.core.plan import op_names
from burnish.runtime import Executable


def statistics(x):
    peak = x.amax(1, keepdim=True)
    return peak, (x - peak).exp().sum(1, keepdim=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_rows_peak_and_sum_take_one_pass_and_keep_their_special_values(target):
    x = torch.randn(140, 17000) + 1e4
    x[0], x[1, :9000], x[2, 5], x[3, 16999] = -torch.inf, -torch.inf, torch.inf, torch.nan
    assert check(statistics, [x], target).kernels[0].name.startswith("softmax")


@pytest.mark.parametrize(
    ("marks", "factors", "filling", "dim", "is_known"),
    [
        (1, 1, 0, 1, True),
        (1, 1, 0, -1, True),
        (2, 1, 0, 1, False),
        (1, 9, 0, 1, False),
        (1, 1, 1, 1, False),
        (1, 1, 0, 0, False),
    ],
)
def test_the_sum_of_a_row_with_one_element_is_that_element(marks, factors, filling, dim, is_known):
    def summed(index, factor):
        return (torch.full((5, 9), filling, dtype=factor.dtype).scatter(1, index, -2.0) * factor).sum(dim, keepdim=True)

    tensors = torch.randint(9, (5, marks)), torch.randn(5, factors)
    plan = with_one_hot_sums_known(traced(summed, tensors, "cpp"))
    assert ("sum" not in op_names(plan)) == is_known
    torch.testing.assert_close(Executable(plan, Device.of("cpu"))(*tensors)[0], summed(*tensors))


def test_a_sum_of_integers_stays():
    def counted(index, counts):
        return (torch.full((5, 9), 0).scatter(1, index, 1.0) * counts).sum(1, keepdim=True)

    assert "sum" in op_names(with_one_hot_sums_known(traced(counted, [*torch.randint(9, (2, 5, 1))], "cpp")))
