"""Prints one tile of a matmul as Triton."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from burnish.compiler.axes import step
from burnish.compiler.emit.triton_codes import Codes
from burnish.compiler.emit.triton_values import Frame, type_of
from burnish.compiler.emit.writer import grouped
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import FLOAT, Load, Value
from burnish.compiler.schedule.boxes import Box, box_of
from burnish.compiler.schedule.tiling import elements, windows
from burnish.compiler.tiles import Assign, Dot, Fold, Program, statements

SWIZZLED_ROWS = 8  # of a tile in shared memory, that form one pattern


class Dots(Codes):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._dots = [statement for statement in statements(program.body) if isinstance(statement, Dot)]
        self._own_frames |= {var: self._sides(d.matmul) for d in self._dots for var in (d.var, d.minor) if var}
        nest = program.nest
        self._works_in_depth = bool(nest.matmuls) and sum(nest.matmuls[0].depth in r.axes for r in nest.reduces) > 1
        self._works_in_depth |= bool(nest.prologue)
        for statement in statements(program.body) if self._works_in_depth else ():
            if isinstance(statement, Assign | Fold):
                vars = statement.vars if isinstance(statement, Assign) else (statement.var,)
                self._own_frames = dict.fromkeys(vars, self._frame_of(statement)) | self._own_frames
        self._fetches: dict[tuple[Value, Frame], Callable[[], str]] = {}
        self._padded: dict[Axis, Index] = {}  # of the operand being loaded; what lies past an end meets no result

    def _frame_of(self, statement: Assign | Fold) -> Frame:
        """What is computed along a matmul's depth, as between the two of a chain, is held as an operand is."""
        if not self._works_in_depth:
            return self._main
        outer = self.program.nest.matmuls[0]
        axes = statement.var.free | statement.axes if isinstance(statement, Fold) else statement.vars[0].free
        for side in ([*self._side(outer.rows), outer.depth], [outer.depth, *self._side(outer.columns)]):
            if set(self.program.tiled(axes)) <= set(side):
                return tuple((axis,) for axis in side)
        return self._main

    def _prepare_chain(self) -> None:
        """An inner matmul's operand that is the same at every turn is made ready once."""
        looped = {axis for axis, tiling in self.tilings.items() if tiling.is_looped}
        if self.program.nest.inner:
            self._describe_boxes()
        for inner in self.program.nest.inner:
            for value, frame in chain(*self._factors(inner)):
                if looped.isdisjoint(value.free.union(*frame)):
                    self._operand(value, frame, inner)

    def _describe_boxes(self) -> None:
        """Once for each program. An exact fallback is too rare to be worth that."""
        is_chain = bool(self.program.nest.inner)
        for dot in self._dots[: None if is_chain else 1] if self.program.schedule.tma else ():
            for value, frame in dict.fromkeys(chain(*self._factors(dot.matmul))):
                if (
                    isinstance(value, Load)
                    and value.free >= {*chain(*frame)}
                    and (not is_chain or self.program.nest.matmuls[0].depth in value.free)
                    and (value, frame) not in self._fetches
                    and (box := box_of(value, dot.matmul, self.tilings, in_program=is_chain))
                ):
                    self._describe(value, frame, box)

    def _describe(self, load: Load, frame: Frame, box: Box) -> None:
        is_transposed = box.contiguous in frame[0]
        outer, inner = frame[::-1] if is_transposed else frame
        if inner != (box.contiguous,) or self.tilings[outer[-1]].tile < SWIZZLED_ROWS:
            return  # it would pass through registers on its way to the matrix unit
        axes = [*(axis for axis in box.strides if axis not in outer + inner), *outer, *inner]

        def listed(indices: Iterable[Index]) -> str:
            return f"[{', '.join(map(self._index, indices))}]"

        def fetch() -> str:
            text = f"{name}.load({listed(self.tilings[axis].start for axis in axes)})"
            if len(axes) > 2:
                text += f".reshape({elements(self.tilings, outer)}, {elements(self.tilings, inner)})"
            return text + ".T" * is_transposed

        name, start = self.fresh("box"), f" + {grouped(self._index(box.start))}" * bool(box.start.terms)
        shape, strides = listed(axis.extent for axis in axes), listed(box.strides[axis] for axis in axes)
        tile = [self.tilings[axis].tile for axis in axes]
        self.line(f"{name} = tl.make_tensor_descriptor({self.buffers[load.buffer]}{start}, {shape}, {strides}, {tile})")
        self._fetches[load, frame] = fetch

    def _dot(self, dot: Dot) -> None:
        matmul, var = dot.matmul, dot.var.name
        pairs = [", ".join(self._operand(*factor, matmul) for factor in pair) for pair in self._factors(matmul)]
        if not dot.accumulate or not self.program.nest.sums_apart(matmul):
            self._multiply(var, pairs, matmul, dot.accumulate)
            return
        self._multiply(f"{var}_step", pairs[-1:] if dot.minor else pairs, matmul, accumulate=False)
        if dot.minor:
            self._multiply(dot.minor.name, pairs[:-1], matmul, accumulate=True)
        self.line(f"{var} = tl.fma({var}_step, 1.0, {var})")  # Triton would move a plain sum into the matrix unit

    def _multiply(self, target: str, pairs: Sequence[str], matmul: Matmul, accumulate: bool) -> None:
        precision = f', input_precision="{"tf32" if matmul.is_tf32 else "ieee"}"' if matmul.operands == FLOAT else ""
        for number, pair in enumerate(pairs):
            self.line(f"{target} = tl.dot({pair}{f', {target}' if accumulate or number else ''}{precision})")

    def _factors(self, matmul: Matmul) -> list[list[tuple[Value, Frame]]]:
        """Of each product, in the order in which the matrix unit takes them."""
        (rows, columns), depth = self._sides(matmul), (matmul.depth,)
        pairs = (pair[::-1] if self.program.schedule.swap else pair for pair in matmul.products)
        return [[(a, (rows, depth)), (b, (depth, columns))] for a, b in pairs]

    def _operand(self, value: Value, frame: Frame, matmul: Matmul) -> str:
        key = frame, value, matmul.operands
        if key not in self.names:
            outside, self._frame = self._frame, frame
            if fetch := self._fetches.get((value, frame)):
                text = fetch()
            elif isinstance(value, Load) and value.buffer.dtype == matmul.operands:
                box = box_of(value, matmul, self.tilings)
                self._padded = box.padded if box and box.contiguous is not matmul.depth else {}
                text, self._padded = self._load(value), {}
            else:
                self._load_runs(value, matmul.depth)
                exact = self._before_rounding(value, matmul.operands)
                text = self._two_at_a_time(value, matmul) or self._spread(exact, frozenset().union(*frame))
                if inside := self._all(self._inside([matmul.depth])):
                    text = f"tl.where({inside}, {text}, 0.0)"
                text += f".to({type_of(matmul.operands)})"
            self.names[key] = self._named(text)
            self._frame = outside
        return self.names[key]

    def _inside(self, axes: Iterable[Axis]) -> list[str]:
        """A mask that ends within a vector would make threads load one element at a time."""
        axes = set(axes)
        ends = {axis: end for axis, end in self._padded.items() if axis in axes and self.tilings[axis].is_ragged}
        return [*super()._inside(axes - ends.keys()), *(f"({self._axis(a)} < {self._index(ends[a])})" for a in ends)]

    def _sides(self, matmul: Matmul) -> Frame:
        sides = self._side(matmul.rows), self._side(matmul.columns)
        return sides[::-1] if self.program.schedule.swap else sides

    def _side(self, axes: frozenset[Axis]) -> tuple[Axis, ...]:
        """A pool's window goes outermost, where its members fall to one thread, unless that tears the weights' rows."""
        second = find([self.program.nest.matmuls[0].products[0][1]], Load)
        short = [a for a in windows(self.program.nest, axes) if not any(step(x.offset, a) == 1 for x in second)]
        return tuple(sorted(self.program.tiled(axes), key=lambda axis: axis not in short))
