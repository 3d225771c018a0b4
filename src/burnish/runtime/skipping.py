"""Skips padded tokens: rows of like length run together, cut to the longest of them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.sizes import dense_strides, spec_at
from burnish.core.tree import Flat, builder
from burnish.runtime.guards import Contract, size_reader
from burnish.runtime.memory import conform
from burnish.runtime.optimized import Engine, Miss
from burnish.runtime.recipe import ResultAxes, Skipping

_MOST_LENGTHS = 16  # that a call's rows are rounded up to. Few keep the choice quick, and let CUDA graphs be met again.


class SkippingEngine:
    """Around an engine that serves the contract's ranges, down to a batch of one."""

    def __init__(self, inner: Engine, contract: Contract, skipping: Skipping) -> None:
        self.inner, self._skipping, self._specs = inner, skipping, contract.specs
        self.needs_gradients: Callable[[], bool] = inner.needs_gradients
        self._sizes_of = size_reader(contract)
        ranges = {each.size: each for each in contract.ranges}
        self._batch, self._length = (ranges[str(size)] for size in self._specs[skipping.mask].shape)

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        mask = tensors[self._skipping.mask]
        ends, arguments = ends_of(mask, self._skipping.marks_padding), Flat((args, kwargs))
        rebuild, wholes = builder(arguments.tree, arguments.classes), dict[int, Tensor]()
        groups = grouped(ends.tolist(), self.lengths(mask.size(1)), self._skipping.call_tokens)
        # All before the first group runs, since a copy to a card waits for its work.
        for index, length in [(torch.tensor(rows, device=mask.device), length) for rows, length in groups]:
            parts = self._cut(tensors, index, length)
            args, kwargs = rebuild(parts)
            results = Flat(self.inner(parts, args, kwargs, miss))
            firsts = {id(part): at for at, part in reversed(list(enumerate(results.tensors)))}
            for at in firsts.values():
                part, axes = results.tensors[at], self._skipping.results[at]
                if at not in wholes:
                    wholes[at] = _blank(part, axes, *mask.shape)
                wholes[at][tuple(map(slice, _reach(part, axes)))].index_copy_(axes.batch, index.to(part.device), part)
        for at, whole in wholes.items():
            for is_padding in padding_in(whole, self._skipping.results[at], ends):
                whole.masked_fill_(is_padding, 0)
        return builder(results.tree, results.classes)([wholes[firsts[id(part)]] for part in results.tensors])

    def refresh(self) -> None:
        self.inner.refresh()

    def lengths(self, longest: int) -> list[int]:
        """Those that the rows of a batch so long may be cut to."""
        unit = math.lcm(8, self._length.step)
        step = unit * -(-longest // (unit * _MOST_LENGTHS))
        return [*(length for length in range(step, longest, step) if length >= self._length.low), longest]

    def _cut(self, tensors: Sequence[Tensor], rows: Tensor, length: int) -> list[Tensor]:
        sizes = {**self._sizes_of(tensors), self._batch.symbol: len(rows)}
        sizes[self._length.symbol] = length // self._length.step
        parts = []
        for tensor, spec in zip(tensors, self._specs, strict=True):
            wanted: Any = spec_at(spec, sizes)
            for dim in (dim for dim, size in enumerate(spec.shape) if size == self._length.size):
                tensor = tensor.narrow(dim, 0, length)
            for dim in (dim for dim, size in enumerate(spec.shape) if size == self._batch.size):
                tensor = tensor.index_select(dim, rows.to(tensor.device))
            parts.append(conform(tensor, wanted.shape, wanted.strides, wanted.dtype))
        return parts


def unskipped(engine: Engine) -> Engine:
    """The one that holds the plans, and computes what the model does on whole batches."""
    return engine.inner if isinstance(engine, SkippingEngine) else engine


def ends_of(mask: Tensor, marks_padding: bool) -> Tensor:
    """Where each row's last real token ends. A row with none is kept whole, since its results come from its padding."""
    is_real, length = mask == 0 if marks_padding else mask != 0, mask.size(1)
    ends = (is_real * torch.arange(1, length + 1, device=mask.device)).amax(1)
    return ends.masked_fill(ends == 0, length)


def padding_in(result: Tensor, axes: ResultAxes, ends: Tensor) -> list[Tensor]:
    """For each of its dimensions of the length, a mask that broadcasts over it."""

    def along(values: Tensor, dim: int) -> Tensor:
        return values.to(result.device).view([-1 if each == dim else 1 for each in range(result.ndim)])

    places = [along(torch.arange(result.size(dim), device=result.device), dim) for dim in axes.lengths]
    return [place >= along(ends, axes.batch) for place in places]


def grouped(ends: Sequence[int], lengths: Sequence[int], call_tokens: float) -> list[tuple[list[int], int]]:
    """The rows and the length of each call, so that their tokens, and `call_tokens` for each, are fewest in all."""
    rounded = [lengths[bisect_left(lengths, end)] for end in ends]
    counts = sorted(Counter(rounded).items())
    best: list[tuple[float, list[int]]] = [(0.0, [])]  # for the first so many lengths: the cost, and where calls end
    for stop, (length, _) in enumerate(counts, 1):
        ways, rows = [], 0
        for start in reversed(range(stop)):
            rows += counts[start][1]
            ways.append((best[start][0] + call_tokens + rows * length, [*best[start][1], length]))
        best.append(min(ways))
    cuts = best[-1][1]
    return [
        ([row for row, length in enumerate(rounded) if cuts[bisect_left(cuts, length)] == cut], cut) for cut in cuts
    ]


def _blank(part: Tensor, axes: ResultAxes, rows: int, length: int) -> Tensor:
    shape = [rows if dim == axes.batch else length if dim in axes.lengths else n for dim, n in enumerate(part.shape)]
    return part.new_empty_strided(shape, dense_strides(shape, axes.order))


def _reach(part: Tensor, axes: ResultAxes) -> list[int | None]:
    return [None if dim == axes.batch else size for dim, size in enumerate(part.shape)]
