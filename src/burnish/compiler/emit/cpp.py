"""Prints a tile program as C++. Each statement is a nest of loops over its tile, the innermost in vectors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from burnish.compiler.emit.arrays import with_arrays
from burnish.compiler.emit.cpp_scan import print_running
from burnish.compiler.emit.cpp_values import CALLS, INFIX, TYPES, Place, Values, literal
from burnish.compiler.emit.writer import first_position, trip_limits
from burnish.compiler.ir.index import Axis, Index, flatten
from burnish.compiler.ir.nest import Matmul, Store, volume
from burnish.compiler.ir.node import find, rewrite
from burnish.compiler.ir.reducers import identity
from burnish.compiler.ir.values import FLOAT, Load, Lookup, Value, op
from burnish.compiler.lower.matmul import panel_width
from burnish.compiler.schedule.model import SMALL_KERNEL
from burnish.compiler.schedule.tiling import elements
from burnish.compiler.tiles import Assign, Dot, Fold, Loop, Program, Running, Statement, Var, When, statements
from burnish.core.device import Device

HEADER = "#include <burnish/kernel.h>\n\nusing namespace burnish;\n"


def emit(program: Program, name: str, device: Device) -> str:
    return _Cpp(with_arrays(program), device).source(name)


class _Cpp(Values):
    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program)
        self._lanes_in_vector, self._panel = device.lanes, panel_width(device)
        self._matrices = {s.var: s.matmul for s in statements(program.body) if isinstance(s, Dot)}

    def source(self, name: str) -> str:
        nest, number = self.program.nest, self.program.number
        if nest.matmuls:
            self.line(f'static_assert(PANEL == {self._panel}, "the weights were packed for another processor");')
        for position, (buffer, pointer) in enumerate(self.buffers.items()):
            kind = ("const " if buffer in nest.reads else "") + TYPES[buffer.dtype]
            self.line(f"auto* __restrict__ {pointer} = static_cast<{kind}*>(tensors[{position}]);")
        for position, size in enumerate(self.sizes.values()):
            self.line(f"const int64_t {size} = sizes[{position}];")
        self.line("int failed = 0;")
        if number.extent.high > 1 and volume(self.tilings).high > SMALL_KERNEL:
            reduction = " reduction(| : failed)" * bool(find([nest], Lookup))
            self.lines.append(f"#pragma omp parallel for schedule(static) num_threads(threads){reduction}")
        with self.block(f"for (int64_t program = 0; program < {self.index(number.extent)}; program++) {{", "}"):
            for block, place in self.program.blocks.items():
                self.line(f"const int64_t {block} = {self.index(place)};")
            for tiling in self.tilings.values():
                if not tiling.is_looped:
                    self._enter(tiling.axis, self.index(first_position(tiling)))
            self._body(self.program.body)
        signature = f'extern "C" int {name}(void* const* tensors, const int64_t* sizes, int threads) {{'
        return "\n".join([HEADER, signature, *self.lines, "    return failed;", "}", ""])

    def _enter(self, axis: Axis, start: str) -> None:
        """Says where the current tile lies along an axis."""
        tiling = self.tilings[axis]
        if not tiling.is_whole:
            self.line(f"const int64_t {tiling.start} = {start};")
        if tiling.tile == 1:
            self.line(f"const int64_t {axis} = {self.index(tiling.start)};")
        elif tiling.is_ragged:
            self.line(f"const int64_t {axis}_count = least({tiling.tile}, {self.index(axis.extent - tiling.start)});")

    def _count(self, axis: Axis) -> str:
        return f"{axis}_count" if self.tilings[axis].is_ragged else str(self.tilings[axis].tile)

    def _body(self, body: Sequence[Statement]) -> None:
        for run in _runs(body):
            match run[0]:
                case Assign() as assign:
                    self._assign(assign.vars, assign.values)
                case Fold():
                    self._fold([fold for fold in run if isinstance(fold, Fold)])
                case Store():
                    self._store([store for store in run if isinstance(store, Store)])
                case Running() as running:
                    print_running(self, running, self._over, self._lanes_in_vector)
                case Dot() as dot:
                    self._dot(dot)
                case Loop() as loop:
                    self._loop(loop)
                case When(condition, inner):
                    found = self.fresh("found")
                    self.line(f"bool {found} = false;")
                    with self._over(condition.free):
                        lanes = f" & {self.active()}" if self.along else ""
                        self.line(f"{found} |= any({self._result(condition)}{lanes});")
                    with self.block(f"if ({found}) {{", "}"):
                        self._body(inner)

    def _loop(self, loop: Loop) -> None:
        tiling, trip = self.tilings[loop.axis], f"{loop.axis}_trip"
        limits = [self.index(limit) for limit in trip_limits(tiling, loop.limit)]
        trips = limits[0] if len(limits) == 1 else f"least({', '.join(limits)})"
        steps = f"{trips} - 1; {trip} >= 0; {trip}--" if loop.backwards else f"0; {trip} < {trips}; {trip}++"
        with self.block(f"for (int64_t {trip} = {steps}) {{", "}"):
            first = f"{self.index(first_position(tiling))} + " if tiling.block else ""
            self._enter(loop.axis, f"{first}{trip} * {tiling.tile}")
            self._body(loop.body)

    @contextmanager
    def _over(self, axes: Iterable[Axis], in_vectors: bool = True) -> Iterator[None]:
        """Loops over the tile."""
        tiled = self.program.tiled(axes)
        with ExitStack() as blocks:
            if not tiled:
                blocks.enter_context(self.block("{", "}"))
            for axis in tiled:
                tiling, step = self.tilings[axis], f"{axis}++"
                start = self.index(tiling.start)
                stop = self._count(axis) if tiling.is_whole else f"{start} + {self._count(axis)}"
                if in_vectors and axis is tiled[-1]:
                    lengths = (Index.of(tiling.tile), axis.extent)
                    self.along, step = axis, f"{axis} += LANES"
                    self.has_tail = any(length.exactly_over(self._lanes_in_vector) is None for length in lengths)
                if self.has_tail:
                    opening = f"each_vector({start}, {stop}, [&](int64_t {axis}, int count) BURNISH_BODY {{"
                    blocks.enter_context(self.block(opening, "});"))
                else:
                    blocks.enter_context(self.block(f"for (int64_t {axis} = {start}; {axis} < {stop}; {step}) {{", "}"))
            yield
        self.along, self.has_tail = None, False

    def _result(self, value: Value) -> str:
        return self.value(value, as_vector=self.along is not None)

    def _declare(self, var: Var) -> Place:
        if var not in self.arrays:
            axes = self.program.tiled(var.free)
            size, offset = elements(self.tilings, axes), self._in_tile(axes)
            if matmul := self._matrices.get(var):
                rows, columns = self.program.tiled(matmul.rows), self.program.tiled(matmul.columns)
                size = elements(self.tilings, rows) * self._pitch(matmul)
                offset = self._in_tile(rows) * self._pitch(matmul) + self._in_tile(columns)
            self.line(f"alignas(64) {TYPES[var.dtype]} {var.name}[{size}];")
            self.arrays[var] = Place(var.name, offset)
        return self.arrays[var]

    def _in_tile(self, axes: Sequence[Axis]) -> Index:
        tilings = [self.tilings[axis] for axis in axes]
        return flatten([Index.of(t.axis) - t.start for t in tilings], [Index.of(t.tile) for t in tilings])

    def _assign(self, vars: Sequence[Var], values: Sequence[Value]) -> None:
        places = [self._declare(var) for var in vars]
        with self._over(vars[0].free):
            for place, text in zip(places, [self._result(value) for value in values], strict=True):
                self.write(place, text)

    def _store(self, stores: Sequence[Store]) -> None:
        with self._over(stores[0].free, in_vectors=not stores[0].accumulate):
            for store in stores:
                text, place = self._result(store.value), Place(self.buffers[store.buffer], store.offset)
                if store.accumulate:
                    self.line(f"{self.provided(store.mask)}atomic_add({self.address(place)}, {text});")
                else:
                    self.write(place, text, store.mask)

    def _fold(self, folds: Sequence[Fold]) -> None:
        vars, kept, reduced = [fold.var for fold in folds], folds[0].var.free, folds[0].axes
        identities = [identity(fold.operation, fold.var.dtype) for fold in folds]
        if self.program.tiled(kept | reduced)[-1] in kept:  # each lane has a result of its own
            self._assign(vars, identities)
            with self._over(kept | reduced):
                for fold in folds:
                    self.write(self.arrays[fold.var], self._result(op(fold.operation, fold.var, fold.value)))
            return
        places = [self._declare(var) for var in vars]
        with self._over(kept, in_vectors=False):
            for var, start in zip(vars, identities, strict=True):
                self.line(f"auto {var.name}_lanes = splat({literal(start)});")
            with self._over(reduced):
                for fold in folds:
                    lanes = f"{fold.var.name}_lanes"
                    text = _combined(fold.operation, lanes, self._result(fold.value))
                    self.line(f"{lanes} = {f'select(first(count), {text}, {lanes})' if self.has_tail else text};")
            for fold, place in zip(folds, places, strict=True):
                combine = f"[](auto a, auto b) {{ return {_combined(fold.operation, 'a', 'b')}; }}"
                self.write(place, f"across({fold.var.name}_lanes, {combine})")

    def _dot(self, dot: Dot) -> None:
        matmul, sums = dot.matmul, self._declare(dot.var)
        rows, columns = self.program.tiled(matmul.rows), self.program.tiled(matmul.columns)
        for number, (left, right) in enumerate(matmul.products):
            a, a_row = self._rows(left, rows, matmul.depth)
            b, b_panel = self._panels(right, columns, matmul)
            bounds = f"{elements(self.tilings, rows)}, {elements(self.tilings, columns)}"
            counts = ", ".join(self._lines(axes) for axes in (rows, columns, self.program.tiled([matmul.depth])))
            accumulate = str(dot.accumulate or number > 0).lower()
            operands = f"{sums.pointer}, {self._pitch(matmul)}, {a}, {self.index(a_row)}, {b}, {self.index(b_panel)}"
            self.line(f"dot<{bounds}>({operands}, {counts}, {accumulate});")

    def _rows(self, value: Value, rows: Sequence[Axis], depth: Axis) -> tuple[str, Index]:
        """The first operand's address and the stride of its rows."""
        if isinstance(value, Load):
            stride = value.offset.stride(rows[-1]) if rows else Index.of(0)
            if stride and (address := self._in_place(value, self._line(rows) * stride + depth, rows)):
                return address, stride
        pitch = self.tilings[depth].tile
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
        return self._copied(value, [*columns, depth], offset, self.tilings[depth].tile * self._pitch(matmul)), stride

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

    def _line(self, axes: Sequence[Axis]) -> Index:
        return flatten([Index.of(axis) for axis in axes], [Index.of(self.tilings[axis].tile) for axis in axes])

    def _lines(self, axes: Sequence[Axis]) -> str:
        if len(axes) < 2:
            return self._count(axes[0]) if axes else "1"
        return f"{self._count(axes[0])} * {elements(self.tilings, axes[1:])}"

    def _pitch(self, matmul: Matmul) -> int:
        return math.ceil(elements(self.tilings, matmul.columns) / self._panel) * self._panel


def _combined(operation: str, a: str, b: str) -> str:
    return f"{a} {INFIX[operation]} {b}" if operation in INFIX else f"{CALLS[operation]}({a}, {b})"


def _runs(body: Sequence[Statement]) -> list[list[Statement]]:
    """Neighbouring statements that one nest of loops can serve."""
    runs: list[list[Statement]] = []
    for statement in body:
        if runs and all(_can_follow(earlier, statement) for earlier in runs[-1]):
            runs[-1].append(statement)
        else:
            runs.append([statement])
    return runs


def _can_follow(a: Statement, b: Statement) -> bool:
    if isinstance(a, Fold) and isinstance(b, Fold):
        return (a.axes, a.var.free) == (b.axes, b.var.free) and a.var not in find([b.value], Var)
    return isinstance(a, Store) and isinstance(b, Store) and (a.free, a.accumulate) == (b.free, b.accumulate)
