"""A matmul's operands, indexed [*batch, line, depth], and the copies of them that a GPU's matrix unit reads."""

from __future__ import annotations

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Division, Index
from burnish.compiler.ir.nest import volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.site import ONE, Shape, Tensor

DEPTH_ALIGNMENT = 64  # lines are padded with zeros, so that the main loop needs no mask
SHORTEST_DEPTH = 16
LINE_ALIGNMENT = 16
VECTOR_BYTES = 16


def is_a_matrix(x: Tensor) -> bool:
    """Whether it varies along both lines and depth. A vector, or an expanded one, has no use for a matrix unit."""
    return all(position.free & x[x.anywhere].free for position in x.anywhere[-2:])


def is_transposed(x: Tensor) -> bool:
    """Whether its lines lie side by side in memory, rather than end to end."""
    (line,), (depth,) = (position.free for position in x.anywhere[-2:])
    largest = max(find([x[x.anywhere]], Load), key=lambda load: volume(load.free).typical, default=None)
    return largest is not None and 0 < step(largest.offset, line) < step(largest.offset, depth)


def is_vectored(x: Tensor) -> bool:
    """Whether a GPU can fetch its tiles in whole vectors, which it must to fetch them ahead."""
    value, at, unit = x[x.anywhere], x.anywhere, VECTOR_BYTES // x.dtype.itemsize
    for load in find([value], Load):
        along = [axis for position in at[-2:] for axis in position.free if load.offset.stride(axis) is ONE]
        if load.free < value.free or find([load.offset], Division):  # it is small, or no more can be said
            continue
        if not along or not all(n.exactly_over(unit) for n in (along[0].extent, load.offset - along[0])):
            return False
    return True


def aligned(x: Tensor) -> Tensor:
    """With the zeros after it that make every row of a copy start on a boundary."""
    *batch, lines, depth = x.shape
    unit = min(DEPTH_ALIGNMENT, max(SHORTEST_DEPTH, 1 << (depth.high - 1).bit_length()))
    lines = lines.ceil_over(LINE_ALIGNMENT) * LINE_ALIGNMENT if is_transposed(x) else lines
    return Tensor((*batch, lines, depth.ceil_over(unit) * unit), x.dtype, lambda at: read_padded(x, at, 0))


def innermost(x: Tensor) -> list[int]:
    """For a copy that is laid out as `x` is. A matrix unit reads 16-bit operands either way, so none need transpose."""
    return [x.rank - 2 if is_transposed(x) else x.rank - 1]


def in_shares(x: Tensor, count: int) -> Tensor:
    """The depth cut into shares, which become the last dimension of the batch."""
    *batch, lines, depth = x.shape
    length = depth.ceil_over(count * DEPTH_ALIGNMENT) * DEPTH_ALIGNMENT
    shape: Shape = (*batch, Index.of(count), lines, length)
    return Tensor(shape, x.dtype, lambda at: read_padded(x, (*at[:-3], at[-2], at[-3] * length + at[-1]), 0))
