"""Reads `skip_padding=`, makes sure that the model allows it, and fits it to each contender."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.sizes import dense_order, volume
from burnish.core.tree import Flat, builder
from burnish.engines.dynamo import EagerEngine
from burnish.judge import check_callables, interleave
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.ranges import Dynamic, Ranges, named_tensors
from burnish.runtime.guards import Contract
from burnish.runtime.recipe import ResultAxes, Skipping
from burnish.runtime.skipping import SkippingEngine, ends_of, padding_in

_SHORTEST = 8  # of the lengths that are served when `dynamic` does not say
_LEAST_SHARE = 0.25  # of a row that is real, in the batches that stand for an example with no padding


class Unpadding:
    """`ranges` are the user's, down to a batch of one. Call `examine` before all else."""

    skipping: Skipping

    def __init__(self, name: str | int, dynamic: Dynamic | None, example: Example) -> None:
        self._example, self._marks_padding = example, str(name).startswith("~")
        self._name = name = str(name).removeprefix("~")
        tensors = Flat((example.args, example.kwargs)).tensors
        self._at, *others = named_tensors(name, example, "skip_padding")
        if others or (mask := tensors[self._at]).ndim != 2:
            raise BurnishError(f"`skip_padding` names {name}, which must be one mask of shape (batch, length).")
        rows, length = mask.shape
        if dynamic is None:
            pattern = f"batch=1..{rows}, length={min(_SHORTEST, -(-length // 2))}..{length}"
            ranges = Ranges.of(pattern, example, like=self._at)
        else:
            ranges = Ranges.of(dynamic, example)
        by_size = {each.size: each for each in ranges.ranges}
        batch, along = (by_size.get(str(size)) for size in ranges.specs[self._at].shape)
        if not batch or not along or batch is along or batch.step > 1 or along.low == along.high:
            raise BurnishError(
                f"To skip padding, `dynamic` must let both dimensions of {name} vary, each by a name of its own, and "
                "the batch with no step."
            )
        shortest = min(along.low, _SHORTEST) if ranges.sample else along.low  # a batch is as long as its longest row
        self._batch, self._length = replace(batch, low=1), replace(along, low=shortest)
        shares = (ends_of(mask, self._marks_padding) / length).tolist()
        self._shares = shares if min(shares) < 1 else [1.0, _LEAST_SHARE, 0.75, 0.5]
        widened = tuple({batch: self._batch, along: self._length}.get(each, each) for each in ranges.ranges)
        self.ranges = replace(ranges, ranges=widened, adjust=lambda made: self._padded(made, self._shares))

    def examine(self, contract: Contract) -> None:
        """Raises unless the model's rows are apart, and their real positions know nothing of the padded ones."""
        example, longest = self._example, self._length.high
        small, large = self._batch_of(1, self._length.low), self._batch_of(4, longest)
        specs = [[node.spec for node in example.results_of(each).walk() if node.spec] for each in (small, large)]
        shapes = [Flat((each.args, each.kwargs)).tensors[self._at].shape for each in (small, large)]
        results = tuple(self._axes(*pair, *zip(*shapes, strict=True)) for pair in zip(*specs, strict=True))
        self.skipping = Skipping(self._at, self._marks_padding, results)

        engine = SkippingEngine(EagerEngine(example.model), contract, self.skipping)
        # The first row ends just where it is cut, or a layer that reads its neighbours would still find the padding.
        ragged = self._padded(large, (engine.lengths(longest)[0] / longest, 1, 0))

        def skipped(*args: Any, **kwargs: Any) -> Any:
            return engine(Flat((args, kwargs)).tensors, args, kwargs, lambda reason: None)

        name = "skipping"
        verdict = check_callables(self.reference, {name: skipped}, ragged.args, ragged.kwargs, own_inputs_only=[name])
        example.restore()
        if not verdict[name].passed:
            marked, other = ("real tokens", "") if self._marks_padding else ("padding", "~")
            raise BurnishError(
                f"Padding cannot be skipped: with rows cut to their lengths by {self._name}, the model computes "
                f"something else. {verdict[name].reason} Its rows must be independent, and real positions must ignore "
                f"the padded ones. If that mask is nonzero at the {marked}, write {other}{self._name}."
            )

    @property
    def reference(self) -> Callable[..., Any]:
        """The model on whole batches, with zeros where its results are padding."""

        def call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            ends = ends_of(Flat((args, kwargs)).tensors[self._at], self._marks_padding)
            results = Flat(model(*args, **kwargs))
            pairs = zip(results.tensors, self.skipping.results, strict=True)
            zeroed = {id(result): _zeroed(result, axes, ends) for result, axes in pairs}
            return builder(results.tree, results.classes)([zeroed[id(result)] for result in results.tensors])

        return MethodType(call, self._example.reference)

    def fitted(self, call: Callable[..., Any], batches: Sequence[Batch]) -> Skipping:
        """With what one more call costs this contender, which is warm at these batches."""
        example, extremes = self._example, [pick(batches, key=lambda each: volume(each.sizes)) for pick in (min, max)]
        calls = {str(at): partial(example.call, call, batch) for at, batch in enumerate(extremes)}
        least, most = (timing.seconds for timing in interleave(calls, example.device, 0.0).values())
        few, many = (Flat((batch.args, batch.kwargs)).tensors[self._at].numel() for batch in extremes)
        never = float(self._batch.high * self._length.high)
        tokens = least * (many - few) / (most - least) - few if most > least and many > few else never
        return replace(self.skipping, call_tokens=max(tokens, 0.0))

    def _batch_of(self, rows: int, length: int) -> Batch:
        sizes = {self._batch.symbol: min(rows, self._batch.high), self._length.symbol: length // self._length.step}
        return self.ranges.batch({**self.ranges.example.sizes, **sizes})

    def _axes(self, small: Any, large: Any, rows: tuple[int, ...], lengths: tuple[int, ...]) -> ResultAxes:
        columns = list(zip(small.shape, large.shape, strict=True))
        batch = [dim for dim, column in enumerate(columns) if column == rows]
        along = tuple(dim for dim, column in enumerate(columns) if column == lengths and dim not in batch[:1])
        if not batch or any(a != b for dim, (a, b) in enumerate(columns) if dim not in (batch[0], *along)):
            raise BurnishError(
                f"Padding cannot be skipped: for {rows[1]} rows of length {lengths[1]} the model returns a tensor of "
                f"shape {large.shape}. Each result needs a dimension for the rows, and others that are fixed or the "
                "length."
            )
        return ResultAxes(batch[0], along, dense_order(large.shape, large.strides) or tuple(range(len(columns))))

    def _padded(self, batch: Batch, shares: Sequence[float]) -> Batch:
        """With a mask whose rows have these shares of real tokens in turn, and one at the least."""
        arguments = Flat((batch.args, batch.kwargs))
        tensors, known = list(arguments.tensors), Flat((self._example.args, self._example.kwargs)).tensors[self._at]
        rows, length = (mask := tensors[self._at]).shape
        ends = torch.tensor([max(1, round(length * shares[row % len(shares)])) for row in range(rows)])
        marks = known[known != 0]
        mark = marks[0] if len(marks) else known.new_ones(()) if not self._marks_padding else _hiding(known)
        is_marked = ((torch.arange(length) < ends[:, None]) != self._marks_padding).to(mask.device)
        tensors[self._at] = torch.zeros_like(mask).masked_fill_(is_marked, mark)
        args, kwargs = builder(arguments.tree, arguments.classes)(tensors)
        return replace(batch, args=args, kwargs=kwargs)


def _hiding(mask: Tensor) -> Tensor:
    """A float mask that is zero at real tokens is added to the scores."""
    return mask.new_full((), -torch.inf if mask.is_floating_point() else 1)


def _zeroed(result: Tensor, axes: ResultAxes, ends: Tensor) -> Tensor:
    for is_padding in padding_in(result, axes, ends):
        result = result.masked_fill(is_padding, 0)
    back = [axes.order.index(dim) for dim in range(result.ndim)]
    return result.permute(axes.order).clone(memory_format=torch.contiguous_format).permute(back)
