"""Moves sums, means and average pools through linear maps.

Nothing is ever subtracted or multiplied by a zero that the model does not have. So a moved sum cancels no more than
the model's own, and a NaN reaches the outputs that it did before.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from burnish.compiler.rewrite.graph import Value, is_constant, joined
from burnish.compiler.rewrite.patterns import Convolution, GroupNorm, Matmul, affine_readings
from burnish.compiler.rewrite.pooling import SINGLE, Pooling

_FARTHEST = 8  # calls between a sum and what it moves through; each may be read in two ways


def moved_sums(value: Value) -> Iterator[Value]:
    if not (pooling := Pooling.of(value)) or pooling.kind != "sum":
        return
    yield from _moved(pooling, value.operands[0], _FARTHEST)
    # A shift stays, unless there is a product to save: it may be what centres the terms.
    for affine in affine_readings(value.operands[0]):
        if affine.shift == 0 and is_constant(affine.scale) and pooling.is_even(affine.scale):
            yield pooling.applied(affine.x) * affine.scale


def _moved(pooling: Pooling, x: Value, reach: int) -> Iterator[Value]:
    if matmul := Matmul.of(x.unshaped):
        yield from _before_matmul(pooling, matmul, x.shape)
    if convolution := Convolution.of(x):
        bias = convolution.bias
        bias = bias.reshaped((bias.elements, *[1] * len(convolution.stride))) if isinstance(bias, Value) else bias
        for way in (_over_whole_dimensions, _over_windows, _over_samples_and_channels):
            for result in way(pooling, replace(convolution, bias=0), x.shape):
                yield result + pooling.broadcast(bias)
    if (norm := GroupNorm.of(x)) and tuple(window.size for window in pooling.windows[2:]) == x.shape[2:]:
        yield pooling.only([0, 1], pooling.factor * math.prod(x.shape[2:])).applied(norm.applied(norm.moments[1]))
    if not reach:
        return
    for inner, source, restored in pooling.beneath(x):
        yield from map(restored, _moved(inner, source, reach - 1))
    for affine in affine_readings(x):
        if pooling.is_even(affine.scale):
            for result in _moved(pooling, affine.x, reach - 1):
                yield result * affine.scale + pooling.broadcast(affine.shift)


def _before_matmul(pooling: Pooling, matmul: Matmul, shape: tuple[int, ...]) -> Iterator[Value]:
    """Rows are pooled in the first operand, and columns in the second. `shape` may split either."""
    *batch, height, _ = matmul.shape
    depth, samples = matmul.x.shape[-1], math.prod(batch)
    stops = {math.prod(shape[:stop]): stop for stop in range(len(shape) + 1)}
    if samples not in stops or samples * height not in stops:
        return
    first, last = stops[samples], stops[samples * height]
    windows, pooled = pooling.windows, pooling.shape(shape)
    if pooled[:first] != shape[:first]:
        return
    ones = (SINGLE,) * len(batch)
    x = Pooling("sum", (*ones, *windows[first:last], SINGLE)).applied(
        matmul.x.reshaped((*batch, *shape[first:last], depth))
    )
    weight = Pooling("sum", (*ones, SINGLE, *windows[last:])).applied(
        matmul.weight.reshaped((*batch, depth, *shape[last:]))
    )
    x = x.reshaped((*batch, math.prod(pooled[first:last]), depth))
    weight = weight.reshaped((*batch, depth, math.prod(pooled[last:])))
    bias = matmul.bias
    if isinstance(bias, Value):
        sides = zip(bias.at_rank(3).shape, (shape[:first], shape[first:last], shape[last:]), strict=True)
        bias = bias.reshaped([min(size, extent) for extent, sizes in sides for size in sizes])
    yield Matmul(x, weight).made().reshaped(pooled) * pooling.factor + pooling.broadcast(bias)


def _over_whole_dimensions(pooling: Pooling, conv: Convolution, shape: tuple[int, ...]) -> Iterator[Value]:
    """Places of the input that meet the same taps are summed, as are those taps, and each set becomes a channel."""
    whole = [dim for dim in range(2, len(shape)) if pooling.windows[dim].size == shape[dim] > 1]
    kept = [dim for dim in range(2, len(shape)) if dim not in whole]
    meetings = {dim: _meetings(conv, dim, shape[dim]) for dim in whole}
    if not whole or not all(meetings.values()):
        return
    x = _gathered(conv.x, {dim: list(found.values()) for dim, found in meetings.items()})
    weight = _gathered(conv.weight, {dim: list(found) for dim, found in meetings.items()})
    x = _as_channels(x, 1, whole)
    weight = _as_channels(weight, 0 if conv.transposed else 1, whole).contiguous()
    precision = x.graph.problem.precision
    if not kept and conv.groups == 1 and precision.tf32_matmul <= precision.tf32_convolution:
        result = Matmul(x, weight if conv.transposed else weight.permuted([1, 0])).made()
    elif not kept:
        x, weight = x.reshaped((*x.shape, 1)), weight.reshaped((*weight.shape, 1))
        result = Convolution(x, weight, 0, (1,), (0,), (1,), (0,), conv.transposed, conv.groups).made()
    else:
        sizes = conv.stride, conv.padding, conv.dilation, conv.output_padding
        stride, padding, dilation, extra = (tuple(each[dim - 2] for dim in kept) for each in sizes)
        result = Convolution(x, weight, 0, stride, padding, dilation, extra, conv.transposed, conv.groups).made()
    result = result.reshaped([1 if dim in whole else size for dim, size in enumerate(shape)])
    yield pooling.only([0, 1, *kept], pooling.factor).applied(result)


def _meetings(conv: Convolution, dim: int, outputs: int) -> dict[range, range]:
    """For each set of taps, the places that meet those and no others. No place is in two, so each is read once."""
    stride, extent = conv.stride[dim - 2], conv.x.shape[dim]
    offsets = [tap * conv.dilation[dim - 2] - conv.padding[dim - 2] for tap in range(conv.weight.shape[dim])]
    if conv.transposed:
        met, step = [range(-(at // stride), (outputs - 1 - at) // stride + 1) for at in offsets], 1
    else:
        met, step = [range(at, at + outputs * stride, stride) for at in offsets], stride
    cuts = sorted({min(max(end, 0), extent) for places in met for end in (places.start, places.stop)})
    found: dict[range, range] = {}
    for start, stop in pairwise(cuts):
        for first in range(start, min(start + step, stop)):
            if taps := [tap for tap, places in enumerate(met) if first in places]:
                key = _evenly_spaced(taps)
                found[key] = range(found[key].start if key in found else first, stop, step)
    return found


def _over_windows(pooling: Pooling, conv: Convolution, shape: tuple[int, ...]) -> Iterator[Value]:
    """One plain convolution, each of whose taps is the sum of those that met its place from anywhere in a window."""
    pooled, rank = pooling.shape(shape), len(conv.stride)
    if pooled[2:] == shape[2:] or any(w.size == n > 1 for w, n in zip(pooling.windows[2:], shape[2:], strict=True)):
        return
    sets, sizes, widths = {}, [], [0] * 2 * rank
    for d, (window, stride) in enumerate(zip(pooling.windows[2:], conv.stride, strict=True)):
        taps = defaultdict(list)
        for tap in range(conv.weight.shape[d + 2]):
            at = tap * conv.dilation[d] - conv.padding[d]
            for place in range(window.size):
                if not conv.transposed or (place - at) % stride == 0:
                    taps[(place - at) // stride if conv.transposed else place * stride + at].append(tap)
        offsets = _evenly_spaced(sorted(taps)) if taps else range(0)
        if not taps or sorted(taps) != list(offsets) or (conv.transposed and window.stride % stride):
            return
        step = window.stride // stride if conv.transposed else window.stride * stride
        before, after = -offsets[0], (pooled[d + 2] - 1) * step + offsets[-1] + 1 - conv.x.shape[d + 2]
        if before < 0 or not 0 <= before - after < step:  # no padding of both ends alike gives that many results
            widths[2 * (rank - 1 - d) : 2 * (rank - d)], before = (before, after), 0
        sets[d + 2] = [_evenly_spaced(taps[offset]) for offset in offsets]
        sizes.append((step, before, offsets.step, 0))
    weight = _gathered(conv.weight, sets)
    if conv.transposed:
        swapped = replace(conv, weight=weight).grouped.permuted([0, 2, 1, *range(3, rank + 3)]).contiguous()
        weight = swapped.reshaped((conv.channels, swapped.shape[2], *weight.shape[2:]))
    x = conv.x.then("constant_pad_nd.default", widths) if any(widths) else conv.x
    strides, padding, dilation, extra = zip(*sizes, strict=True)
    result = Convolution(x, weight, 0, strides, padding, dilation, extra, False, conv.groups).made()
    yield pooling.only([0, 1], pooling.factor).applied(result)


def _over_samples_and_channels(pooling: Pooling, conv: Convolution, shape: tuple[int, ...]) -> Iterator[Value]:
    moved = [0, 1] if conv.groups == 1 else [0]
    if pooling.only(moved).shape(shape) == shape:
        return
    windows = [SINGLE] * len(shape)
    windows[conv.transposed] = pooling.only(moved).windows[1]
    x, weight = pooling.only([0]).applied(conv.x), Pooling("sum", tuple(windows)).applied(conv.weight)
    result = replace(conv, x=x, weight=weight).made()
    yield pooling.only(set(range(len(shape))).difference(moved), pooling.factor).applied(result)


def _gathered(x: Value, sets: dict[int, list[range]]) -> Value:
    """The sum of each set of places. Outer dimensions go first, so that the largest reads are of whole rows."""
    if single := [dim for dim, places in sets.items() if len(places) == 1]:
        for dim in single:
            x = x.sliced(dim, sets[dim][0])
        x = _total(x, single)
    for dim in sorted(sets.keys() - single):
        x = joined([_total(x.sliced(dim, places), [dim]) for places in sets[dim]], dim)
    return x


def _total(x: Value, dims: list[int]) -> Value:
    return x.then("sum.dim_IntList", dims, True) if any(x.shape[dim] > 1 for dim in dims) else x


def _as_channels(x: Value, channel: int, dims: list[int]) -> Value:
    rest = [dim for dim in range(channel + 1, len(x.shape)) if dim not in dims]
    channels = math.prod(x.shape[dim] for dim in (channel, *dims))
    moved = x.permuted([*range(channel + 1), *dims, *rest])
    return moved.reshaped((*x.shape[:channel], channels, *(x.shape[dim] for dim in rest)))


def _evenly_spaced(numbers: Sequence[int]) -> range:
    return range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0] if len(numbers) > 1 else 1)
