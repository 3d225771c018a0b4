"""Which operands of a matmul a GPU's copy engine can fetch: whole tiles, by their corners, with zeros past the ends."""

from __future__ import annotations

from dataclasses import dataclass

from burnish.compiler.ir.index import Axis, Index, total
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load, Lookup, Value
from burnish.compiler.schedule.tiling import Tiling, Tilings

ALIGNMENT = 16  # bytes
MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class Box:
    start: Index
    strides: dict[Axis, Index]
    contiguous: Axis
    padded: dict[Axis, Index]  # its extent in whole vectors, if the buffer has them


def box_of(operand: Value, matmul: Matmul, tilings: Tilings, in_program: bool = False) -> Box | None:
    if not isinstance(operand, Load) or operand.mask.margins or operand.buffer.dtype != matmul.operands:
        return None
    unit = ALIGNMENT // matmul.operands.itemsize
    strides = {axis: stride for axis in sorted(operand.free) if (stride := operand.offset.stride(axis))}
    start = operand.offset - total(stride * axis for axis, stride in strides.items())
    contiguous = max((axis for axis in strides if strides[axis].constant == 1), default=None)
    if contiguous is None or tilings[contiguous].tile < unit or find([start], Lookup):
        return None
    # A chain describes its boxes in each program, so they may start at that program's head of keys.
    if start.constant is None and not (in_program and all(_is_fixed(tilings[axis]) for axis in start.free)):
        return None
    others = [stride for axis, stride in strides.items() if axis is not contiguous]
    is_aligned = all(index.exactly_over(unit) and index.low >= 0 for index in [start, *others])
    if not is_aligned or len(strides) > MOST_DIMENSIONS or any(axis.extent.high >= 2**31 for axis in strides):
        return None
    dims = zip(operand.buffer.shape, operand.buffer.strides, strict=True)
    has_room = all((extent if stride.constant == 1 else stride).exactly_over(unit) for extent, stride in dims)
    return Box(start, strides, contiguous, {contiguous: contiguous.extent.ceil_over(unit) * unit} if has_room else {})


def _is_fixed(tiling: Tiling) -> bool:
    return tiling.tile == 1 and not tiling.is_looped
