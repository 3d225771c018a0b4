"""Prints a tile program as C++. Each statement is a nest of loops over its tile, the innermost in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from burnish.compiler.emit.arrays import with_arrays
from burnish.compiler.emit.cpp_dot import Dots
from burnish.compiler.emit.cpp_scan import Scans
from burnish.compiler.emit.cpp_values import CALLS, INFIX, TYPES, Place, literal
from burnish.compiler.emit.writer import first_position, trip_limits
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Store, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import identity
from burnish.compiler.ir.values import Lookup, Value, op
from burnish.compiler.schedule.cpu_convolution import slides
from burnish.compiler.schedule.model import SMALL_KERNEL
from burnish.compiler.schedule.tiling import LONGEST_WINDOW
from burnish.compiler.tiles import Assign, Dot, Fold, Loop, Program, Running, Statement, Var, When
from burnish.core.device import Device

HEADER = "#define BURNISH_MOST_LANES {}\n#include <burnish/kernel.h>\n\nusing namespace burnish;\n"
LARGEST_WINDOW = 27  # elements that are combined in a register, one result at a time


def emit(program: Program, name: str, device: Device) -> str:
    return Cpp(with_arrays(program), device).source(name)


class Cpp(Scans, Dots):
    def source(self, name: str) -> str:
        nest = self.program.nest
        if nest.matmuls and not slides(nest):
            self.line(f'static_assert(PANEL == {self._panel}, "the weights were packed for another processor");')
        elif nest.matmuls:
            self.line(f'static_assert(LANES == {self._lanes_in_vector}, "the tiles were cut for another processor");')
        for position, (buffer, pointer) in enumerate(self.buffers.items()):
            kind = ("const " if buffer in nest.reads else "") + TYPES[buffer.dtype]
            self.line(f"auto* __restrict__ {pointer} = static_cast<{kind}*>(tensors[{position}]);")
        for position, size in enumerate(self.sizes.values()):
            self.line(f"const int64_t {size} = sizes[{position}];")
        self.line("int failed = 0;")
        self._programs()
        signature = f'extern "C" int {name}(void* const* tensors, const int64_t* sizes, int threads) {{'
        header = HEADER.format(self._lanes_in_vector)
        return "\n".join([header, signature, *self.lines, "    return failed;", "}", ""])

    def _programs(self) -> None:
        if self.program.number.extent.high > 1 and volume(self.tilings).high > SMALL_KERNEL:
            reduction = " reduction(| : failed)" * bool(find([self.program.nest], Lookup))
            self.lines.append(f"#pragma omp parallel for schedule(static) num_threads(threads){reduction}")
        self._each_program(self.program.body)

    def _each_program(self, body: Sequence[Statement]) -> None:
        count = self.index(self.program.number.extent)
        with self.block(f"for (int64_t program = 0; program < {count}; program++) {{", "}"):
            for block, place in self.program.blocks.items():
                self.line(f"const int64_t {block} = {self.index(place)};")
            for tiling in self.tilings.values():
                if not tiling.is_looped:
                    self._enter(tiling.axis, self.index(first_position(tiling)))
            self._body(body)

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
                    self._running(running)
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
        # A convolution's tile holds several phases, and leaves out the terms that each lacks.
        limits = [self.index(limit) for limit in trip_limits(tiling, None if self._strips else loop.limit)]
        trips = limits[0] if len(limits) == 1 else f"least({', '.join(limits)})"
        steps = f"{trips} - 1; {trip} >= 0; {trip}--" if loop.backwards else f"0; {trip} < {trips}; {trip}++"
        if span := loop.span:
            share, step = (f" + {tiling.block}", self.index(tiling.block.extent)) if tiling.block else ("", 1)
            steps = f"{span.first}[0]{share}; {trip} < {span.stop}[0]; {trip} += {step}"
        with self.block(f"for (int64_t {trip} = {steps}) {{", "}"):
            if span and span.marks:
                self.line(f"if (!is_marked({span.marks}[0], {span.stretch}, {trip}, {tiling.tile})) continue;")
            first = f"{self.index(first_position(tiling))} + " if tiling.block and not span else ""
            self._enter(loop.axis, f"{first}{trip} * {tiling.tile}")
            self._body(loop.body)

    def _assign(self, vars: Sequence[Var], values: Sequence[Value]) -> None:
        places = [self._declare(var) for var in vars]
        with self._over(vars[0].free):
            for place, text in zip(places, [self._result(value) for value in values], strict=True):
                self.write(place, text)

    def _store(self, stores: Sequence[Store]) -> None:
        if len(phases := {self._phase(store) for store in stores}) == 1 and (phase := phases.pop()):
            self._interleave(stores, phase)
            return
        with self._over(stores[0].free, in_vectors=not stores[0].accumulate):
            for store in stores:
                text, place = self._result(store.value), Place(self.buffers[store.buffer], store.offset)
                if store.accumulate:
                    self.line(f"{self.provided(store.mask)}atomic_add({self.address(place)}, {text});")
                else:
                    self.write(place, text, store.mask)

    def _phase(self, store: Store) -> Axis | None:
        """The short axis that fills the gaps which a store leaves between its lanes."""
        tiled = self.program.tiled(store.free)
        for axis in () if store.accumulate else tiled[:-1]:
            is_short = self.tilings[axis].tile == axis.extent.constant and axis.extent.high <= LONGEST_WINDOW
            if is_short and store.offset.stride(axis) is Index.of(1) and store.offset.stride(tiled[-1]) is axis.extent:
                return axis
        return None

    def _interleave(self, stores: Sequence[Store], phase: Axis) -> None:
        names = [self.fresh("parts") for _ in stores]
        with self._over(stores[0].free - {phase}):
            for store, name in zip(stores, names, strict=True):
                self.line(f"Loaded<{TYPES[store.buffer.dtype]}> {name}[{phase.extent}];")
                if store.mask.margins:
                    self.line(f"mask {name}_on[{phase.extent}];")
            with self._over([phase], in_vectors=False):
                for store, name in zip(stores, names, strict=True):
                    self.line(f"{name}[{phase}] = {self._result(store.value)};")
                    if store.mask.margins:
                        self.line(f"{name}_on[{phase}] = {self.active(store.mask)};")
            for store, name in zip(stores, names, strict=True):
                address = self.address(Place(self.buffers[store.buffer], store.offset - phase))
                lanes = f", {name}_on" if store.mask.margins else ", count" * self.has_tail
                self.line(f"interleave({address}, {name}{lanes});")

    def _fold(self, folds: Sequence[Fold]) -> None:
        vars, kept, reduced = [fold.var for fold in folds], folds[0].var.free, folds[0].axes
        identities = [identity(fold.operation, fold.var.dtype) for fold in folds]
        across = self.program.tiled(kept | reduced)[-1] not in kept  # else each lane has a result of its own
        is_window = volume(self.program.tiled(reduced)).high <= LARGEST_WINDOW
        if not across and not is_window and not slides(self.program.nest):  # so that memory is read in its order
            self._assign(vars, identities)
            with self._over(kept | reduced):
                for fold in folds:
                    self.write(self.arrays[fold.var], self._result(op(fold.operation, fold.var, fold.value)))
            return
        places = [self._declare(var) for var in vars]
        with self._over(kept, in_vectors=not across):
            for var, start in zip(vars, identities, strict=True):
                self.line(f"auto {var.name}_lanes = splat({literal(start)});")
            with self._over(reduced, in_vectors=across):
                for fold in folds:
                    lanes = f"{fold.var.name}_lanes"
                    text = _combined(fold.operation, lanes, self._result(fold.value))
                    text = f"select(first(count), {text}, {lanes})" if across and self.has_tail else text
                    self.line(f"{lanes} = {text};")
            for fold, place in zip(folds, places, strict=True):
                combine = f"[](auto a, auto b) {{ return {_combined(fold.operation, 'a', 'b')}; }}"
                self.write(place, f"across({fold.var.name}_lanes, {combine})" if across else f"{fold.var.name}_lanes")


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
