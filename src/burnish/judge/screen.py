"""A quick look at how far each slice of a result is from eager's, which decides where the truth is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.judge.spans import Span, cut

_MOST_WITH_SPECIALS = 4


def distances(result: Tensor, eager: Tensor, spans: Sequence[Span | None]) -> list[float]:
    """The largest difference over the largest value. 0 only for the same values; infinite if NaN or infinity differ."""
    pairs = [(cut(result, span), cut(eager, span)) for span in spans]
    if not (eager.is_floating_point() and eager.itemsize > 1):
        return [float(not _is_same(*pair)) for pair in pairs]
    extremes = torch.stack([_largest(tensor) for one, other in pairs for tensor in (one - other, other)]).view(-1, 2)
    return [
        _ratio(gap, size) if math.isfinite(gap) else _with_specials(*pair)
        for pair, (gap, size) in zip(pairs, extremes.tolist(), strict=True)
    ]


def suspects(found: Sequence[float], thoroughly: bool) -> list[int]:
    """Every slice that differs, or else the one that differs most and some in which NaN or infinity do."""
    order = sorted((at for at, distance in enumerate(found) if distance), key=lambda at: -found[at])
    return order if thoroughly else order[:1] + [at for at in order[1:_MOST_WITH_SPECIALS] if math.isinf(found[at])]


def _with_specials(result: Tensor, eager: Tensor) -> float:
    gaps = (result - eager).masked_fill_((result == eager) | (result.isnan() & eager.isnan()), 0.0)
    gap, size = torch.stack([_largest(gaps), _largest(eager.nan_to_num(0.0, 0.0, 0.0))]).tolist()
    return _ratio(gap, size) if math.isfinite(gap) else math.inf


def _is_same(result: Tensor, eager: Tensor) -> bool:
    is_narrow_float = eager.is_floating_point()  # an 8-bit one, which has few operators
    return torch.equal(result.float(), eager.float()) if is_narrow_float else torch.equal(result, eager)


def _largest(tensor: Tensor) -> Tensor:
    low, high = tensor.aminmax()
    return torch.maximum(-low, high)


def _ratio(gap: float, size: float) -> float:
    return gap / (gap + size) if gap else 0.0
