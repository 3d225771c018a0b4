import pytest
import torch
from compiling import TARGETS, check

OF_POSITIONS = {
    "a band": (lambda i, j: (i - j).abs() <= 3, True),
    "blocks": (lambda i, j: (i - 9) // 4 == (j - 30) % 5, True),
    "a clamped square": (lambda i, j: (i.clamp(3, 8) * j - 77).float(), True),
    "the last that fits": (lambda i, j: i - j + (2**31 - 12) > 2**31 - 20, True),
    "one too many": (lambda i, j: i - j + (2**31 - 11) > 5, False),
    "too wide on the way": (lambda i, j: ((i * 2**29 + j) // 2**29).float(), False),
    "a wide bound": (lambda i, j: i - j < 2**32, False),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", OF_POSITIONS)
def test_positions_are_worked_out_in_32_bits_only_if_they_fit(case, target):
    formula, fits = OF_POSITIONS[case]

    def function(x):
        return x * formula(torch.arange(12, device=x.device)[:, None], torch.arange(40, device=x.device))

    (kernel,) = check(function, [torch.randn(12, 40)], target).kernels
    assert target == "cpp" or ("int64" not in kernel.source) == fits
