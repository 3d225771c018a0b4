"""Prints a recurrence as Triton. Weights and state stay in registers from step to step.

Programs that share a state pass it through memory, where each word is its own flag. Nothing promises that they run at
the same time, so one that has waited long stops waiting, and the last of its team to finish does all the work again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from burnish.compiler.emit.triton import HEADER
from burnish.compiler.emit.triton_values import Values, is_wide, type_of
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import find, replace_nodes, rewrite
from burnish.compiler.ir.values import FLOAT, Load, Mask, Value, masked
from burnish.compiler.lower.narrowing import to_tf32
from burnish.compiler.schedule.tiling import Tiling
from burnish.compiler.stepping import FIRST, InRegisters
from burnish.compiler.tiles import Assign, Dot, Loop, Statement, Var

# Looks at a state, each a trip to the cache. Doing the work again takes hundreds of times as long as the kernel, so a
# program outwaits the kernels of other streams that keep its team off the card.
PATIENCE = 1 << 16

ALONE = """\
program = tl.program_id(0)
advance(program // {size}, program % {size}, 0, {steps}, {arguments})"""

TOGETHER = """\
program = tl.program_id(0)
for tile in range(program // {size}, {tiles}, {teams}):
    patience = advance(tile, program % {size}, 0, {steps}, {patience}, {arguments})
    tl.debug_barrier()
    mark = tl.where(patience > 0, 1, 1 + 65536)
    marks = tl.atomic_add({arrivals} + tile, mark, sem="acq_rel") + mark
    if (marks % 65536 == {size}) & (marks > 65536):
        for step in range({steps}):
            for member in range({size}):
                advance(tile, member, step, step + 1, 0, {arguments})
                tl.debug_barrier()"""

WAIT = """\
{words} = {look}
is_missing = tl.min({words}.to(tl.uint32, bitcast=True)) == 0
looks = 0
while is_missing & (looks < patience):
    {words} = {look}
    is_missing = tl.min({words}.to(tl.uint32, bitcast=True)) == 0
    looks += 1
patience = tl.where(is_missing, 0, patience)"""


def emit(program: InRegisters, name: str) -> str:
    return _Recurrence(program).source(name)


class _Recurrence(Values):
    program: InRegisters

    def __init__(self, program: InRegisters) -> None:
        self._team, self._loop = program.team, program.team.loop
        lengths = self._team.slices, program.schedule.depth
        self._slice, self._within = (Axis((*self._loop.depth.path, n), Index.of(x)) for n, x in enumerate(lengths))
        whole = {axis: Tiling(axis, axis.extent.high) for axis in (self._slice, self._within)}
        super().__init__(replace(program, tilings=program.tilings | whole))
        self._main = self._frame = ((self._loop.row,), (self._loop.unit,))

    def source(self, name: str) -> str:
        program, team = self.program, self._team
        arguments = ", ".join([*self.buffers.values(), *self.sizes.values()])
        self._advance()
        advance, self.lines = self.lines, []
        for variable, size in self.sizes.items():
            if not is_wide(Index.of(variable)):
                self.line(f"{size} = tl.cast({size}, tl.int32)")
        text = (TOGETHER if team.relays else ALONE).format(
            size=team.size,
            steps=self._index(self._loop.time.extent),
            tiles=self._index(self.tilings[self._loop.row].tiles),
            teams=program.number.extent // team.size,
            patience=PATIENCE,
            arrivals=program.arrivals and self.buffers[program.arrivals],
            arguments=arguments,
        )
        for line in text.splitlines():
            self.line(line)
        functions = {f"advance(tile, member, {FIRST}, stop, {'patience, ' * team.relays}{arguments})": advance}
        functions[f"{name}({arguments})"] = self.lines
        own = ("\n".join([f"\n@triton.jit\ndef {head}:", *lines, ""]) for head, lines in functions.items())
        return "\n".join([HEADER, *self._definitions(), *own])

    def _advance(self) -> None:
        loop, team = self._loop, self._team
        for number in (FIRST, *["patience"] * team.relays):
            self.line(f"{number} = tl.cast({number}, tl.int32)")
        places = {loop.row: "tile", loop.lane: f"member // {team.shares}", loop.unit: f"member % {team.shares}"}
        for axis, place in (places | {loop.time: FIRST}).items():
            if not (tiling := self.tilings[axis]).is_whole:
                self.line(f"{tiling.start} = {place}{f' * {tiling.tile}' * (tiling.tile > 1)}")
        self._body(self.program.body)
        if team.relays:
            self.line("return patience")

    def _body(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Assign(vars, values):
                    texts = [f"tl.broadcast_to({self._value(x)}, {self._shape(vars[0].free)})" for x in values]
                    self.line(f"{', '.join(var.name for var in vars)} = {', '.join(texts)}")
                    self._forget(vars)
                case Store():
                    mask = self._all([self._mask(statement.mask), *self._inside(statement.free)])
                    value = self._value(statement.value)
                    self.line(f"tl.store({self._address(statement)}, {value}{f', mask={mask}' if mask else ''})")
                case Loop():
                    self._steps(statement)

    def _forget(self, vars: Sequence[Var]) -> None:
        """All that was computed from their old values."""
        for names in self.names.maps:
            for key in [key for key in names if isinstance(key, tuple) and set(vars) & set(find([key[1]], Var))]:
                del names[key]

    def _steps(self, steps: Loop) -> None:
        """What a step reads of its own is asked for a step ahead."""
        time = self._loop.time
        dots = [statement for statement in steps.body if isinstance(statement, Dot)]
        update, *stores = steps.body[len(dots) :]
        assert isinstance(update, Assign)
        weights = {factor: self._weights(factor) for dot in dots for _, factor in dot.matmul.products}
        loads = {load: self._value(load) for load in find(update.values, Load)}
        ahead = {load: Var(self.fresh("ahead"), FLOAT, load.free) for load in loads if time in load.free}
        for load, var in ahead.items():
            self.line(f"{var} = {loads[load]}")
        is_more = Mask.of([time.extent - 2 - time])
        self.line(f"step = {FIRST}")
        with self.block(
            "while step < stop:"
        ):  # in a `for`, Triton would fetch the weights from shared memory each time
            if not self.tilings[time].is_whole:
                self.line(f"{self.tilings[time].start} = step")
            coming = [self._value(masked(rewrite(load, {time: Index.of(time) + 1}.get), is_more)) for load in ahead]
            self._multiply(dots, weights)
            self._body([Assign(update.vars, tuple(replace_nodes(x, ahead) for x in update.values)), *stores])
            for var, name in zip(ahead.values(), coming, strict=True):
                self.line(f"{var} = {name}")
            self.line("step += 1")

    def _weights(self, load: Value) -> str:
        """[slice, unit, within]: a batch of matrices, which Triton spreads over the warps."""
        loop = self._loop
        depth = Index.of(self._slice) * self._within.extent + self._within
        value = masked(rewrite(load, {loop.depth: depth}.get), Mask.within(depth, loop.depth.extent))
        frame = ((self._slice,), (loop.unit,), (self._within,))
        with self._framed(frame[self._team.slices == 1 :]):
            rounded = self._value(to_tf32(value) if self._team.is_tf32 else value)
            return self._named(f"{rounded}.to({type_of(self._team.operands)})")

    def _multiply(self, dots: Sequence[Dot], weights: dict[Value, str]) -> None:
        """The lane below is ahead, so its products fill the time that this lane's own state takes to arrive."""
        team, begun = self._team, set()
        precision = f', input_precision="{"tf32" if team.is_tf32 else "ieee"}"' * (team.operands == FLOAT)
        for var in filter(None, (self._loop.below, self._loop.own)):
            state = self._sliced(self._awaited(var) if team.relays else self._kept())
            for sums, factor in ((dot.var, w) for dot in dots for x, w in dot.matmul.products if x is var):
                self.line(f"{sums} = tl.dot({weights[factor]}, {state}{f', {sums}' * (sums in begun)}{precision})")
                begun.add(sums)
        if team.slices > 1:
            self._add_slices([dot.var for dot in dots])
        for dot in dots if team.slices == 1 else ():
            self.line(f"{dot.var} = tl.trans({dot.var})")

    def _kept(self) -> str:
        state, inside = self._value(self.program.passed), self._all(self._inside([self._loop.unit]))
        return f"tl.where({inside}, {state}, 0.0)" if inside else state

    def _awaited(self, var: Var) -> str:
        load = self.program.awaited[var]
        with self._framed(((self._loop.row,), (self._loop.depth,))):
            mask = self._all([self._mask(load.mask), *self._inside(load.free)])
            rest = f", mask={self._named(mask)}, other=-1" if mask else ""
            text = WAIT.format(words=var, look=f"tl.load({self._named(self._address(load))}{rest}, volatile=True)")
        for line in text.splitlines():
            self.line(line)
        return f"(~{var}).to(tl.float32, bitcast=True)"

    def _sliced(self, state: str) -> str:
        """From [row, depth] to [slice, within, row]."""
        team, schedule = self._team, self.program.schedule
        state += f".to({type_of(team.operands)})" * (team.operands != FLOAT)
        sliced = f"tl.permute(tl.reshape({state}, {[schedule.rows, team.slices, schedule.depth]}), [1, 2, 0])"
        return self._named(sliced if team.slices > 1 else f"tl.trans({state})")

    def _add_slices(self, sums: Sequence[Var]) -> None:
        """One trade among the threads gives each all parts of its own sums. `tl.sum` would leave each warp a copy."""
        schedule, levels = self.program.schedule, (len(sums) - 1).bit_length()
        sums = [*sums, *sums[-1:] * (2**levels - len(sums))]  # tiles join in pairs
        halvings = self._team.slices.bit_length() - 1
        order = [2, 1, *range(3, 3 + levels), 0]
        shape = [schedule.rows, schedule.columns, *[2] * (levels + halvings)]
        self.line(f"sums = tl.reshape(tl.permute({_joined(sums)}, {order}), {shape})")
        for _ in range(halvings):
            self.line("even, odd = tl.split(sums)")
            self.line("sums = even + odd")
        self._split("sums", sums)

    def _split(self, joined: str, parts: Sequence[Var]) -> None:
        if len(parts) == 1:
            self.line(f"{parts[0]} = {joined}")
            return
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        names = [half[0].name if len(half) == 1 else self.fresh("pair") for half in halves]
        self.line(f"{', '.join(names)} = tl.split({joined})")
        for name, half in zip(names, halves, strict=True):
            if len(half) > 1:
                self._split(name, half)


def _joined(parts: Sequence[Var]) -> str:
    middle = len(parts) // 2
    return f"tl.join({_joined(parts[:middle])}, {_joined(parts[middle:])})" if middle else parts[0].name
