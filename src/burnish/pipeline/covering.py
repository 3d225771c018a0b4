"""Captures a model for ranges of sizes: traces it until every size has a variant, and makes a site of each bucket."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.capture import Exported, Inexpressible, Piece, Pieces, State, export
from burnish.capture.split import Function
from burnish.capture.varying import assumed_by_dynamo, with_sizes_of_tensors
from burnish.core.errors import BurnishError
from burnish.core.plan import Plan, Size, Spec
from burnish.core.sizes import Sizes, Variant, dense_order, dense_strides, evaluate, fits, label, volume
from burnish.core.tree import Flat
from burnish.judge import released
from burnish.pipeline.buckets import Bucket, buckets_of, most_telling, points_of, symbols_at
from burnish.pipeline.capturing import UNDER_DYNAMO, Captured, Site, note_obstacles
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.ranges import Ranges

MOST_VARIANTS = 8
_MOST_PINS = 3  # traces in a row that hold for one value of a size; then all will
_MOST_RACED = 16  # batches of a sample


@dataclass(frozen=True)
class _Visit:
    """One graph, as a call met it."""

    plan: Plan
    variant: Variant
    inputs: tuple[Tensor, ...]
    exported: Exported | None = None


# From sizes, to the graphs of a call at those and to all that had to hold for it to meet just these.
_Observer = Callable[[Sizes], tuple[list[_Visit], list[str]]]


def capture_ranges(example: Example, frozen: bool, ranges: Ranges) -> Captured:
    notes = []
    if frozen and not example.records_gradients:
        try:
            return _covered(Captured(), _Exporter(example, ranges), ranges)
        except Inexpressible as obstacle:
            notes.append(UNDER_DYNAMO.format(obstacle))
    captured = Captured(notes=notes)
    follower = _Follower(example, frozen, ranges, captured)
    try:
        _covered(captured, follower, ranges)
    except Inexpressible as obstacle:
        raise BurnishError(
            f"The model cannot serve these ranges, because {obstacle}. Leave that dimension out of `dynamic`."
        ) from None
    note_obstacles(captured, follower.pieces, follower.failures)
    return captured


def _covered(captured: Captured, observe: _Observer, ranges: Ranges) -> Captured:
    for points in _variants(observe, ranges, captured.notes):
        own = {tuple(sizes.values()) for sizes in points}
        sample = [batch.sizes for batch in ranges.sample if tuple(batch.sizes.values()) in own]
        buckets = buckets_of(points, sample if ranges.sample and not ranges.adjust else None)  # or its parts run
        for bucket in buckets:
            captured.sites |= _sites(bucket, observe, ranges)
        captured.checked += [ranges.batch(bucket.unseen) for bucket in buckets]
    by_volume = sorted(ranges.sample, key=lambda batch: volume(batch.sizes))
    count = min(len(by_volume), _MOST_RACED)
    chosen = [by_volume[(2 * number + 1) * len(by_volume) // (2 * count)] for number in range(count)]
    captured.sampled = [ranges.copy(batch) for batch in chosen]
    return captured


def _variants(observe: _Observer, ranges: Ranges, notes: list[str]) -> list[list[Sizes]]:
    """For each, the points that no earlier one admits. The sizes that the user has shown come first."""
    shown = [batch.sizes for batch in (ranges.example, *ranges.sample)]
    left = [sizes for sizes in points_of(ranges.ranges, shown) if volume(sizes) <= (ranges.most_volume or math.inf)]
    found: list[list[Sizes]] = []
    pins: Counter[str] = Counter()
    cause = "the model takes too many paths"
    while left and len(found) < MOST_VARIANTS:
        is_last = len(found) + 1 == MOST_VARIANTS
        sizes = most_telling(shown if shown and (ranges.sample or is_last) else left)
        try:
            _, conditions = observe(sizes)
        except BurnishError as error:
            if shown or not ranges.sample:
                raise
            cause = f"of this: {error}"  # the ranges are only a guess from the sample
            break
        whole = Variant(symbols_at(ranges.ranges, sizes), " and ".join(dict.fromkeys(conditions)) or "True", "")
        admitted = [each == sizes or whole.admits(each) for each in left]
        points = [each for each, is_in in zip(left, admitted, strict=True) if is_in]
        left = [each for each, is_in in zip(left, admitted, strict=True) if not is_in]
        shown = [each for each in shown if each != sizes and not whole.admits(each)]
        found.append(points)
        for each in ranges.ranges:
            is_pinned = len({point[each.symbol] for point in points}) == 1 and sizes[each.symbol] > 1
            pins[each.name] = pins[each.name] + 1 if is_pinned else 0
            is_hopeless = len({point[each.symbol] for point in left}) > MOST_VARIANTS - len(found)
            if pins[each.name] >= _MOST_PINS and is_hopeless and (shown or not ranges.sample):
                raise Inexpressible(
                    f"its Python needs the very value of {each.name}, as `range`, `math.log` and `torch.linspace` do, "
                    "so each would take a trace of its own"
                )
    if left:
        such = label(ranges.ranges, most_telling(left))
        notes.append(f"Some sizes, such as {such}, will run the original model, because {cause.rstrip('.')}.")
    return found


def _sites(bucket: Bucket, observe: _Observer, ranges: Ranges) -> dict[str, Site]:
    sites: dict[Variant, Site] = {}
    for visit in observe(bucket.typical)[0]:
        if visit.variant not in sites:
            symbols = tuple(replace(each, typical=bucket.typical[each.name]) for each in visit.plan.symbols)
            plan, name = replace(visit.plan, symbols=symbols), label(ranges.ranges, bucket.typical)
            sites[visit.variant] = Site(plan, visit.inputs, 0, visit.exported, visit.variant, name, bucket.share)
        sites[visit.variant].count += 1
    for sizes in bucket.edges:
        for variant, inputs in {visit.variant: visit.inputs for visit in observe(sizes)[0]}.items():
            if variant in sites and sites[variant].plan.symbols:
                sites[variant].elsewhere.append((sizes, inputs))
    return {site.key: site for site in sites.values()}


class _Exporter:
    def __init__(self, example: Example, ranges: Ranges) -> None:
        self._example, self._ranges = example, ranges
        self._traces: list[Exported] = []
        self._held = State(example.model).tensors
        self._arguments: dict[tuple[int, torch.Size], Tensor] = {}  # buckets share them: a decoder's cache is large

    def __call__(self, sizes: Sizes) -> tuple[list[_Visit], list[str]]:
        batch = self._ranges.batch(sizes)
        known = (each for each in self._traces if each.variant and each.variant.admits(sizes))
        exported = next(known, None) or self._export(batch)
        assert exported.variant
        given = enumerate(Flat((batch.args, batch.kwargs)).tensors)
        arguments = [self._arguments.setdefault((at, tensor.shape), tensor) for at, tensor in given]
        tensors = (*arguments, *(self._held[paths[0]] for paths in exported.held))
        visit = _Visit(exported.plan, exported.variant, tuple(map(Tensor.detach, tensors)), exported)
        return [visit], [exported.variant.condition]

    def _export(self, batch: Batch) -> Exported:
        example, symbols = self._example, symbols_at(self._ranges.ranges, batch.sizes)
        results = example.results_of(batch)
        with released(example.device):
            self._traces.append(export(example.model, batch.args, batch.kwargs, results, self._ranges.specs, symbols))
        return self._traces[-1]


class _Follower:
    """Follows the arguments' sizes through Dynamo's graphs, to say the inputs of each in the ranges' symbols.

    What Python makes between graphs is known only by its present sizes. A wrong guess is a miss, at the call.
    """

    def __init__(self, example: Example, frozen: bool, ranges: Ranges, captured: Captured) -> None:
        self.failures: list[str] = []
        self.pieces = Pieces(example.model, frozen, self._recording, partial(released, example.device), True)
        self._example, self._ranges, self._captured = example, ranges, captured

    def __call__(self, sizes: Sizes) -> tuple[list[_Visit], list[str]]:
        example, batch = self._example, self._ranges.batch(sizes)
        with example.failing_on(batch):
            for _ in range(1 + example.is_stateful):  # the first call may only fill a cache
                self._start(batch)
                self.pieces.interceptor.renew()
                example.call(self._model, batch)
        example.restore()
        self._specs.clear()
        return self._visits, self._conditions

    def _model(self, *args: Any, **kwargs: Any) -> Any:
        return self.pieces.interceptor(args, kwargs, self.failures.append)

    def _start(self, batch: Batch) -> None:
        self._sizes, self._visits, self._conditions = batch.sizes, list[_Visit](), list[str]()
        self._specs: dict[int, tuple[Tensor, Spec]] = {}  # by `id`, which the tensor must live to keep
        self._names: dict[int, Size] = {}  # of the sizes that vary, by their present value
        self._learn(Flat((batch.args, batch.kwargs)).tensors, self._ranges.specs)

    def _learn(self, values: Sequence[Any], specs: Sequence[Spec]) -> None:
        for value, spec in zip(values, specs, strict=True):
            if isinstance(value, Tensor):
                self._specs[id(value)] = value, spec
            for size in spec.shape:
                if isinstance(size, str):
                    self._names.setdefault(evaluate(size, self._sizes), size)

    def _recording(self, piece: Piece) -> Function:
        if piece.obstacle:
            self._captured.obstacles.append(piece.obstacle)
            return piece.eager

        def record(*inputs: Any) -> Sequence[Any]:
            if piece.outline in self._captured.untraced:
                return piece.eager(*inputs)
            try:
                plan, variant = self._trace(piece, inputs)
            except Inexpressible as obstacle:
                self._captured.untraced[piece.outline] = str(obstacle)
                return piece.eager(*inputs)
            tensors = tuple(value.detach() for value in inputs if isinstance(value, Tensor))
            self._visits.append(_Visit(plan, variant, tensors))
            self._conditions += [variant.condition, assumed_by_dynamo(piece.examples, variant.inputs)]
            results = piece.eager(*inputs)
            self._learn(results, [plan.specs[name] for name in plan.outputs])
            return results

        return record

    def _trace(self, piece: Piece, inputs: Sequence[Any]) -> tuple[Plan, Variant]:
        for plan, variant in piece.traces.values():
            if variant.admits(self._sizes) and all(map(partial(fits, sizes=self._sizes), inputs, variant.inputs)):
                return plan, variant
        described = with_sizes_of_tensors(piece.examples, list(map(self._described, inputs, piece.examples)))
        return piece.traced(described, symbols_at(self._ranges.ranges, self._sizes))

    def _described(self, value: Any, example: Any) -> Spec | Size:
        if not isinstance(value, Tensor):
            return self._names.get(value, value)
        if id(value) in self._specs and fits(value, spec := self._specs[id(value)][1], self._sizes):
            return spec
        pairs = zip(value.shape, example.shape, strict=True)
        shape = tuple(
            self._names.get(size, size) if isinstance(theirs, torch.SymInt) else size for size, theirs in pairs
        )
        if shape == tuple(value.shape):
            return Spec.of(value)
        if (order := dense_order(value.shape, value.stride())) is None:
            raise Inexpressible("after a graph break it reads a tensor with gaps, whose size varies")
        return replace(Spec.of(value), shape=shape, strides=dense_strides(shape, order))
