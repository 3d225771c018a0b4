"""Prints one tile of a matmul as Triton."""

from __future__ import annotations

from burnish.compiler.emit.triton_values import Frame, Values, type_of
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.values import FLOAT, Load, Value
from burnish.compiler.schedule.tiling import windows
from burnish.compiler.tiles import Dot, Program, statements


class Dots(Values):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._own_frames |= {s.var: self._sides(s.matmul) for s in statements(program.body) if isinstance(s, Dot)}

    def _dot(self, dot: Dot) -> None:
        matmul, var = dot.matmul, dot.var.name
        (rows, columns), depth = self._sides(matmul), (matmul.depth,)
        precision = f', input_precision="{"tf32" if matmul.is_tf32 else "ieee"}"' if matmul.operands == FLOAT else ""
        apart = len(matmul.products) > 1
        sums = var if dot.accumulate and not apart else None
        pairs = [
            (self._operand(a, (rows, depth), matmul), self._operand(b, (depth, columns), matmul))
            for a, b in (pair[::-1] if self.program.schedule.swap else pair for pair in matmul.products)
        ]
        for a, b in pairs:
            target = f"{var}_step" if dot.accumulate and apart else var
            self.line(f"{target} = tl.dot({a}, {b}{f', {sums}' if sums else ''}{precision})")
            sums = target
        if sums != var:
            self.line(f"{var} += {sums}")

    def _operand(self, value: Value, frame: Frame, matmul: Matmul) -> str:
        key = frame, value, matmul.operands
        if key not in self.names:
            self._frame = frame
            if isinstance(value, Load) and value.buffer.dtype == matmul.operands:
                text = self._load(value)
            else:
                text = self._spread(value, frozenset().union(*frame))
                if inside := self._all(self._inside([matmul.depth])):
                    text = f"tl.where({inside}, {text}, 0.0)"
                text += f".to({type_of(matmul.operands)})"
            self.names[key] = self._named(text)
            self._frame = self._main
        return self.names[key]

    def _sides(self, matmul: Matmul) -> Frame:
        sides = self._side(matmul.rows), self._side(matmul.columns)
        return sides[::-1] if self.program.schedule.swap else sides

    def _side(self, axes: frozenset[Axis]) -> tuple[Axis, ...]:
        """A pool's window goes outermost, where its members fall to one thread."""
        short = windows(self.program.nest, axes)
        return tuple(sorted(self.program.tiled(axes), key=lambda axis: axis not in short))
