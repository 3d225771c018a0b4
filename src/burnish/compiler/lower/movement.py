"""Operators that only choose where an element comes from: views, joins, padding and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from burnish.compiler.ir.index import Index, flatten, product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import (
    EVERYWHERE,
    FLOAT,
    INT,
    LONG,
    Load,
    Lookup,
    Mask,
    Value,
    cast,
    masked,
    narrow,
    padded,
    where,
)
from burnish.compiler.ir.values import position as as_value
from burnish.compiler.lower.site import ONE, ZERO, Point, Rules, Shape, Site, Tensor, replaced, require

RULES = Rules()
MOST_JOINED = 16  # each element of a `cat` tests every part
MOST_STORED = 64  # by one kernel, which takes an argument for each


@RULES.lowers("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach")
def reshape(site: Site, x: Tensor, *_: Any) -> Tensor:
    require(x.dtype == site.dtype)
    return x.reshaped(site.shape)


@RULES.lowers("expand")
def expand(site: Site, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.reindexed(site.shape, lambda at: at)


@RULES.lowers("prims.broadcast_in_dim")
def broadcast_in_dim(site: Site, x: Tensor, _: Any, dims: Sequence[int]) -> Tensor:
    return x.reindexed(site.shape, lambda at: [at[dim] for dim in dims])


@RULES.lowers("permute")
def permute(site: Site, x: Tensor, order: Sequence[int]) -> Tensor:
    sources = [x.dim(dim) for dim in order]
    return x.reindexed(site.shape, lambda at: [at[sources.index(dim)] for dim in range(x.rank)])


@RULES.lowers("transpose", "t")
def transpose(site: Site, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    swap = {x.dim(a): b, x.dim(b): a}
    return permute(site, x, [swap.get(dim, dim) for dim in range(x.rank)])


def _start(start: Index | int | None, extent: Index) -> Index:
    """Where a slice begins. Clamping at the far end would leave it empty, and empty tensors are never lowered."""
    start = Index.of(start or 0)
    if start.low >= 0:
        return start
    wrapped = start + extent
    require(start.high < 0 and (wrapped.low >= 0 or wrapped.high <= 0))
    return wrapped if wrapped.low >= 0 else ZERO


def _window(x: Tensor, shape: Shape, dim: int, start: Index, step: int = 1) -> Tensor:
    return x.reindexed(shape, lambda at: replaced(at, dim, at[dim] * step + start))


@RULES.lowers("slice")
def slice_(site: Site, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return _window(x, site.shape, x.dim(dim), _start(start, x.shape[dim]), step)


@RULES.lowers("select")
def select(site: Site, x: Tensor, dim: int, index: Any) -> Tensor:
    dim, chosen = x.dim(dim), _start(index, x.shape[dim])
    return x.reindexed(site.shape, lambda at: (*at[:dim], chosen, *at[dim:]))


@RULES.lowers("split", "split_with_sizes")
def split(site: Site, x: Tensor, _: Any, dim: int = 0) -> list[Tensor]:
    starts = accumulate((shape[dim] for shape in site.shapes), initial=ZERO)
    return [_window(x, shape, x.dim(dim), start) for shape, start in zip(site.shapes, starts, strict=False)]


@RULES.lowers("unbind")
def unbind(site: Site, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(site, x, dim, number) for number in range(len(site.shapes))]


@RULES.lowers("flip")
def flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {x.dim(dim) for dim in dims}
    return x.reindexed(x.shape, lambda at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)])


@RULES.lowers("repeat")
def repeat(site: Site, x: Tensor, _: Any) -> Tensor:
    added = len(site.shape) - x.rank
    return x.reindexed(site.shape, lambda at: [i % extent for i, extent in zip(at[added:], x.shape, strict=True)])


@RULES.lowers("roll")
def roll(site: Site, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(site, x.reshaped([product(x.shape)]), shifts, [0]).reshaped(x.shape)
    moves = [sum(shift for shift, d in zip(shifts, dims, strict=True) if x.dim(d) == dim) for dim in range(x.rank)]
    return x.reindexed(
        x.shape, lambda at: [(i - by) % n if by else i for i, by, n in zip(at, moves, x.shape, strict=True)]
    )


@RULES.lowers("diagonal")
def diagonal(site: Site, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    starts = {x.dim(first): max(-offset, 0), x.dim(second): max(offset, 0)}
    others = [dim for dim in range(x.rank) if dim not in starts]
    return x.reindexed(
        site.shape, lambda at: [at[-1] + starts[d] if d in starts else at[others.index(d)] for d in range(x.rank)]
    )


@RULES.lowers("unfold")
def unfold(site: Site, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    require(x.rank)
    return x.reindexed(site.shape, lambda at: replaced(at[:-1], x.dim(dim), at[x.dim(dim)] * step + at[-1]))


@RULES.lowers("im2col")
def im2col(site: Site, x: Tensor, size: Any, gap: Any, padding: Any, stride: Any) -> Tensor:
    sizes, gaps, pads, strides = zip(*for_each(2, size, gap, padding, stride), strict=True)
    counts = [(x.shape[d] + 2 * pads[d] - gaps[d] * (sizes[d] - 1) - 1) // strides[d] + 1 for d in (-2, -1)]

    def value(at: Point) -> Value:
        return read_padded(x, [*at[:-4], *(at[d - 2] * gaps[d] + at[d] * strides[d] - pads[d] for d in (-2, -1))], 0)

    return Tensor([*x.shape[:-2], *map(Index.of, sizes), *counts], x.dtype, value).reshaped(site.shape)


def for_each(rank: int, *settings: int | Sequence[int]) -> list[tuple[int, ...]]:
    """The settings of each dimension. A single number stands for all of them."""
    listed = ([n] * rank if isinstance(n, int) else list(n) * (rank // len(n)) for n in settings)
    return list(zip(*listed, strict=True))


def _pasted(below: Value, patch: Tensor, at: Point, dim: int, start: Index, step: int = 1) -> Value:
    steps, between = divmod(at[dim] - start, step)
    inside = Mask.within(steps, patch.shape[dim]).meet(Mask.of([-between]))
    return where(inside, masked(cast(patch[replaced(at, dim, steps)], below.dtype), inside), below)


@RULES.lowers("cat")
def cat(site: Site, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim = parts[0].dim(dim)
    starts = list(accumulate((part.shape[dim] for part in parts), initial=ZERO))
    if len(parts) > MOST_JOINED:
        return _side_by_side(site, parts, dim, starts)

    def value(at: Point) -> Value:
        result = masked(cast(parts[0][at], site.dtype), Mask.within(at[dim], starts[1]))
        for part, start in zip(parts[1:], starts[1:], strict=False):
            result = _pasted(result, part, at, dim, start)
        return result

    return site.result(value)


def _side_by_side(site: Site, parts: Sequence[Tensor], dim: int, starts: Sequence[Index]) -> Tensor:
    """Many parts of one shape are stored by a kernel of their own, each in its place."""
    require(len(parts) <= MOST_STORED and all(part.shape == parts[0].shape for part in parts))
    at, joined = site.lowering.axes.over(parts[0].shape), site.lowering.temporary("joined", site.shape, site.dtype)
    places = (replaced(at, dim, at[dim] + start) for start in starts)
    writes = [(joined, place, cast(part[at], site.dtype)) for part, place in zip(parts, places, strict=False)]
    stored, *_ = site.lowering.add(*writes)
    site.lowering.keep_last_apart()
    # Nor does a reduction that makes one part join it: all the others would have to take its tiles.
    sources = set(site.lowering.nests[-1].reads)
    for nest in (nest for nest in reversed(site.lowering.nests) if not sources.isdisjoint(nest.writes)):
        if nest.reduces:
            site.lowering.apart.add(nest.name)
        else:
            sources.update(nest.reads)
    return stored


@RULES.lowers("stack")
def stack(site: Site, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim %= len(site.shape)
    return cat(site, [part.reshaped(replaced(site.shape, dim, ONE)) for part in parts], dim)


@RULES.lowers("slice_scatter")
def slice_scatter(
    site: Site, x: Tensor, patch: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    require(patch.dtype == x.dtype)
    return site.result(lambda at: _pasted(x[at], patch, at, x.dim(dim), _start(start, x.shape[dim]), step))


@RULES.lowers("select_scatter")
def select_scatter(site: Site, x: Tensor, patch: Tensor, dim: int, index: Any) -> Tensor:
    return slice_scatter(site, x, patch.reshaped(replaced(x.shape, x.dim(dim), ONE)), dim, index)


@RULES.lowers("constant_pad_nd")
def pad(site: Site, x: Tensor, widths: Sequence[int], fill: float = 0) -> Tensor:
    value = narrow(fill, site.dtype)
    filler = 0 if value is narrow(0, site.dtype) else value  # a masked load gives zero, but not -0.0
    return site.result(lambda at: read_padded(x, _unpadded(at, widths), filler))


def _unpadded(at: Point, widths: Sequence[int]) -> list[Index]:
    before = [0] * (len(at) - len(widths) // 2) + list(widths[-2::-2])
    return [i - width for i, width in zip(at, before, strict=True)]


def _pad_from_inside(pull: int, site: Site, x: Tensor, widths: Sequence[int]) -> Tensor:
    """A position past an end moves back by `pull` times that distance: once to repeat the end, twice to mirror."""

    def inside(i: Index, extent: Index) -> Index:
        past = [
            distance * reached(distance - 1, extent.high + sum(map(abs, widths))) for distance in (-i, i - extent + 1)
        ]
        return i + (past[0] - past[1]) * pull

    padded_dims = range(x.rank - len(widths) // 2, x.rank)
    return x.reindexed(
        site.shape,
        lambda at: [inside(i, x.shape[d]) if d in padded_dims else i for d, i in enumerate(_unpadded(at, widths))],
    )


for _rank in (1, 2, 3):
    RULES.lowers(f"replication_pad{_rank}d")(partial(_pad_from_inside, 1))
    RULES.lowers(f"reflection_pad{_rank}d")(partial(_pad_from_inside, 2))


def reached(margin: Index, bound: int) -> Index:
    """One where `margin` is not negative, and else zero. Where that matters, it lies within `bound` of zero."""
    if margin.low >= 0 or margin.high < 0:
        return ONE if margin.low >= 0 else ZERO
    span = 1 << bound.bit_length()
    return (margin + span) // span


def read_padded(x: Tensor, at: Sequence[Index], fill: Value | float) -> Value:
    inside = EVERYWHERE
    for i, extent in zip(at, x.shape, strict=True):
        inside = inside.meet(Mask.within(i, extent))
    return padded(x[at], inside, fill)


def _lookup(value: Value, extent: Index) -> Index:
    return Index.of(Lookup(cast(value, LONG), extent, EVERYWHERE))


def _gatherable(x: Tensor, dim: int, indices: Tensor) -> None:
    # Broadcasting would drop an index into a dimension of one, and with it the check of its range.
    require(x.rank and x.shape[dim] is not ONE and indices.dtype in (INT, LONG))


@RULES.lowers("embedding")
def embedding(site: Site, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    _gatherable(table, 0, indices)
    return table.reindexed(site.shape, lambda at: (_lookup(indices[at[:-1]], table.shape[0]), at[-1]))


@RULES.lowers("index_select")
def index_select(site: Site, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    _gatherable(x, dim := x.dim(dim), indices)
    return x.reindexed(site.shape, lambda at: replaced(at, dim, _lookup(indices[[at[dim]]], x.shape[dim])))


@RULES.lowers("gather")
def gather(site: Site, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    _gatherable(x, dim := x.dim(dim), indices)
    require(indices.rank == x.rank)
    return x.reindexed(site.shape, lambda at: replaced(at, dim, _lookup(indices[at], x.shape[dim])))


@RULES.lowers("index", "_unsafe_index")
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    chosen = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    require(x.rank and all(tensor.dtype in (INT, LONG) for tensor in chosen.values()))
    # The indices' own dimensions stand where the indexed ones stood, or first if those were not adjacent.
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    last = first + max(tensor.rank for tensor in chosen.values())

    def wrapped(dim: int, at: Point) -> Index:
        value = cast(chosen[dim][at], LONG)
        return _lookup(where(value < 0, value + as_value(x.shape[dim]), value), x.shape[dim])

    def element(at: Point) -> Value:
        rest = iter((*at[:first], *at[last:]))
        source = [wrapped(dim, at[first:last]) if dim in chosen else next(rest) for dim in range(x.rank)]
        value = x[source]
        for dim in (dim for dim in chosen if x.shape[dim] is ONE):  # no address holds its index, or checks its range
            value = where(as_value(source[dim]).eq(0), value, 0)
        return value

    return site.result(element)


@RULES.lowers("scatter")
def scatter(site: Site, x: Tensor, dim: int, indices: Tensor, source: Tensor | float, **reduce: Any) -> Tensor:
    """Of a few values to each row, as for a one-hot code: each element tests them all. The last one counts."""
    _gatherable(x, dim := x.dim(dim), indices)
    count = indices.shape[dim].constant
    require(not reduce and count and count <= MOST_JOINED and indices.shape == replaced(x.shape, dim, Index.of(count)))

    def value(at: Point) -> Value:
        result = x[at]
        for chosen in (replaced(at, dim, Index.of(number)) for number in range(count or 0)):
            is_here = as_value(_lookup(indices[chosen], x.shape[dim])).eq(as_value(at[dim]))
            result = where(is_here, source[chosen] if isinstance(source, Tensor) else narrow(source, x.dtype), result)
        return result

    return site.result(value)


@RULES.lowers("index_copy")
def index_copy(site: Site, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    """Only the new slices are stored, so that a cache can be updated in place. Of repeated indices, any may count."""
    _gatherable(x, dim := x.dim(dim), indices)
    lowering, result = site.lowering, site.buffer
    require(result and source.rank == x.rank and source.dtype == x.dtype)
    assert result
    base = x.buffer
    if base is None or base.strides != result.strides:
        lowering.store(x, base := replace(result, name=f"{result.name}_before"))
    lowering.apart.update(nest.name for nest in lowering.nests if base in nest.writes)

    def apart(label: str, operand: Tensor) -> Tensor:
        reads_base = any(load.buffer == base for load in find([operand[operand.anywhere]], Load))
        return lowering.copy(label, operand) if reads_base else operand

    source, indices = apart("patch", source), apart("places", indices)
    at = lowering.axes.over(source.shape)
    place = replaced(at, dim, _lookup(indices[[at[dim]]], x.shape[dim]))
    (updated,) = lowering.add((replace(result, base=base.name), place, source[at]))
    lowering.keep_last_apart()
    return updated


@RULES.lowers("embedding_dense_backward")
def embedding_backward(site: Site, grad: Tensor, indices: Tensor, _: int, padding: int, by_frequency: bool) -> Tensor:
    require(not by_frequency)
    at = site.lowering.axes.over(grad.shape)
    row = indices[at[:-1]]
    sums = site.lowering.temporary("scattered", site.shape, FLOAT)
    write = sums, (_lookup(row, site.shape[0]), at[-1]), where(row.eq(padding), 0, grad[at])
    (scattered,) = site.lowering.add(write, turn=flatten(at, grad.shape))
    return site.result(scattered.__getitem__)
