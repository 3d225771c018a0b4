"""A CPU's ways to convolve an image that has its channels last. Pixels are a matmul's rows, and filters its columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product as combinations

from burnish.compiler.ir.index import Index, flatten, product, unflatten
from burnish.compiler.ir.reducers import Contraction
from burnish.compiler.ir.values import FLOAT, Value, position
from burnish.compiler.lower.matmul import panels
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.site import ONE, ZERO, Lowering, Point, Tensor, reduced
from burnish.compiler.lower.sweeps import Convolution

_SUM = Contraction("add", FLOAT)
_SIDE = 4  # of a patch that gives 2 x 2 results


def packed(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    """The taps along the last dimension join the channels as the depth, if they lie side by side in memory."""
    x, sweeps = whole.x, whole.sweeps
    firsts = [0] * len(sweeps)
    if any(sweep.padding for sweep in sweeps) or not whole.has_channels_last:
        firsts, extents = map(list, zip(*(sweep.reach for sweep in sweeps), strict=True))
        shifted = Tensor(
            (*x.shape[:3], *extents),
            FLOAT,
            lambda at: read_padded(
                whole.x, (*at[:3], *(i + first for i, first in zip(at[3:], firsts, strict=True))), 0
            ),
        )
        x = lowering.copy("pixels", shifted, last=[2])
    steps = len(sweeps) - (sweeps[-1].dilation == 1)
    sizes = [*(ONE * sweep.size for sweep in sweeps), x.shape[2]]
    shape = (x.shape[1], *sizes[:steps], whole.shape[2], product(sizes[steps:]))

    def weight(at: Point) -> Value:
        *taps, channel = *at[1:-2], *unflatten(at[-1], sizes[steps:])
        return whole.filters[(at[0], at[-2], channel, *taps)]

    filters = panels(lowering, Tensor(shape, FLOAT, weight))
    *walked, depth = lowering.axes.over([*sizes[:steps], shape[-1]])
    *taps, channel = *walked, *unflatten(depth, sizes[steps:])
    pixel = x[(*at[:2], channel, *(i - first for i, first in zip(whole.sources(at, taps), firsts, strict=True)))]
    return reduced(_SUM, [*walked, depth], pixel * filters[(at[1], *walked, at[2], depth)])


def is_for_winograd(whole: Convolution) -> bool:
    is_plain = all((sweep.size, sweep.stride, sweep.dilation) == (3, 1, 1) for sweep in whole.sweeps)
    return is_plain and len(whole.sweeps) == 2 and whole.x.shape[1] is ONE


def winograd(lowering: Lowering, whole: Convolution, at: Point) -> Value:
    """Winograd's F(2 x 2, 3 x 3): 16 matmuls over patches take the place of 36. It only adds, subtracts and halves."""
    images, _, channels = whole.x.shape[:3]
    grid = (images, *(sweep.results.ceil_over(2) for sweep in whole.sweeps))
    filters, count = whole.shape[2], Index.of(_SIDE**2)

    *patch, channel = lowering.axes.over([*grid, channels])

    def pixel(*offsets: int) -> Value:
        sources = (i * 2 + offset - s.padding for i, offset, s in zip(patch[1:], offsets, whole.sweeps, strict=True))
        return read_padded(whole.x, (patch[0], ZERO, channel, *sources), 0)

    patches = _stored(lowering, product(grid), channels, flatten(patch, grid), channel, _both_ways(_spread, pixel, 4))
    filter, channel = lowering.axes.over([filters, channels])
    taps = _both_ways(_widened, lambda *taps: whole.filters[(ZERO, filter, channel, *map(Index.of, taps))], 3)
    weights = panels(lowering, _stored(lowering, filters, channels, filter, channel, taps))

    def summed(at: Point) -> Value:
        (depth,) = lowering.axes.over([channels])
        return reduced(_SUM, [depth], patches[(*at[:2], depth)] * weights[(at[0], at[2], depth)])

    sums = lowering.copy("sums", Tensor((count, product(grid), filters), FLOAT, summed))
    (row, down), (column, right) = (divmod(place, 2) for place in at[3::2])
    own = flatten([at[0], row, column], grid)
    return _gathered(down, lambda i: _gathered(right, lambda j: sums[(i * _SIDE + j, own, at[2])]))


def _spread(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _widened(g: Sequence[Value]) -> list[Value]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _gathered(phase: Index, member: Callable[[Index], Value]) -> Value:
    """The first result is m0 + m1 + m2, and the second m1 - m2 - m3."""
    return member(phase) + (member(phase + 1) + member(phase + 2)) * position(ONE - phase * 2, FLOAT)


def _both_ways(
    change: Callable[[Sequence[Value]], list[Value]], element: Callable[..., Value], side: int
) -> list[Value]:
    """A square changed along its rows and then along its columns, row by row."""
    rows = [change([element(i, j) for j in range(side)]) for i in range(side)]
    columns = [change(column) for column in zip(*rows, strict=True)]
    return [columns[j][i] for i, j in combinations(range(_SIDE), repeat=2)]


def _stored(lowering: Lowering, lines: Index, depth: Index, line: Index, term: Index, values: list[Value]) -> Tensor:
    """One kernel writes all the matrices, so that it loads each element once."""
    buffer = lowering.temporary("spread", (Index.of(len(values)), lines, depth), FLOAT)
    stored = lowering.add(*((buffer, (Index.of(number), line, term), value) for number, value in enumerate(values)))
    lowering.keep_last_apart()
    return stored[0]
