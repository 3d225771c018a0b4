"""Finds the padding in an example, and the share of the work that goes to it.

Names say nothing here. An argument is a padding mask if it marks one end of its rows, and if the other arguments can
hold anything at the marked positions without a change to the results elsewhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from burnish.capture import State
from burnish.core.errors import BurnishError, is_out_of_memory
from burnish.core.roofline import work
from burnish.core.tree import Flat, builder
from burnish.pipeline.capturing import Captured, capture
from burnish.pipeline.example import Example


@dataclass(frozen=True)
class Padding:
    argument: str  # the mask
    positions: int
    padded: int
    flops_share: float | None  # what running each row at its own length would save; None if that cannot be told
    skip_padding: str | None = None  # what that option takes for this mask, if it can skip this padding


def find_padding(example: Example, captured: Captured) -> Padding | None:
    """Inside `example.borrowed`."""
    arguments = Flat((example.args, example.kwargs))
    for mask in () if arguments.tree.opaque else arguments.tensors:
        for is_padding in _readings(mask):
            suspect = _Suspect(example, arguments, mask, is_padding)
            if suspect.is_ignored():
                share = suspect.flops_share(captured)
                return Padding(
                    suspect.name, mask.numel(), int(is_padding.sum()), share, suspect.option if share else None
                )
    return None


def _readings(mask: Tensor) -> Iterator[Tensor]:
    """The positions that it would mark as padding. That may be either of its values, but is more often the lower."""
    if mask.ndim == 2 and not mask.is_complex() and len(values := mask.unique()) == 2:
        for is_padding in (mask == value for value in values):
            steps = is_padding.int().diff()
            if (steps >= 0).all() or (steps <= 0).all():
                yield is_padding


@dataclass(frozen=True)
class _Suspect:
    example: Example
    arguments: Flat
    mask: Tensor
    is_padding: Tensor

    @property
    def name(self) -> str:
        named = {f"argument {position}": value for position, value in enumerate(self.example.args)}
        return State(named | self.example.kwargs).paths.get(id(self.mask), "an argument")

    @property
    def option(self) -> str | None:
        """Only the padding at the end of a row is skipped, by a mask that is zero on one side."""
        arguments = [*enumerate(self.example.args), *self.example.kwargs.items()]
        key = next((key for key, value in arguments if value is self.mask), None)
        if key is None or self.mask.all() or (self.is_padding.int().diff() < 0).any():
            return None
        return f"~{key}" if self.mask[self.is_padding].any() else str(key)

    def is_ignored(self) -> bool:
        tensors = self.arguments.tensors
        disturbed = [tensor if tensor is self.mask else self._disturbed(tensor) for tensor in tensors]
        if all(map(torch.equal, tensors, disturbed)):
            return False
        try:
            pairs = zip(self._results(tensors), self._results(disturbed), strict=True)
            return all(_is_same(before, after) for before, after in pairs)
        except Exception as error:  # what the model cannot take there, it does not ignore
            if is_out_of_memory(error):
                raise
            return False

    def flops_share(self, captured: Captured) -> float | None:
        """Layers are linear in the length and attention is quadratic, so three lengths give the work at all."""
        lengths, whole = (~self.is_padding).sum(1).tolist(), self.mask.size(1)
        flops = {whole: _flops(captured)}
        try:
            for length in {max(whole // 3, 1), max(2 * whole // 3, 1)}:
                trimmed = self._rebuilt([self._trimmed(tensor, length) for tensor in self.arguments.tensors])
                with (shorter := Example(self.example.model, *trimmed)).borrowed():
                    flops[length] = _flops(capture(shorter, frozen=True))
        except BurnishError:  # it takes one length only
            return None
        curve = numpy.polynomial.Polynomial.fit(list(flops), list(flops.values()), len(flops) - 1)
        return max(0.0, float(1 - curve(numpy.array(lengths)).mean() / flops[whole])) if flops[whole] else None

    def _rebuilt(self, tensors: Sequence[Tensor]) -> tuple[tuple[object, ...], dict[str, object]]:
        return builder(self.arguments.tree, self.arguments.classes)(tensors)

    def _results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Without their own padded positions."""
        args, kwargs = self._rebuilt([tensor.clone() for tensor in tensors])
        with torch.random.fork_rng([self.example.device.index] * (self.example.device.kind == "cuda")):
            results = [result.clone() for result in Flat(self.example.model(*args, **kwargs)).tensors]
        self.example.restore()
        for result in results:
            for rows in self._by_position(result):
                rows[self.is_padding.to(rows.device)] = 0
        return results

    def _by_position(self, tensor: Tensor) -> list[Tensor]:
        """A view whose leading dimensions are the mask's, if there is one. The sequence may come before the batch."""
        views = [tensor, tensor.transpose(0, 1)] if tensor.ndim >= 2 else []
        return [view for view in views if view.shape[:2] == self.mask.shape][:1]

    def _disturbed(self, tensor: Tensor) -> Tensor:
        """The padded positions get the values of real ones, which the model is known to take."""
        tensor = tensor.clone()
        for rows in self._by_position(tensor):
            is_padding = self.is_padding.to(rows.device)
            real = rows[~is_padding]
            rows[is_padding] = real[torch.arange(int(is_padding.sum()), device=rows.device) % len(real)]
        return tensor

    def _trimmed(self, tensor: Tensor, length: int) -> Tensor:
        if not self._by_position(tensor):
            return tensor
        return tensor.narrow(int(tensor.shape[:2] == self.mask.shape), 0, length).contiguous()


def _is_same(before: Tensor, after: Tensor) -> bool:
    if not before.is_floating_point() or not before.numel():
        return torch.equal(before, after)
    # A routed layer may sum in another order when its other tokens change.
    noise = torch.finfo(before.dtype).eps ** 0.5 / 8 * before.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(before, after, rtol=0, atol=noise, equal_nan=True)


def _flops(captured: Captured) -> int:
    return sum(site.count * work(site.plan).flops for site in captured.sites.values())
