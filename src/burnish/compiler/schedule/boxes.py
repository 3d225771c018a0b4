"""Which operands of a matmul a GPU's copy engine can fetch: whole tiles, by their corners, with zeros past the ends."""

from __future__ import annotations

from dataclasses import dataclass

from burnish.compiler.ir.index import Axis, Index, total
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.values import Load, Value
from burnish.compiler.schedule.tiling import Tilings

ALIGNMENT = 16  # bytes
MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class Box:
    start: Index
    strides: dict[Axis, Index]
    contiguous: Axis


def box_of(operand: Value, matmul: Matmul, tilings: Tilings) -> Box | None:
    if not isinstance(operand, Load) or operand.mask.margins or operand.buffer.dtype != matmul.operands:
        return None
    strides = {axis: stride for axis in sorted(operand.free) if (stride := operand.offset.stride(axis))}
    start, unit = (
        operand.offset - total(stride * axis for axis, stride in strides.items()),
        ALIGNMENT // matmul.operands.itemsize,
    )
    contiguous = max((axis for axis in strides if strides[axis].constant == 1), default=None)
    if (
        contiguous is None
        or tilings[contiguous].tile < unit
        or start.constant is None
        or len(strides) > MOST_DIMENSIONS
    ):
        return None
    others = [stride for axis, stride in strides.items() if axis is not contiguous]
    is_aligned = all(index.exactly_over(unit) and index.low >= 0 for index in [start, *others])
    is_small = all(axis.extent.high < 2**31 for axis in strides)
    return Box(start, strides, contiguous) if is_aligned and is_small else None
