"""Sums, means, extremes and pools as one thing: a window along each dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from burnish.compiler.rewrite.graph import Term, Value
from burnish.compiler.rewrite.patterns import by_dimension

_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "max": "max", "amin": "min", "min": "min"}


class Window(NamedTuple):
    size: int = 1
    stride: int = 1

    def places(self, extent: int) -> int:
        return (extent - self.size) // self.stride + 1


SINGLE = Window()


@dataclass(frozen=True)
class Pooling:
    """Its result keeps every dimension."""

    kind: str  # "sum", "max" or "min"
    windows: tuple[Window, ...]
    factor: float = 1  # of a sum
    irregular: Value | None = None  # a max pool with padding or gaps, of which `windows` only says where it pools

    @staticmethod
    def of(value: Value) -> Pooling | None:
        """Of the value's one operand."""
        if len(value.operands) != 1 or not value.kind or not value.spec.dtype.is_floating_point:
            return None
        shape, given = value.operands[0].shape, value.arguments
        if not shape or value.operands[0].spec.dtype != value.spec.dtype or "other" in given:
            return None
        if value.kind in _REDUCTIONS:
            dims = reduced_dims(value)
            windows = tuple(Window(n, n) if dim in dims else SINGLE for dim, n in enumerate(shape))
            return _mean(windows) if value.kind == "mean" else Pooling(_REDUCTIONS[value.kind], windows)
        name = value.kind.removesuffix("_with_indices")
        if name in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
            pairs = [divmod(old, new) for old, new in zip(shape, value.shape, strict=True)]
            return None if any(rest for _, rest in pairs) else _mean(tuple(Window(n, n) for n, _ in pairs))
        if name[:-2] not in ("avg_pool", "max_pool"):
            return None
        rank = int(name[-2])
        sizes, strides = (by_dimension(given[key] or given["kernel_size"], rank) for key in ("kernel_size", "stride"))
        windows = (SINGLE,) * (len(shape) - rank) + tuple(map(Window, sizes, strides))
        overhangs = any(by_dimension(given["padding"], rank)) or Pooling("", windows).shape(shape) != value.shape
        if name.startswith("avg"):
            return None if overhangs else Pooling("sum", windows, 1 / (given["divisor_override"] or math.prod(sizes)))
        has_gaps = max(by_dimension(given["dilation"], rank)) > 1
        if overhangs and has_gaps and any(by_dimension(given["padding"], rank)):  # a window may hold only padding
            return None
        return Pooling("max", windows, irregular=value if overhangs or has_gaps else None)

    def shape(self, source: Iterable[int]) -> tuple[int, ...]:
        return tuple(window.places(extent) for window, extent in zip(self.windows, source, strict=True))

    def only(self, dims: Iterable[int], factor: float = 1) -> Pooling:
        kept = set(dims)
        return Pooling(self.kind, tuple(w if dim in kept else SINGLE for dim, w in enumerate(self.windows)), factor)

    def is_even(self, term: Term) -> bool:
        """Whether something that is broadcast against the source is the same all along the pooled dimensions."""
        shape = term.shape if isinstance(term, Value) else ()
        return all(n == 1 or window == SINGLE for n, window in zip(shape[::-1], self.windows[::-1], strict=False))

    def broadcast(self, term: Term) -> Term:
        """The sum of something that is broadcast against the source."""
        if not isinstance(term, Value):
            return term * self.factor * _volume(self.windows)
        term = term.at_rank(len(self.windows))
        varying = self.only(dim for dim, extent in enumerate(term.shape) if extent > 1)
        return varying.applied(term) * (self.factor * (_volume(self.windows) // _volume(varying.windows)))

    def applied(self, x: Value) -> Value:
        if self.irregular:
            return self.irregular.again({self.irregular.operands[0]: x})
        rank, shape = len(x.shape) - 2, self.shape(x.shape)
        pooled = [dim for dim, window in enumerate(self.windows) if window != SINGLE]
        if rank in (2, 3) and self.kind != "min" and min(pooled, default=0) > 1 and any(shape[d] > 1 for d in pooled):
            sizes, strides = zip(*self.windows[2:], strict=True)
            if self.kind == "max":
                return x.then(f"max_pool{rank}d_with_indices.default", sizes, strides)
            return x.then(f"avg_pool{rank}d.default", sizes, strides) * round(self.factor * math.prod(sizes), 15)
        split: list[int] = []
        for dim, ((size, stride), count) in enumerate(zip(self.windows, shape, strict=True)):
            if size != stride and count > 1:
                op = {"sum": "add.Tensor", "max": "maximum.default", "min": "minimum.default"}[self.kind]
                parts = [x.sliced(dim, range(start, start + count * stride, stride)) for start in range(size)]
                x, size = reduce(lambda a, b: a.then(op, b), parts), 1
            x = x.sliced(dim, range(count * size))
            split += [count, size]
        if dims := tuple(dim for dim in range(1, len(split), 2) if split[dim] > 1):
            if all(split[dim - 1] == 1 for dim in dims):
                split, dims = list(x.shape), tuple(dim // 2 for dim in dims)
            op = {"sum": "sum.dim_IntList", "max": "amax.default", "min": "amin.default"}[self.kind]
            x = x.reshaped(split).then(op, dims, True).reshaped(shape)
        return x * self.factor

    def beneath(self, x: Value) -> Iterator[tuple[Pooling, Value, Callable[[Value], Value]]]:
        """The same as a pooling of what `x` is a view or a pooling of, with the way from its result to this one's."""
        if self.irregular:
            return
        shape = self.shape(x.shape)
        if x.unshaped is not x and (windows := _regrouped(self.windows, x.shape, x.unshaped.shape)):
            yield replace(self, windows=windows), x.unshaped, lambda result: result.reshaped(shape)
        if order := _permutation(x):
            windows = tuple(self.windows[order.index(dim)] for dim in range(len(order)))
            yield replace(self, windows=windows), x.operands[0], lambda result: result.permuted(order)
        if merged := self.merged(x):
            yield merged, x.operands[0], lambda result: result.reshaped(shape)

    def merged(self, x: Value) -> Pooling | None:
        """With the pooling that made `x`, if together they take a block of elements, and for a sum each just once."""
        first = Pooling.of(x)
        if not first or first.kind != self.kind or first.irregular or self.irregular:
            return None
        windows = []
        later = _regrouped(self.windows, x.shape, first.shape(x.operands[0].shape))
        for (size, stride), then in zip(first.windows, later, strict=False):
            if then.size > 1 and (stride > size or (stride < size and self.kind == "sum")):
                return None
            windows.append(Window((then.size - 1) * stride + size, stride * then.stride))
        return Pooling(self.kind, tuple(windows), first.factor * self.factor) if windows else None


def reduced_dims(value: Value) -> set[int]:
    rank, dims = len(value.operands[0].shape), value.arguments.get("dim")
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))} if rank else set()


def _volume(windows: Iterable[Window]) -> int:
    return math.prod(window.size for window in windows)


def _mean(windows: tuple[Window, ...]) -> Pooling:
    return Pooling("sum", windows, 1 / _volume(windows))


def _permutation(x: Value) -> list[int]:
    rank = len(x.shape)
    if x.kind == "permute":
        return [dim % rank for dim in x.arguments["dims"]]
    if x.kind not in ("t", "transpose") or rank < 2:
        return []
    a, b = x.arguments.get("dim0", 0) % rank, x.arguments.get("dim1", 1) % rank
    return [{a: b, b: a}.get(dim, dim) for dim in range(rank)]


def _regrouped(windows: tuple[Window, ...], shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[Window, ...]:
    """For another shape of the same elements. Empty if a dimension that is split or joined is pooled only in part."""

    def ends(sizes: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(sizes[:stop]): stop for stop in range(len(sizes) + 1)}

    old, new, result = ends(shape), ends(other), [SINGLE] * len(other)
    for start, stop in pairwise(sorted(old.keys() & new.keys())):
        mine = [(windows[dim], shape[dim]) for dim in range(old[start], old[stop]) if shape[dim] > 1]
        theirs = [dim for dim in range(new[start], new[stop]) if other[dim] > 1]
        if len(mine) == len(theirs) == 1:
            result[theirs[0]] = mine[0][0]
        elif all(window.size == extent for window, extent in mine):
            result[new[start] : new[stop]] = [Window(n, n) for n in other[new[start] : new[stop]]]
        elif any(window != SINGLE for window, _ in mine):
            return ()
    return tuple(result)
