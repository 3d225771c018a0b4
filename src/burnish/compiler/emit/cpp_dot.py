"""Prints one tile of a matmul or a convolution as a call of its C++ microkernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from burnish.compiler.axes import step
from burnish.compiler.emit.cpp_tiles import Tiles
from burnish.compiler.emit.cpp_values import Place
from burnish.compiler.ir.index import Axis, Coordinate, Index, flatten, total
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.node import find, rewrite
from burnish.compiler.ir.values import FLOAT, Load, Lookup, Value
from burnish.compiler.lower.matmul import panel_width
from burnish.compiler.schedule.cpu import TOO_FEW_TO_PACK
from burnish.compiler.schedule.cpu_convolution import Strips, loads_of, slides
from burnish.compiler.schedule.tiling import elements
from burnish.compiler.tiles import Dot, Program, Var, statements
from burnish.core.device import Device


class Dots(Tiles):
    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program, device)
        self._panel = panel_width(device)
        self._matrices = {s.var: s.matmul for s in statements(program.body) if isinstance(s, Dot)}
        self._strips = Strips.of(program.nest.matmuls[0], self.tilings, device.lanes) if slides(program.nest) else None

    def _layout(self, var: Var) -> tuple[int, Index]:
        if not (matmul := self._matrices.get(var)):
            return super()._layout(var)
        if strips := self._strips:
            run = total((Index.of(axis) - self.tilings[axis].start) * stride for axis, stride in strips.run.items())
            row, line = self._in_tile(strips.batch + strips.rows), self._in_tile(strips.lines)
            return strips.size(self.tilings), row * strips.row_pitch + line * strips.line_pitch + run
        rows, columns = self.program.tiled(matmul.rows), self.program.tiled(matmul.columns)
        pitch = self._pitch(matmul)
        return elements(self.tilings, rows) * pitch, self._in_tile(rows) * pitch + self._in_tile(columns)

    def _slide(self, dot: Dot, strips: Strips) -> None:
        summed, sums = dot.matmul.reduce.axes, self._declare(dot.var)
        weight, pixel = loads_of(dot.matmul)
        starts = {axis: self.tilings[axis].start for axis in (*strips.rows, *strips.run)}

        def parts(offset: Index) -> tuple[Index, Index]:
            """What depends on the term, and the rest at the start of the rows and of the run."""
            own = Index(tuple(term for term in offset.terms if Index((term,)).free & summed))
            return own, rewrite(offset - own, starts.get)

        (weight_term, weights), (pixel_term, pixels) = parts(weight.offset), parts(pixel.offset)
        line = self._in_tile(strips.lines) * strips.line_pitch
        length = " + ".join(["1", *(f"({self._count(axis)} - 1) * {stride}" for axis, stride in strips.run.items())])
        last = total((n - 1) * stride for n, stride in zip(pixel.buffer.shape, pixel.buffer.strides, strict=True))
        with self._over(strips.batch, in_vectors=False):
            self.line(f"Terms<{elements(self.tilings, summed)}> terms;")
            with self._over(summed, in_vectors=False):
                self.line(f"{self.provided(pixel.mask)}terms.add({self.index(weight_term)}, {self.index(pixel_term)});")
            self.line(f"Strips<{strips.row_pitch // self._lanes_in_vector}> strips;")
            with self._over(strips.lines, in_vectors=False):
                self.line(f"strips.add({self.index(pixels)}, {self.index(line)}, {length});")
            arguments = (
                self.address(Place(sums.pointer, parts(sums.offset - line)[1])),
                self.address(Place(self.buffers[weight.buffer], weights)),
                f"{self.buffers[pixel.buffer]}, {self.index(last + 1)}, {self._lines(strips.rows)}, strips, terms",
                str(dot.accumulate).lower(),
            )
            layout = f"{elements(self.tilings, strips.rows)}, {strips.row_pitch}, {strips.row_stride}"
            self.line(f"slide<{layout}>({', '.join(arguments)});")

    def _dot(self, dot: Dot) -> None:
        if self._strips:
            self._slide(dot, self._strips)
            return
        matmul, sums = dot.matmul, self._declare(dot.var)
        rows, columns = self.program.tiled(matmul.rows), self.program.tiled(matmul.columns)
        for number, (left, right) in enumerate(matmul.products):
            a, a_row = self._rows(left, rows, matmul.depth)
            if unpacked := self._unpacked(right, rows, columns, matmul.depth):
                function, (b, b_step) = "dot_of_lines", unpacked
            else:
                function = f"dot<{elements(self.tilings, rows)}, {elements(self.tilings, columns)}>"
                b, b_step = self._panels(right, columns, matmul)
            counts = ", ".join(self._lines(axes) for axes in (rows, columns, self.program.tiled([matmul.depth])))
            accumulate = str(dot.accumulate or number > 0).lower()
            operands = f"{sums.pointer}, {self._pitch(matmul)}, {a}, {self.index(a_row)}, {b}, {self.index(b_step)}"
            self.line(f"{function}({operands}, {counts}, {accumulate});")

    def _unpacked(
        self, value: Value, rows: Sequence[Axis], columns: Sequence[Axis], depth: Axis
    ) -> tuple[str, Index] | None:
        """The address of a second operand that runs along the depth, and its columns' stride, if rows are too few."""
        if elements(self.tilings, rows) > TOO_FEW_TO_PACK:
            return None
        if self._has_codes_along(value, depth):
            pitch = Index.of(self.tilings[depth].tile)
            offset, size = self._in_tile(columns) * pitch + depth, elements(self.tilings, [*columns, depth])
            return self._decoded(value, columns, depth, offset, size), pitch
        if not isinstance(value, Load) or value.mask.margins:
            return None
        stride = value.offset.stride(columns[0]) if len(columns) == 1 else None
        if not stride or value.offset.stride(depth) is not Index.of(1) or find([value], Lookup):
            return None
        corner = rewrite(value.offset, {axis: self.tilings[axis].start for axis in (*columns, depth)}.get)
        return self.address(Place(self.buffers[value.buffer], corner)), stride

    def _rows(self, value: Value, rows: Sequence[Axis], depth: Axis) -> tuple[str, Index]:
        """The first operand's address and the stride of its rows."""
        if isinstance(value, Load):
            stride = value.offset.stride(rows[-1]) if rows else Index.of(0)
            if stride and (address := self._in_place(value, self._line(rows) * stride + depth, rows)):
                return address, stride
        pitch = self.tilings[depth].tile
        if isinstance(value, Var) and self.arrays[value].offset is self._in_tile([*rows, depth]):
            return value.name, Index.of(pitch)
        offset = self._in_tile(rows) * pitch + self._in_tile([depth])
        return self._copied(value, [*rows, depth], offset, elements(self.tilings, rows) * pitch), Index.of(pitch)

    def _panels(self, value: Value, columns: Sequence[Axis], matmul: Matmul) -> tuple[str, Index]:
        """The second operand's address and the stride of its panels."""

        def packed(line: Index, depth: Index, stride: Index) -> Index:
            return line // self._panel * stride + depth * self._panel + line % self._panel

        depth, stride = matmul.depth, matmul.depth.extent * self._panel
        aligned = elements(self.tilings, columns) % self._panel == 0 or all(self.tilings[c].is_whole for c in columns)
        if isinstance(value, Load) and aligned:
            line = self._line(columns)
            if address := self._in_place(value, packed(line, Index.of(depth), stride), columns):
                return address, stride
        stride = Index.of(self.tilings[depth].tile * self._panel)
        offset = packed(self._in_tile(columns), self._in_tile([depth]), stride)
        size = self.tilings[depth].tile * self._pitch(matmul)
        if len(columns) == 1 and isinstance(value, Load) and value.offset.stride(columns[0]) is Index.of(1):
            return self._copied_along(value, columns[0], depth, offset, size), stride
        if len(columns) == 1 and self._has_codes_along(value, columns[0]):
            return self._decoded(value, [depth], columns[0], offset, size), stride
        return self._copied(value, [*columns, depth], offset, size), stride

    def _in_place(self, load: Load, layout: Index, lines: Sequence[Axis]) -> str | None:
        """The address of an operand's tile, if it already lies in memory as the microkernel reads it."""
        depths = {matmul.depth for matmul in self._matrices.values()}
        moving = {*lines, *depths}
        is_dense = not any(self.tilings[axis].is_ragged for axis in lines[1:])
        if load.buffer.dtype != FLOAT or load.mask.margins or not is_dense or (load.offset - layout).free & moving:
            return None
        corner = rewrite(load.offset, {axis: self.tilings[axis].start for axis in moving}.get)
        return self.address(Place(self.buffers[load.buffer], corner))

    def _copied(self, value: Value, axes: Sequence[Axis], offset: Index, size: int) -> str:
        name = self.fresh("operand")
        self.line(f"alignas(64) float {name}[{size}];")
        with self._over(axes):
            self.write(Place(name, offset), self._result(value))
        return name

    def _copied_along(self, load: Load, column: Axis, depth: Axis, offset: Index, size: int) -> str:
        """An operand that runs along its columns moves in whole vectors, none of which crosses a panel's edge."""
        name = self.fresh("operand")
        self.line(f"alignas(64) float {name}[{size}];")
        with self._over([depth], in_vectors=False), self._over([column]):
            self._streams.add(load)
            self.line(f"store({self.address(Place(name, offset))}, {self._result(load)});")
        return name

    def _has_codes_along(self, value: Value, axis: Axis) -> bool:
        is_even = self.tilings[axis].is_whole and axis.extent.exactly_over(self._lanes_in_vector) is not None
        codes = (load for load in find([value], Load) if load.buffer.dtype == torch.uint8)
        return is_even and not find([value], Var) and any(step(load.offset, axis) == 1 for load in codes)

    def _decoded(self, value: Value, outer: Sequence[Axis], axis: Axis, offset: Index, size: int) -> str:
        """Each vector lies within one group, which shows once the axis is written as vectors and their lanes."""
        name, lanes = self.fresh("operand"), Index.of(self._lanes_in_vector)
        vector, lane = Coordinate(f"{axis}_vector", axis.extent // lanes), Axis((*axis.path, 0), lanes)
        split = {axis: lanes * vector + lane}.get
        loop = f"for (int64_t {vector} = 0, {lane} = 0; {vector} < {self.index(vector.extent)}; {vector}++) {{"
        self.line(f"alignas(64) float {name}[{size}];")
        with self._over(outer, in_vectors=False), self.block(loop, "}"):
            self.along, self.has_tail = lane, False  # until the outer loops end
            self.write(Place(name, rewrite(offset, split)), self._result(rewrite(value, split)))
        return name

    def _line(self, axes: Sequence[Axis]) -> Index:
        return flatten([Index.of(axis) for axis in axes], [Index.of(self.tilings[axis].tile) for axis in axes])

    def _lines(self, axes: Sequence[Axis]) -> str:
        if len(axes) < 2:
            return self._count(axes[0]) if axes else "1"
        return f"{self._count(axes[0])} * {elements(self.tilings, axes[1:])}"

    def _pitch(self, matmul: Matmul) -> int:
        return math.ceil(elements(self.tilings, matmul.columns) / self._panel) * self._panel
