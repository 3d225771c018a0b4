"""Which sizes are traced, tuned for, checked and timed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.core.plan import Symbol
from burnish.core.sizes import Range, Sizes, distance, volume

_MOST_POINTS = 40_000
_ENDS = 4  # values at each end of a range that are always among the points: a model most often branches there
_BUCKET_RATIO = 8  # about how many times as much work a bucket's largest call has as its smallest
_NEAR = math.log(1.5)


@dataclass(frozen=True)
class Bucket:
    typical: Sizes  # what the search times
    edges: tuple[Sizes, ...]  # where each region's winner is checked too
    unseen: Sizes  # where the whole model is checked, and raced
    share: float  # of the search


def points_of(ranges: Sequence[Range], wanted: Sequence[Sizes]) -> list[Sizes]:
    """All sizes in the ranges. If those are too many, a grid of them, and the `wanted` ones."""
    axes = [_thinned(each.counts, _MOST_POINTS) for each in ranges]
    while math.prod(map(len, axes)) > _MOST_POINTS and len(longest := max(axes, key=len)) > 2:
        longest[:] = _thinned(longest, len(longest) // 2)
    names = [each.symbol for each in ranges]
    grid = [*(tuple(sizes[name] for name in names) for sizes in wanted), *itertools.product(*axes)]
    return [dict(zip(names, values, strict=True)) for values in dict.fromkeys(grid)]


def _thinned(values: Sequence[int], count: int) -> list[int]:
    """Evenly on a log scale, as buckets are."""
    if len(values) <= count:
        return list(values)
    ends = max(1, min(_ENDS, count // 4))
    places = {int(len(values) ** (turn / count)) for turn in range(count - 2 * ends)}
    return sorted({*values[:ends], *(values[place] for place in places), *values[-ends:]})


def symbols_at(ranges: Sequence[Range], sizes: Sizes) -> tuple[Symbol, ...]:
    """For a trace at these sizes. PyTorch treats a size of 1 apart, so that has a trace of its own."""

    def symbol(each: Range, count: int) -> Symbol:
        if each.step * count == 1:
            return Symbol(each.symbol, 1, 1, 1)
        return Symbol(each.symbol, max(each.counts[0], 1 + (each.step == 1)), each.counts[-1], count)

    return tuple(symbol(each, sizes[each.symbol]) for each in ranges)


def most_telling(points: Sequence[Sizes]) -> Sizes:
    """Sizes of moderate volume that are unlikely to equal each other, or one of the model's own."""
    volumes = list(map(volume, points))
    middle = math.sqrt(min(volumes) * max(volumes))

    def coincidences(sizes: Sizes) -> tuple[int, float]:
        values = list(sizes.values())
        common = sum((value == 1) + (value < 6) + (math.gcd(value, 30) > 1) for value in values)
        return common + len(values) - len(set(values)), abs(math.log(volume(sizes) / middle))

    return min(points, key=coincidences)


def buckets_of(points: Sequence[Sizes], sample: Sequence[Sizes] | None) -> list[Bucket]:
    """For the points of one variant. With a sample, only what that reaches gets a bucket; one at the least."""
    least, most = (math.log(extreme(map(volume, points))) for extreme in (min, max))
    count = max(1, round((most - least) / math.log(_BUCKET_RATIO)))
    targets = [least + (most - least) * (number + 0.5) / count for number in range(count)]
    spans = {name: [math.log(extreme(each[name] for each in points)) for extreme in (min, max)] for name in points[0]}
    if sample is None:
        typicals = [min(points, key=lambda sizes: _off_centre(sizes, target, spans)) for target in targets]
    else:
        groups: dict[float, list[Sizes]] = {}
        for sizes in sorted(sample, key=volume):
            groups.setdefault(min(targets, key=lambda at: abs(at - math.log(volume(sizes)))), []).append(sizes)
        typicals = [group[len(group) // 2] for group in groups.values()] or [most_telling(points)]
    typicals = [sizes for number, sizes in enumerate(typicals) if sizes not in typicals[:number]]

    def members(typical: Sizes, among: Sequence[Sizes]) -> list[Sizes]:
        return [sizes for sizes in among if min(typicals, key=lambda each: distance(each, sizes)) is typical]

    buckets = []
    for typical in typicals:
        own = members(typical, points) or [typical]
        edges = _edges(typical, own, points)
        fresh = [sizes for sizes in own if sizes != typical and sizes not in edges] or own
        near = [sizes for sizes in fresh if distance(sizes, typical) <= _NEAR] or fresh
        share = 1.0 if sample is None else float(sum(map(volume, members(typical, sample))) or volume(typical))
        buckets.append(Bucket(typical, edges, random.Random(volume(typical)).choice(near), share))
    return buckets


def _off_centre(sizes: Sizes, target: float, spans: dict[str, list[float]]) -> float:
    """From the volume that is aimed at, and from where each size has gone equally far through its range."""
    ways = [(math.log(sizes[name]) - low) / (high - low) for name, (low, high) in spans.items() if high > low]
    return abs(math.log(volume(sizes)) - target) + max(ways, default=0) - min(ways, default=0)


def _edges(typical: Sizes, own: Sequence[Sizes], points: Sequence[Sizes]) -> tuple[Sizes, ...]:
    """The bucket's largest call; and each size at its largest with the others small, or else the smallest call."""
    varying = [name for name in typical if any(sizes[name] != typical[name] for sizes in points)]
    tops = {name: max(sizes[name] for sizes in own) for name in varying}
    edges = [min((sizes for sizes in points if sizes[name] == tops[name]), key=volume) for name in varying]
    edges.append((min if len(varying) == 1 else max)(own, key=volume))
    return tuple(sizes for number, sizes in enumerate(edges) if sizes != typical and sizes not in edges[:number])
