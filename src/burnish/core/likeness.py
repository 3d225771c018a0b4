"""What an input's values were like, so that others can be drawn in their place."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.plan import Spec

_SAMPLE = 1 << 20
_GIANT = 1e30  # masks hold such values, which say nothing of the others


@dataclass(frozen=True)
class Likeness:
    mean: float = 0.0
    spread: float = 1.0
    low: float = -1
    high: float = 1
    is_sorted: bool = False  # as offsets are
    is_distinct: bool = False  # as the indices of a scatter are

    @staticmethod
    def of(tensor: Tensor) -> Likeness:
        values = tensor.detach().as_strided(distinct_shape(Spec.of(tensor)), tensor.stride()).flatten()
        values = values[:: len(values) // _SAMPLE | 1].cpu()  # an odd step visits every column
        if values.is_complex():
            values = values.real
        if values.is_floating_point():
            values = values.double()[values.double().abs() < min(_GIANT, torch.finfo(values.dtype).max / 2)]
        else:
            values = values.long()
        if not len(values):
            return Likeness()
        is_whole = not values.is_floating_point()
        may_be_sorted = tensor.ndim == 1 and (is_whole or len(values) > 2)
        is_sorted = may_be_sorted and bool(values[0] < values[-1] and (values.diff() >= 0).all())
        is_distinct = is_whole and 1 < len(values) == len(values.unique())
        spread, mean = torch.std_mean(values.double(), correction=0)
        return Likeness(float(mean), float(spread), values.min().item(), values.max().item(), is_sorted, is_distinct)

    @staticmethod
    def usual(spec: Spec) -> Likeness:
        """Where nothing was recorded. Zero and one are the integers most likely to be valid as indices."""
        return Likeness() if _is_real(spec.dtype) else Likeness(mean=0.5, low=0)

    def expression(self, spec: Spec) -> str:
        """Python that draws the distinct values of such a tensor, on the default device."""
        shape, dtype = distinct_shape(spec), spec.dtype
        if dtype == torch.bool:
            return f"torch.rand({shape}) < {self.mean:.3g}"
        if _is_real(dtype):
            drawn, has = self._reals(shape) + ".sort().values" * self.is_sorted, torch.float32
        else:
            drawn, has = self._integers(shape), torch.int64
        return drawn if dtype == has else f"{drawn}.to({dtype})"

    def draw(self, spec: Spec) -> Tensor:
        """As a problem file would. The expression holds nothing but numbers and a dtype."""
        return laid_out(eval(self.expression(spec), {"torch": torch}), spec)

    def _integers(self, shape: tuple[int, ...]) -> str:
        low, high, count = int(self.low), int(self.high), math.prod(shape)
        if not self.is_sorted or count < 2:
            return self._between(low, high, shape)
        if count == 2:
            return f"torch.tensor([{low}, {high}])"
        # The ends stay: offsets start at 0, and may have to end at a length.
        inner = self._between(low + self.is_distinct, high - self.is_distinct, (count - 2,))
        return f"torch.cat([torch.tensor([{low}, {high}]), {inner}]).sort().values"

    def _between(self, low: int, high: int, shape: tuple[int, ...]) -> str:
        end, count = min(high + 1, torch.iinfo(torch.int64).max), math.prod(shape)
        if not self.is_distinct or end - low < count:
            return f"torch.randint({min(low, end - 1)}, {end}, {shape})"
        choices = min(end - low, max(count, _SAMPLE))
        return (
            f"torch.randperm({choices})[:{count}]" + f".add({low})" * bool(low) + f".view({shape})" * (len(shape) != 1)
        )

    def _reals(self, shape: tuple[int, ...]) -> str:
        if self.low == self.high:
            return f"torch.full({shape}, {float(self.low)!r})"
        # Not `torch.normal`, which ignores the default device.
        scale = "" if round(self.spread, 1) == 1 else f".mul({self.spread:.3g})"
        shift = "" if abs(self.mean) < self.spread / 20 else f".add({self.mean:.3g})"
        limits = "" if self.low < 0 else f".clamp({self.low:.3g}, {self.high:.7g})"
        return f"torch.randn({shape}){scale}{shift}{limits}"


def distinct_shape(spec: Spec) -> tuple[int, ...]:
    """Without the repeats of a broadcast."""
    return tuple(size if stride else min(size, 1) for size, stride in zip(*_numbers(spec), strict=True))


def laid_out(values: Tensor, spec: Spec) -> Tensor:
    """The tensor that has these distinct values."""
    shape, strides = _numbers(spec)
    memory = torch.empty_strided(values.shape, strides, dtype=spec.dtype, device=spec.device)
    return memory.copy_(values).as_strided(shape, strides)


def _numbers(spec: Spec) -> tuple[list[int], list[int]]:
    return list(map(int, spec.shape)), list(map(int, spec.strides))


def _is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
