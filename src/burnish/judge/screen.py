"""A quick look at how far a result is from eager's, which decides where the truth is needed. It rejects nothing.

The budget goes by each element's scale, so this does too: it takes the largest difference in each binade of eager's
values. What is nowhere much farther from eager's than a result that has passed needs no truth of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.judge.budget import thinned
from burnish.judge.spans import Span, cut, cuts_along

_FARTHER = 2.5  # times the differences that have passed
_CHUNKS = 8
_OUTLIER = 16  # a chunk that differs so many times more than the median one has a choice that fell otherwise
_RARE = 64  # binades at either end that hold only one in so many elements are too sparse to stand alone
_LANES = 256  # on a GPU, so that neighbouring threads update different maxima
_PIECE = 1 << 25
_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


class Envelope:
    """For each binade, the difference from eager that results which have passed vouch for."""

    def __init__(self) -> None:
        self._allowed: Tensor = torch.zeros((), dtype=torch.float64, device="cpu")

    def learn(self, gaps: Tensor, eager: Tensor) -> None:
        sample = thinned(eager)
        if eager.dtype not in _BITS or not len(ordinary := sample[sample.isfinite() & (sample != 0)]):
            return
        binades, limits = _binades(ordinary).sort().values.tolist(), torch.finfo(eager.dtype)
        low, high = binades[len(binades) // _RARE], binades[-1 - len(binades) // _RARE]
        every = torch.arange(_binade_count(eager.dtype), dtype=torch.float64, device="cpu")
        reached = gaps.nan_to_num(posinf=0.0).expand(-1, len(every)).cummax(1).values[:, every.long().clamp(min=low)]
        ulps = (every.clamp(min=1) - 1 + math.log2(limits.tiny)).exp2() * limits.eps
        most = _OUTLIER * reached.median(0).values.clamp(min=ulps)
        allowed = (_FARTHER * reached.amax(0).clamp(max=most)).clamp(min=ulps)
        allowed[high:] = allowed[high:].clamp(min=allowed[high] * (every[high:] - high).exp2())
        self._allowed = torch.maximum(allowed, self._allowed).clamp(max=limits.max)

    def excess(self, gaps: Tensor) -> float:
        """Above 1 when the truth is needed."""
        return float((gaps / self._allowed).nan_to_num(0.0, math.inf).max())


class Screen:
    """For whole results, call after call."""

    def __init__(self) -> None:
        self._envelopes: dict[str, Envelope] = {}

    def learn(self, results: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> None:
        """From results that have passed."""
        for name, theirs in eager.items():
            self._envelopes.setdefault(name, Envelope()).learn(_whole_gaps(results[name], theirs), theirs.detach())

    def lets_through(self, results: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> bool:
        return all(
            self._envelopes.get(name, Envelope()).excess(_whole_gaps(results[name], theirs)) <= 1
            for name, theirs in eager.items()
        )


def gaps(result: Tensor, eager: Tensor, spans: Sequence[Span | None]) -> list[Tensor]:
    """For each slice, the largest differences by chunk and binade. Infinite where NaN, infinity or integers differ."""
    result, eager = result.detach(), eager.detach()
    pairs = [(cut(result, span), cut(eager, span)) for span in spans]
    if eager.dtype not in _BITS or torch.equal(result, eager):
        is_same = eager.dtype in _BITS or is_same_as(result, eager)
        found = [0.0 if is_same or is_same_as(*pair) else math.inf for pair in pairs]
        return list(torch.tensor(found, dtype=torch.float64, device="cpu").view(-1, 1, 1))
    quick = torch.stack([_largest(ours - theirs, theirs) for ours, theirs in pairs]).cpu().double()
    for part, (ours, theirs) in zip(quick, pairs, strict=True):
        if not part.isfinite().all():
            part.copy_(_largest((ours - theirs).masked_fill_(_agree(ours, theirs), 0), theirs))
    return list(quick)


def is_same_as(result: Tensor, eager: Tensor) -> bool:
    if eager.is_floating_point() and eager.itemsize == 1:  # 8-bit floats have few operators
        result, eager = result.float(), eager.float()
    return torch.equal(result, eager) or (result.shape == eager.shape and bool(_agree(result, eager).all()))


def _agree(result: Tensor, eager: Tensor) -> Tensor:
    return (result == eager) | (result.isnan() & eager.isnan())


def _whole_gaps(result: Tensor, eager: Tensor) -> Tensor:
    if eager.numel() <= _PIECE:
        return gaps(result, eager, [None])[0]
    dim = max(range(eager.ndim), key=lambda at: (eager.shape[at] >= 64, -at))
    return torch.cat(gaps(result, eager, cuts_along(dim, eager.size(dim), math.ceil(eager.numel() / _PIECE))))


def _largest(differences: Tensor, eager: Tensor) -> Tensor:
    lanes = _LANES if eager.is_cuda and eager.numel() > _CHUNKS * _LANES**2 else 1

    def grouped(tensor: Tensor) -> Tensor:
        missing = -tensor.numel() % (_CHUNKS * lanes)
        return (F.pad(tensor.flatten(), (0, missing)) if missing else tensor).reshape(_CHUNKS, -1, lanes)

    sizes = differences.to(torch.promote_types(eager.dtype, torch.float32)).abs_().nan_to_num_(math.inf, math.inf)
    found = sizes.new_zeros(_CHUNKS, _binade_count(eager.dtype), lanes)
    return found.scatter_reduce_(1, grouped(_binades(eager)), grouped(sizes), "amax").amax(2)


def _binades(tensor: Tensor) -> Tensor:
    """The exponent's bits."""
    shifted = tensor.view(_BITS[tensor.dtype]) >> -round(math.log2(torch.finfo(tensor.dtype).eps))
    return shifted.bitwise_and_(_binade_count(tensor.dtype) - 1).long()


def _binade_count(dtype: torch.dtype) -> int:
    return 2 * round(math.log2(torch.finfo(dtype).max))
