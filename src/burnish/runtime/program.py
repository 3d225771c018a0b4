"""Turns a plan into one Python function with no loop and no lookup in it."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch

from burnish.core import source
from burnish.core.device import Device
from burnish.core.plan import Call, Launch, Plan, Size, Step
from burnish.runtime import cpp, cuda, gpu, internals, limits, operators, reuse
from burnish.runtime.arena import Arena
from burnish.runtime.closing import with_copies_together
from burnish.runtime.memory import KERNEL_ALIGNMENT, conform, fill

# An integer that a kernel is given: an expression of the generated function, plus a constant.
Operand = tuple[str, int]
# Called as `allocator(shape, strides, dtype, device=...)`.
Allocator = Callable[..., torch.Tensor]


class Program:
    """The function for a plan. `constants` are the inputs that are bound once, and not passed at each call.

    In its source `v3` is a value, `v3_at` its address, and `v3_laid` the same value laid out as its spec says.
    The plan's own names never reach the source. One that `takes_sizes` is told the symbols' values, after its inputs.
    A `frugal` one allocates each value just before it is written, and frees it after its last use. One that is also
    `consuming` is given a list of its inputs, which it empties, and so frees those as well.
    One that is to be `recorded` may be given its arena's `block`. Its results may lie there, and it needs `no_grad`.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device,
        constants: Sequence[str] = (),
        allocator: Allocator | None = None,
        after_step: Callable[[Step], None] | None = None,
        takes_sizes: bool = False,
        frugal: bool = False,
        recorded: bool = False,
        consuming: bool = False,
    ) -> None:
        plan = reuse.in_place(plan, is_checked=allocator is not None)
        plan = plan if after_step else with_copies_together(plan)
        self._plan, self._device, self._allocator, self._after_step = plan, device, allocator, after_step
        self._updated = {name for step in plan.steps for name in step.writes if name in step.reads}
        self._totals = reuse.running_totals(plan)
        self._symbols = {symbol.name: f"s{number}" for number, symbol in enumerate(plan.symbols)}
        self._names = {name: f"v{number}" for number, name in enumerate(plan.names())} | self._symbols
        self.arena = Arena(replace(plan, steps=()) if allocator or frugal else plan, recorded)
        self._names |= {name: f"lent{number}" for name, number in self.arena.lent.items()}
        self._is_stepwise, self._is_recorded = bool(after_step or frugal or recorded), recorded
        self._scope: dict[str, Any] = {"torch": torch, "conform": conform, "threads": torch.get_num_threads}
        self._scope |= source.FUNCTIONS if plan.symbols else {}
        self._kernel_address = cache(cpp.address)
        self._constants, self._takes_sizes = dict.fromkeys(constants), takes_sizes
        self._inputs, self._is_consuming = set(plan.inputs), consuming
        self._setup: list[str] = []  # runs when the constants are bound
        self._body: list[str] = []
        self._addressed: set[str] = set()
        self._held: dict[str, set[str]] = {}  # the local variables that keep each value's memory
        self.source = self._write()
        self._code = compile(self.source, "<burnish plan>", "exec", dont_inherit=True)

    def bind(self, constants: Sequence[Any] = ()) -> Callable[..., tuple[Any, ...]]:
        scope = self._scope | dict(zip(map(self._name, self._constants), constants, strict=True))
        exec(self._code, scope)
        return scope.pop("run")  # a cycle through its globals would keep the weights until the collector runs

    def _write(self) -> str:
        plan, arena = self._plan, self.arena
        parameters = [name for name in plan.inputs if name not in self._constants]
        given = [self._name(name) for name in parameters]
        if self._is_consuming:
            self._emit(f"{source.group(list(map(self._hold, parameters, given)))} = given; given.clear()")
        self._bind_symbols(parameters)
        for name in (name for name in parameters if name in self._updated):  # a kernel may have to work on a copy
            self._emit(f"{self._name(name)}_given = {self._name(name)}")
        if any(isinstance(step, Launch) and self._is_on_card(step) for step in plan.steps):
            self._emit(f"stream = {self._share(internals.stream_getter(), 'stream')}({self._device.index:d})")
        block = "block" if self._is_recorded else "None"
        views = [f"lent{number}" for number in sorted(set(arena.lent.values()))]
        if arena.size and arena.stack:
            levels = [f"level{level}" for level in range(arena.stack.height)]
            frame, sizes = ", ".join(["_", "_", *levels, *views]), [block, *self._symbols.values()]
            self._emit(f"{frame} = frame = {self._share(arena.acquire_for, 'acquire')}({', '.join(sizes)})")
        elif arena.size:
            frame = ", ".join(["_", "arena", *views])
            self._emit(f"{frame} = frame = {self._share(arena.acquire, 'acquire')}({block})")
        self._write_steps()
        if arena.size and arena.is_kept:
            self._emit(f"{self._share(arena.idle.append, 'release')}(frame)")
        self._emit(f"return {source.group([self._name(name) for name in plan.outputs])}")
        extras = ["sizes"] * self._takes_sizes + ["block=None"] * self._is_recorded
        header = f"def run({', '.join([*(['given'] if self._is_consuming else given), *extras])}):"
        return "\n".join([*self._setup, header, *(f"    {line}" for line in self._body), ""])

    def _bind_symbols(self, parameters: Sequence[str]) -> None:
        shapes = {name: self._plan.specs[name].shape for name in parameters if name in self._plan.specs}
        for symbol, variable in self._symbols.items():
            if self._takes_sizes:
                self._emit(f"{variable} = sizes[{self._share(symbol, 'symbol')}]")
                continue
            name = next((name for name, shape in shapes.items() if symbol in shape), None)
            if name is None:
                raise source.malformed(f"no input has a dimension of size {symbol!r}")
            self._emit(f"{variable} = {self._name(name)}.shape[{shapes[name].index(symbol)}]")

    def _write_steps(self) -> None:
        batches = [[step] for step in self._plan.steps] if self._is_stepwise else _batches(self._plan.steps)
        last = {name: index for index, batch in enumerate(batches) for step in batch for name in step.reads}
        ends: dict[int, list[str]] = defaultdict(list)  # the values that no later batch needs
        written = {name: index for index, batch in enumerate(batches) for step in batch for name in step.writes}
        outputs = set(self._plan.outputs)  # `prepare` has one for each weight
        for name, index in (written | last).items():
            ends[max(index, written.get(name, 0))] += [name] * (name not in outputs)
        for index, batch in enumerate(batches):
            if isinstance(step := batch[0], Call):
                self._call(step)
            elif step.kernel.language == "cpp":
                self._drive(cast(list[Launch], batch))
            else:
                self._launch(step)
            if self._after_step:
                self._emit(f"{self._share(partial(self._after_step, step), 'after')}()")
            dead = [name for name in ends[index] if name in self._held]
            if dead and index + 1 < len(batches):
                self._emit(f"del {', '.join(variable for name in dead for variable in sorted(self._held.pop(name)))}")

    def _call(self, call: Call) -> None:
        if call.op == "aten.copy_.default" and len(call.reads) == 1 and call.reads[0] in self._updated & self._inputs:
            value = self._name(call.reads[0])  # onto itself, a copy only counts as a write
            self._addressed.difference_update(call.reads)
            return self._emit(f"{value} = {self._name(call.writes[0])} = {value}_given.copy_({value})")
        if self._allocator and operators.is_empty(call) and call.writes[0] in self._plan.specs:
            return self._allocate(call.writes[0], zeroed=False)
        is_placed = any(name in self.arena.offsets for name in call.writes)
        if is_placed and operators.is_empty(call):
            return None
        function = self._share(operators.function(call), call.operator.overloadpacket.__name__)
        if is_placed:
            return self._emit(f"{function}({source.arguments(call, self._name)}, out={self._name(call.writes[0])})")
        expression = f"{function}({source.arguments(call, self._name)})"
        if call.op == reuse.ADDING and call.reads[0] in self._totals:
            in_place = self._share(torch.ops.aten.addmm.dtype_out, "addmm")
            expression = f"{in_place}({source.arguments(call, self._name)}, out={self._name(call.reads[0])})"
        is_list = [isinstance(result.type, torch.ListType) for result in internals.schema(call.operator).returns]
        targets = ", ".join(self._hold(name, self._name(name)) for name in call.writes)
        if not targets:
            self._emit(expression)
        elif is_list == [False]:
            self._emit(f"{targets} = {expression}")
        elif len(is_list) > 1 and any(is_list):
            self._emit(f"{targets}, = {self._share(_flatten, 'flatten')}({expression})")
        else:
            self._emit(f"{targets}, = {expression}")
        if operators.mutated(call):  # a copy that was made for a kernel may now be stale
            self._addressed.intersection_update(self._constants)

    def _launch(self, launch: Launch) -> None:
        arguments = [_expression(operand) for operand in self._operands(launch)]
        grid = ", ".join(map(self._size, limits.extents(launch.grid)))
        if launch.kernel.language == "cuda":
            launcher, head = cuda.load(launch.kernel, self._device), f"({grid}), stream"
        elif self._is_on_card(launch):
            launcher, compiled = gpu.load(gpu.job_for(launch, self._plan, self._device), self._device)
            self._share(compiled, "kernel")
            metadata = self._share(compiled.packed_metadata, "metadata")
            head = f"{grid}, stream, {compiled.function:d}, {metadata}, None, None, None"
        else:
            from burnish.runtime import interpreter

            launcher, head = interpreter.load(gpu.job_for(launch, self._plan, self._device)), f"({grid})"
        if 0 not in limits.extents(launch.grid):  # the launchers themselves skip a grid that turns out empty
            self._emit(f"{self._share(launcher, 'launch')}({', '.join([head, *arguments])})")

    def _drive(self, launches: Sequence[Launch]) -> None:
        """One native call for them all. The table's layout is described in driver.cpp."""
        registers: dict[str, int] = {}
        table: list[int] = []
        if self._allocator:
            poison = Launch(replace(cpp.driver(), name="poison"), (), ())
            launches = [each for launch in launches for each in (poison, launch)]
        for launch in launches:
            table += [self._kernel_address(launch.kernel), len(launch.tensors), len(launch.sizes)]
            for base, offset in (self._integer(_blocks(launch)), *self._operands(launch)):
                table += [registers.setdefault(base, len(registers)), offset]
        if "drive" not in self._scope:
            self._scope["drive"] = cpp.load(cpp.driver())
        packed = self._share(struct.pack(f"{len(table) + 1}q", *table, 0), "table")
        pack = self._share(struct.Struct(f"{len(registers)}q").pack, "pack")
        error = self._share(partial(_index_error, [launch.kernel.name for launch in launches]), "error")
        self._emit(f"if failed := drive({packed}, {pack}({', '.join(registers)}), threads()): raise {error}(failed)")

    def _operands(self, launch: Launch) -> list[Operand]:
        """Allocates what a launch writes, and gives its addresses and sizes."""
        for name in launch.writes:
            if name in launch.reads:
                continue
            if name not in self.arena.offsets:
                self._allocate(name, zeroed=name in launch.zeroed)
            elif name in launch.zeroed:
                self._emit(f"{self._name(name)}.zero_()")
        for new, old in _copies(launch):
            self._emit(f"{self._share(fill, 'fill')}({self._name(new)}, {self._name(old)})")
        return [*map(self._address, launch.tensors), *map(self._integer, launch.sizes)]

    def _integer(self, size: Size) -> Operand:
        return ("0", size) if type(size) is int else (self._size(size), 0)

    def _allocate(self, name: str, zeroed: bool) -> None:
        where, given = self._plan.specs[name].device, self._allocator
        allocator = partial(given, device=where) if given else internals.allocator(torch.device(where).type)
        empty = self._share(allocator, "empty")
        value = self._hold(name, self._name(name))
        self._emit(f"{value} = {empty}({', '.join(self._layout(name))}){'.zero_()' * zeroed}")
        self._emit(f"{value}_at = {value}.data_ptr()")
        self._addressed.add(name)

    def _address(self, name: str) -> Operand:
        if name in self.arena.offsets:
            stack = self.arena.stack
            return (f"level{stack.levels[name]}", 0) if stack else ("arena", self.arena.offsets[name])
        value = self._name(name)
        if name not in self._addressed:
            self._addressed.add(name)
            shape, strides, dtype = self._layout(name)
            targets = f"{value} = {value}_laid" if name in self._updated else f"{value}_laid"
            conformed = f"{targets} = conform({value}, {shape}, {strides}, {dtype}); "
            conformed += f"{value}_at = {value}_laid.data_ptr()"
            if name in self._constants:
                self._setup.append(conformed)
            else:
                unfit = f"{value}_at % {KERNEL_ALIGNMENT} or {value}.stride() != {strides}"
                # The guards vouch for the type of an input, but not for what a backward plan is handed.
                if name not in self._inputs or self._is_stepwise:
                    unfit += f" or {value}.dtype is not {dtype}"
                self._emit(f"{self._hold(name, f'{value}_laid')} = None; {value}_at = {value}.data_ptr()")
                self._emit(f"if {unfit}: {conformed}")
        return f"{value}_at", 0

    def _layout(self, name: str) -> tuple[str, str, str]:
        spec = self._plan.specs[name]
        shape, strides = (source.group([self._size(size) for size in sizes]) for sizes in (spec.shape, spec.strides))
        return shape, strides, source.literal(spec.dtype, self._name)

    def _is_on_card(self, launch: Launch) -> bool:
        return any(self._plan.specs[name].device != "cpu" for name in launch.reads + launch.writes)

    def _size(self, size: Size) -> str:
        return source.size(size, self._symbols)

    def _name(self, name: str) -> str:
        return self._names.get(name) or f"({source.formula(name, self._symbols)})"

    def _hold(self, name: str, variable: str) -> str:
        self._held.setdefault(name, set()).add(variable)
        return variable

    def _share(self, value: Any, hint: str) -> str:
        """Makes an object visible to the function."""
        name = f"{hint if hint.isidentifier() else 'object'}_{len(self._scope)}"
        self._scope[name] = value
        return name

    def _emit(self, line: str) -> None:
        self._body.append(line)


def _batches(steps: Iterable[Step]) -> list[list[Step]]:
    """Each run of C++ launches together, and every other step alone. A copy must wait for the launches before it."""
    batches: list[list[Step]] = []
    is_open = False
    for step in steps:
        is_native = isinstance(step, Launch) and step.kernel.language == "cpp"
        if not (is_open and is_native) or _copies(step):
            batches.append([])
        batches[-1].append(step)
        is_open = is_native
    return batches


def _blocks(launch: Launch) -> Size:
    extents = limits.extents(launch.grid)
    return "*".join(f"({extent})" for extent in extents) if str in map(type, extents) else math.prod(extents)


def _copies(step: Step) -> list[tuple[str, str]]:
    return [(new, old) for new, old in step.resumed if new != old] if isinstance(step, Launch) else []


def _expression(operand: Operand) -> str:
    base, offset = operand
    return str(offset) if base == "0" else f"{base} + {offset}" if offset else base


def _flatten(results: Iterable[Any]) -> list[Any]:
    return [item for result in results for item in (result if isinstance(result, list) else [result])]


def _index_error(kernels: Sequence[str], failed: int) -> IndexError:
    return IndexError(f"index out of range in kernel {kernels[failed - 1]}")
