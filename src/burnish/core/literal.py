"""An operator that Burnish adds to PyTorch, so that a plan can spell out a constant tensor."""

from collections.abc import Sequence

import torch

LITERAL = "burnish.literal.default"


def _literal(numbers: Sequence[complex], shape: Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the CPU that holds these numbers, row by row."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").view(tuple(shape))


_LIBRARY = torch.library.Library("burnish", "FRAGMENT")
_LIBRARY.define("literal(Scalar[] numbers, int[] shape, *, ScalarType dtype) -> Tensor")
_LIBRARY.impl("literal", _literal, "CompositeExplicitAutograd")
