"""A truth that is nearly all eager's own values, kept as the few that are not. A cache with one new row is such."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_SPARSE = 16  # elements for each that differs


@dataclass(frozen=True)
class Patch:
    places: Tensor  # among the elements in their logical order
    values: Tensor

    @staticmethod
    def of(truth: Tensor, eager: Tensor) -> Patch | None:
        """None if it would save little."""
        if truth.shape != eager.shape or not truth.is_floating_point():
            return None
        differs = (truth != eager.detach().to(truth.dtype)).flatten()
        if int(differs.count_nonzero()) * _SPARSE > len(differs):
            return None
        places = differs.nonzero()[:, 0]
        return Patch(places, truth.take(places))

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + self.values.nbytes

    def cpu(self) -> Patch:
        return Patch(self.places.cpu(), self.values.cpu())

    def on(self, eager: Tensor) -> Tensor:
        truth = eager.detach().to(self.values.dtype, copy=True, memory_format=torch.contiguous_format)
        truth.view(-1)[self.places.to(eager.device)] = self.values.to(eager.device)
        return truth
