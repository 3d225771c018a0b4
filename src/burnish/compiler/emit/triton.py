"""Prints a tile program as Triton."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from burnish.compiler.emit.triton_dot import Dots
from burnish.compiler.emit.triton_scan import Scans
from burnish.compiler.emit.triton_tables import Tables
from burnish.compiler.emit.triton_values import is_wide, literal, type_of
from burnish.compiler.emit.writer import first_position, grouped, trip_limits
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import Node, find, walk
from burnish.compiler.ir.reducers import identity
from burnish.compiler.ir.values import Const, Load, Lookup
from burnish.compiler.matvec import is_matrix_vector, matrices_of, scales_of
from burnish.compiler.tiles import (
    Assign,
    Clearing,
    Dot,
    Fold,
    Loop,
    Program,
    Running,
    Span,
    Statement,
    When,
    operands,
    statements,
)
from burnish.compiler.unroll import first_of_each_row

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
MOST_EARLY_LOADS = 5  # of an epilogue; more would take the registers of the main loop
MARKS = """
@triton.jit
def count_marked(marks, bits: tl.constexpr, tiles: tl.constexpr, first, stop):
    part = tl.arange(0, 64)  # of the keys: a tile of several bits, or a bit's several tiles
    is_marked = (marks >> tl.minimum(part * bits, 63)) << (64 - bits) != 0
    inside = tl.minimum(part * tiles + tiles, stop) - tl.maximum(part * tiles, first)
    return tl.sum(tl.where(is_marked, tl.maximum(inside, 0), 0))


@triton.jit
def next_marked(marks, stretch: tl.constexpr, tile: tl.constexpr, trip):
    low = tl.minimum(trip * tile // stretch, 63)
    rest = marks >> low
    exponent = (rest & -rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255  # of the lowest bit that is set
    return tl.maximum(trip, (low + exponent - 127) * stretch // tile)
"""


def emit(program: Program, name: str) -> str:
    return Triton(program).source(name)


class Triton(Scans, Dots, Tables):
    _is_rare = False  # whether this is code that few tiles run

    def source(self, name: str) -> str:
        for variable, size in self.sizes.items():
            if not is_wide(Index.of(variable)):
                self.line(f"{size} = tl.cast({size}, tl.int32)")
        self._programs()
        parameters = ", ".join([*self.buffers.values(), *self.sizes.values()])
        kernel = [f"\n@triton.jit\ndef {name}({parameters}):", *self.lines, ""]
        return "\n".join([HEADER, *self._definitions(), *self._functions, *kernel])

    def _programs(self) -> None:
        if not self.program.nest.inner:
            self._describe_boxes()
        if resident := self.program.schedule.resident:
            count = self._index(self.program.number.extent)
            flatten = ", flatten=True" * self.program.schedule.is_flattened
            with self.block(f"for program in tl.range(tl.program_id(0), {count}, {resident}{flatten}):"):
                self._program()
        else:
            if self.program.blocks:
                self.line("program = tl.program_id(0)")
            self._program()

    def _program(self) -> None:
        for block, place in self.program.blocks.items():
            self.line(f"{block} = {self._index(place)}")
        for tiling in self.tilings.values():
            if tiling.block and not tiling.is_looped:
                self.line(f"{tiling.start} = {self._index(first_position(tiling))}")
        if self.program.nest.matmuls:
            self._prepare_epilogue()
            self._prepare_chain()
        elif is_matrix_vector(self.program.nest):
            self._fetch_first()
        self._body(self.program.body)

    def _fetch_first(self) -> None:
        """A program that multiplies by a vector is brief, and would otherwise wait for each of its loads in turn.

        The matrices lead: they take longest, and do not depend on the kernel that makes the vector. Their scales come
        even earlier, since Triton moves a product of two tiles to the threads of the one that was loaded last.
        """
        nest, looped = self.program.nest, {axis for axis, tiling in self.tilings.items() if tiling.is_looped}
        matrices = [matrix for each in nest.reduces for matrix in matrices_of(each)]
        for load in dict.fromkeys([*scales_of(nest), *matrices, *nest.loads]):
            if looped.isdisjoint(load.free) and not find([load], Lookup):
                self._fetched[load] = self._named(self._load(load))

    def _prepare_epilogue(self) -> None:
        """Tiles as large as the sums keep their frame, or Triton may move them between threads to suit a rare branch.

        Biases and scales are loaded first, since after the main loop there is no work left to hide the wait.
        """
        nest = self.program.nest
        sides, tiled = self._sides(nest.matmuls[0]), self.program.tiled(nest.matmuls[0].reduce.free)
        looped = {axis for axis, tiling in self.tilings.items() if tiling.is_looped}
        has_room = sum(isinstance(node, Load) for node in nest.epilogue) <= MOST_EARLY_LOADS
        for statement in statements(self.program.body):
            is_full = isinstance(statement, Assign) and self.program.tiled(statement.vars[0].free) == tiled
            if isinstance(statement, Assign) and is_full:
                self._own_frames = dict.fromkeys(statement.vars, sides) | self._own_frames
            with self._framed(sides if is_full else self._main):
                for load in find(operands(statement), Load) if has_room else ():
                    is_vector = any(load.free.isdisjoint(side) for side in sides) and not find([load], Lookup)
                    if is_vector and load.free <= nest.matmuls[0].reduce.free - looped and load in nest.epilogue:
                        self._value(load)

    def _body(self, body: Sequence[Statement]) -> None:
        if self.program.schedule.unroll and self.program.schedule.stages > 1:
            self._fetch_ahead(body)
        for place, statement in enumerate(body):
            match statement:
                case Assign():
                    self._assign(statement)
                case Fold():
                    with self._framed(self._frame_of(statement)):
                        self._fold(statement)
                case Running():
                    self._running(statement)
                case Dot():
                    self._dot(statement)
                case Store():
                    # No load may move above a store, so all members of a patch are computed before the first leaves.
                    for other in takewhile(lambda each: isinstance(each, Store), body[place:]):
                        if isinstance(other, Store) and other.buffer == statement.buffer:
                            self._stored(other)
                    self._store(statement)
                case Loop():
                    self._loop(statement)
                case When(condition, inner):
                    found = self._all([self._value(condition), *self._inside(condition.free)])
                    with self.block(f"if tl.max(({found}).to(tl.int32)) > 0:"):
                        was_rare, self._is_rare = self._is_rare, statement.is_rare
                        self._body(inner)
                        self._is_rare = was_rare

    def _fetch_ahead(self, body: Sequence[Statement]) -> None:
        """To save registers the assembler would wait for each row of a patch in turn. But it heeds a barrier."""
        if len(first := first_of_each_row(_loads_of(body))) > 1:
            for load in first:
                self._value(load)
            self.line("tl.debug_barrier()")

    def _loop(self, loop: Loop) -> None:
        """Triton overlaps loads with work only in an innermost loop, so a matmul's steps and depth share one."""
        if loop.span and loop.span.marks:
            self._loop_over_marks(loop, loop.span)
            return
        if loop.span and loop.span.clearing:
            self._loop_around_clearing(loop, loop.span, loop.span.clearing)
            return
        loops = [loop]
        while len(loops[-1].body) == 1 and isinstance(inner := loops[-1].body[0], Loop):
            loops.append(inner)
        loops = loops if all(isinstance(statement, Dot) for statement in loops[-1].body) else [loop]
        counts = [self._trips(each) for each in loops]
        trip, stages = f"{loop.axis}_trip", self._stages()
        bounds = self._spanned(loop, loop.span) if loop.span else " * ".join(counts)
        with self.block(f"for {trip} in tl.range({bounds}{stages}):"):
            for each, count in reversed(list(zip(loops, counts, strict=True))):
                divisor = f"tl.maximum({count}, 1)" if each.limit else count  # a loop of no trips still works ahead
                self._enter(each, trip if each is loop else f"{trip} % {divisor}", count)
                trip = f"{trip} // {divisor}"
            used = _loads_of(loops[-1].body)
            for scale in filter(used.__contains__, scales_of(self.program.nest)):
                self._value(scale)  # see `_fetch_first`
            self._body(loops[-1].body)

    def _stages(self) -> str:
        """Unless it is told to, Triton fetches ahead only for a matmul. Patches have their own way; rare code none."""
        schedule = self.program.schedule
        if schedule.stages > 1 and not (self.program.nest.matmuls or schedule.unroll):
            return f", num_stages={schedule.stages}"
        return ", num_stages=1" * self._is_rare

    def _spanned(self, loop: Loop, span: Span) -> str:
        first, stop, share = f"tl.max({span.first})", f"tl.max({span.stop})", self.tilings[loop.axis].block
        return f"{first} + {share}, {stop}, {self._index(share.extent)}" if share else f"{first}, {stop}"

    def _loop_over_marks(self, loop: Loop, span: Span) -> None:
        """It jumps from one marked tile to the next. With a branch in its body, Triton would fetch nothing ahead."""
        tiling, trip, marks = self.tilings[loop.axis], f"{loop.axis}_trip", f"{loop.axis}_marks"
        bits, tiles = min(max(tiling.tile // span.stretch, 1), 64), max(span.stretch // tiling.tile, 1)
        self._functions += [MARKS] * (MARKS not in self._functions)
        self.line(f"{marks}, {trip} = tl.max({span.marks}), tl.max({span.first}) - 1")
        count = f"count_marked({marks}, {bits}, {tiles}, {trip} + 1, tl.max({span.stop}))"
        with self.block(f"for _ in tl.range({count}):"):
            self.line(f"{trip} = next_marked({marks}, {span.stretch}, {tiling.tile}, {trip} + 1)")
            self._enter(loop, trip, count)
            self._body(loop.body)

    def _loop_around_clearing(self, loop: Loop, span: Span, clearing: Clearing) -> None:
        """The few tiles that read the mask come last. Fetching those ahead would take the room of another program."""
        trip, first, stop = (f"{loop.axis}_{label}" for label in ("trip", "clear", "edge"))
        self.line(f"{first} = tl.max({clearing.first})")
        self.line(f"{stop} = tl.maximum(tl.max({clearing.stop}), {first})")
        with self.block(f"for {trip} in tl.range({first}, {stop}):"):
            self.names[clearing.buffer] = literal(clearing.usual)
            self._enter(loop, trip, self._trips(loop))
            self._body(loop.body)
        bounds = f"tl.max({span.first}), tl.max({span.stop}) - ({stop} - {first})"
        with self.block(f"for {trip} in tl.range({bounds}, num_stages=1):"):
            self._enter(loop, f"tl.where({trip} < {first}, {trip}, {trip} + {stop} - {first})", self._trips(loop))
            self._body(loop.body)

    def _trips(self, loop: Loop) -> str:
        limits = [self._index(limit) for limit in trip_limits(self.tilings[loop.axis], loop.limit)]
        return grouped(limits[0]) if len(limits) == 1 else f"tl.minimum({', '.join(limits)})"

    def _enter(self, loop: Loop, trip: str, trips: str) -> None:
        tiling = self.tilings[loop.axis]
        number = f"({trips} - 1 - {trip})" if loop.backwards else trip
        number = f"tl.cast({number}, tl.int64)" if is_wide(loop.axis.extent + tiling.tile) else number
        first = f"{self._index(first_position(tiling))} + " if tiling.block and not loop.span else ""
        self.line(f"{tiling.start} = {first}{number} * {tiling.tile}")

    def _assign(self, assign: Assign) -> None:
        texts = []
        with self._framed(self._own_frames.get(assign.vars[0], self._main)):
            inside = self._all(self._inside(assign.inside))
            for var, value in zip(assign.vars, assign.values, strict=True):
                if isinstance(value, Const):
                    texts.append(f"tl.full({self._shape(var.free)}, {literal(value)}, {type_of(var.dtype)})")
                else:
                    text = self._spread(value, var.free)
                    texts.append(f"tl.where({inside}, {text}, {var.name})" if inside else text)
            self._forget(assign)
        self.line(f"{', '.join(var.name for var in assign.vars)} = {', '.join(texts)}")

    def _forget(self, assign: Assign) -> None:
        """What it computed from the old values of its own variables. The same expression will mean the new ones."""
        stale: set[Node] = set(assign.vars)
        for node in walk(assign.values):
            if not stale.isdisjoint(node.children):
                stale.add(node)
                self.names.pop((self._frame, node), None)

    def _fold(self, fold: Fold) -> None:
        text = self._spread(fold.value, fold.var.free | fold.axes)
        if inside := self._all(self._inside(fold.inside)):
            text = f"tl.where({inside}, {text}, {self._value(identity(fold.operation, fold.var.dtype))})"
        axes = self.program.tiled(fold.axes)[::-1]
        if self.program.nest.matmuls:  # the longest first, which leaves the least for threads to trade
            axes.sort(key=lambda axis: -self.tilings[axis].tile)
        dims = [self._frame.index((axis,)) for axis in axes]
        # A whole tile is folded in whatever order its threads hold it.
        for dim in dims if self.program.tiled(fold.var.free) or len(dims) < 2 else [None]:
            if fold.operation == "add":
                text = f"tl.sum({text}, {dim}, keep_dims=True)"
            else:
                text = f"tl.reduce({text}, {dim}, {self._combiner(fold.operation)}, keep_dims=True)"
        self.line(f"{fold.var.name} = {text}")

    def _stored(self, store: Store) -> str:
        return self._value(store.value if store.accumulate else self._before_rounding(store.value, store.buffer.dtype))

    def _store(self, store: Store) -> None:
        value, mask = self._stored(store), self._all([self._mask(store.mask), *self._inside(store.free)])
        arguments = f"{self._address(store)}, {value}{f', mask={mask}' if mask else ''}"
        self.line(f'tl.atomic_add({arguments}, sem="relaxed")' if store.accumulate else f"tl.store({arguments})")


def _loads_of(body: Sequence[Statement]) -> list[Load]:
    return find((root for statement in body for root in operands(statement)), Load)
