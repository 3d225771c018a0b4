"""A truth that is nearly all eager's own values, kept as the few that are not. A cache with one new row is such."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from burnish.judge.spans import Span, cut

_SPARSE = 16  # elements for each that differs


@dataclass(frozen=True)
class Patch:
    places: Tensor  # a row of coordinates for each value
    values: Tensor

    @staticmethod
    def of(truth: Tensor, eager: Tensor) -> Patch | None:
        """None if it would save little."""
        if truth.shape != eager.shape or not (truth.ndim and truth.is_floating_point()) or eager.itemsize == 1:
            return None
        differs = truth != eager
        return Patch(differs.nonzero(), truth[differs]) if differs.count_nonzero() * _SPARSE <= truth.numel() else None

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + self.values.nbytes

    def cpu(self) -> Patch:
        return Patch(self.places.cpu(), self.values.cpu())

    def on(self, eager: Tensor, span: Span | None) -> Tensor:
        """That slice of the truth."""
        truth = cut(eager.detach(), span).to(self.values.dtype, copy=True)
        places, values = self.places.to(truth.device), self.values.to(truth.device)
        if span:
            is_inside = (span.start <= places[:, span.dim]) & (places[:, span.dim] < span.stop)
            places, values = places[is_inside], values[is_inside]
            places[:, span.dim] -= span.start
        return truth.index_put_(places.unbind(1), values)
