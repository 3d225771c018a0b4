"""A quick look at a result, to tell whether the truth is worth computing."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from burnish.judge.slices import cuts_along

_FARTHER = 2.5  # times the distance of a result that passed
_CHUNK = 1 << 27


class Screen:
    """Lets a result through that is about as near to eager's as one that has passed. It rejects nothing."""

    def __init__(self) -> None:
        self._passed: dict[str, tuple[float, float]] = {}

    def learn(self, results: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> None:
        for name in eager:
            rms, worst = _distance(results[name], eager[name])
            if math.isfinite(rms + worst):
                self._passed[name] = rms, worst

    def lets_through(self, results: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> bool:
        return all(
            now <= _FARTHER * before
            for name in eager
            for now, before in zip(_distance(results[name], eager[name]), self._passed.get(name, (0, 0)), strict=True)
        )


def _distance(result: Tensor, eager: Tensor) -> tuple[float, float]:
    """The RMS difference and the largest, over eager's RMS. Integers are either equal or infinitely far apart."""
    result, eager = result.detach(), eager.detach()
    if torch.equal(result, eager):
        return 0.0, 0.0
    if not eager.is_floating_point():
        return math.inf, math.inf
    result, eager = torch.atleast_1d(result, eager)
    dim = next((dim for dim, size in enumerate(eager.shape) if size >= 64), 0)
    wide = torch.float64 if eager.dtype == torch.float64 else torch.float32
    norms = []
    for span in cuts_along(dim, eager.size(dim), math.ceil(eager.numel() / _CHUNK)):
        ours, theirs = span.of(result).to(wide), span.of(eager).to(wide)
        difference = ours - theirs
        norms.append(torch.stack([difference.norm(), difference.norm(math.inf), theirs.norm()]))
    errors, peaks, sizes = torch.stack(norms).double().unbind(1)
    error, peak, size = torch.stack([errors.norm(), peaks.max(), sizes.norm()]).tolist()
    return (error / size, peak * math.sqrt(eager.numel()) / size) if 0 < size < math.inf else (math.inf, math.inf)
