"""The error budget: how far from the truth each element of a result may lie."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.judge.operators import working
from burnish.judge.rounding import roundoff

# Multiples of the yardstick. The first two rise to the third as the elements that they average over become few.
RMS, _ROW, WORST = 3.0, 6.0, 12.0
_SHORTEST_ROW = 16
_SAMPLES = 2048
_FEWEST_IN_POOL = 32
_MOSTLY_EXACT = 2  # rows for each that is not
_LIKE_SCALE = 4  # binades


@dataclass(frozen=True)
class Excess:
    """How a result breaks the budget."""

    account: str  # empty when single elements are beyond the bound on the worst
    share: float  # of the elements, those that are beyond the bound on the RMS


@dataclass(frozen=True)
class Sample:
    """A few elements of a result, kept for the controls."""

    truth: Tensor
    allowed: Tensor  # infinite where the value is not settled
    eager_error: Tensor


class Budget:
    """For one result, or one slice of it. The yardstick starts as eager's error, and other right results widen it.

    Where right results disagree on whether a value is finite, its yardstick is infinite and anything passes.
    """

    def __init__(self, truth: Tensor, eager: Tensor, one_special_class: bool) -> None:
        self._dtype = eager.dtype.to_real()
        self._one_special_class = one_special_class
        self._truth = self._comparable(truth)
        self._size = self._truth.double().abs().nan_to_num_(0.0, 0.0)
        self._eager_error = self._yardstick = self._error(eager)
        self._unit: Tensor | None = None

    def widen(self, right: Tensor, gain: float) -> None:
        """Takes in a result whose error is `gain` times a right one's."""
        self._yardstick = torch.maximum(self._yardstick, self._error(right).div_(gain))
        self._unit = None

    def ratios(self, result: Tensor) -> Tensor:
        """Each element's error, in yardsticks."""
        return self._error(result).div_(self._units()).nan_to_num_(0.0, math.inf)

    def excess(self, result: Tensor) -> Excess | None:
        ratio = self.ratios(result)
        rows = torch.linalg.vector_norm(ratio, dim=1) / math.sqrt(ratio.shape[1])
        worst, row, rms = torch.stack([ratio.max(), rows.max(), rows.square().mean().sqrt()]).tolist()
        if worst > WORST:
            account = ""
        elif row > _limit(_ROW, ratio.shape[1]):
            account = f"a row has {row:.3g} times the error of a right result"
        elif rms > _limit(RMS, ratio.numel()):
            account = f"it has {rms:.3g} times the RMS error of a right result"
        else:
            return None
        return Excess(account, int((ratio > RMS).sum()) / ratio.numel())

    def squares(self, result: Tensor | None = None) -> tuple[float, float]:
        """The sums of squares of a result's error, by default eager's, and of the truth. Integers have none."""
        if not self._dtype.is_floating_point:
            return 0.0, 0.0
        error = self._eager_error if result is None else self._error(result)
        norms = torch.linalg.vector_norm(error.nan_to_num(0.0, 0.0)), torch.linalg.vector_norm(self._size)
        return float(norms[0].square()), float(norms[1].square())

    def sample(self) -> Sample:
        largest = self._size.argmax().view(1)  # in a sparse result it may be all there is to see
        parts = self._truth, self._units(), self._eager_error
        picks = torch.stack([torch.cat([thinned(part), part.flatten()[largest]]).double() for part in parts]).cpu()
        return Sample(picks[0], picks[1] * WORST, picks[2])

    def _comparable(self, tensor: Tensor) -> Tensor:
        """As rows of the widest type, with what the result's own type cannot hold made infinite."""
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        length = 1
        for size in reversed(tensor.shape):
            length *= size if length < _SHORTEST_ROW else 1
        if not self._dtype.is_floating_point:
            return tensor.long().reshape(-1, length)
        if tensor.dtype != self._dtype and self._dtype.itemsize > 1:
            stored = tensor.to(self._dtype)
            tensor = torch.where(stored.isinf(), stored, tensor)
        return tensor.double().reshape(-1, length)

    def _error(self, result: Tensor) -> Tensor:
        """Infinite where it and the truth disagree about NaN and infinity."""
        result, truth = self._comparable(result), self._truth
        error = (result - truth).double().abs_()
        if error.sum().isfinite():
            return error
        if self._one_special_class:
            agree = ~(result.isfinite() | truth.isfinite())
        else:
            agree = (result == truth) | (result.isnan() & truth.isnan())
        return error.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0)

    def _units(self) -> Tensor:
        """The yardstick, no less than the type's own rounding, and pooled. Integers get neither favour."""
        if not self._dtype.is_floating_point:
            return self._yardstick
        if self._unit is None:
            rounding = 0.5 * roundoff(self._dtype) + roundoff(working(self._dtype))
            own = torch.maximum(self._yardstick, (self._size * rounding).clamp_(min=_smallest(self._dtype)))
            settled = own.nan_to_num(0.0, 0.0)
            by_row = torch.linalg.vector_norm(settled, dim=1, keepdim=True) / math.sqrt(own.shape[1])
            pooled, inexact = _by_scale(settled, self._size), self._yardstick.amax(1).nonzero()[:, 0]
            # The rows that a cache only keeps say nothing of a new one.
            if 0 < len(inexact) * _MOSTLY_EXACT <= len(own):
                pooled[inexact] = _by_scale(settled[inexact], self._size[inexact])
            self._unit = torch.maximum(own, pooled.clamp_(max=by_row))
        return self._unit


def _limit(base: float, count: int) -> float:
    return base + (WORST - base) / math.sqrt(count)


def _smallest(dtype: torch.dtype) -> float:
    """What underflow may cost. Kernels may flush what is denormal in the type that they compute in."""
    return max(torch.finfo(working(dtype)).tiny, torch.finfo(dtype).tiny * roundoff(dtype))


def _by_scale(yardstick: Tensor, size: Tensor) -> Tensor:
    """For each element, the RMS of the yardstick over those that are not much larger."""
    binades = size.view(torch.int64) >> 52
    sampled, order = thinned(binades).sort()
    counts = torch.arange(1, len(order) + 1, device=size.device)
    rms = (thinned(yardstick)[order].square().cumsum(0) / counts).sqrt()
    members = torch.searchsorted(sampled, torch.arange(2048, device=size.device) + _LIKE_SCALE, right=True)
    return rms[members.clamp(min=_FEWEST_IN_POOL).clamp(max=len(order)) - 1][binades]


def thinned(tensor: Tensor) -> Tensor:
    """Some thousand elements, from all over."""
    return tensor.flatten()[:: tensor.numel() // _SAMPLES | 1]
