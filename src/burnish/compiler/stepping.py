"""From a scheduled recurrence to tiles. A CPU keeps the state in memory, and a GPU in registers."""

from __future__ import annotations

from dataclasses import dataclass

from burnish.compiler.ir.index import Atom, Coordinate, Index
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, replace_nodes
from burnish.compiler.ir.values import EVERYWHERE, FLOAT, INT, Buffer, Load, Mask, Value, const, op, position, where
from burnish.compiler.lower.narrowing import to_tf32
from burnish.compiler.lower.site import address
from burnish.compiler.placing import to_tiles
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.schedule.recurrences import CpuRecurrences, GpuRecurrences, Team
from burnish.compiler.schedule.tiling import Schedule
from burnish.compiler.tiles import Assign, Dot, Loop, Program, Statement, Var
from burnish.core.device import Device


@dataclass(frozen=True)
class InMemory(Program):
    """All programs run `begin`, and then all run `step`, for each time in turn."""

    begin: tuple[Statement, ...]
    step: tuple[Statement, ...]


@dataclass(frozen=True)
class InRegisters(Program):
    """Its body takes one program's share of the state from the step `FIRST` on. The loop's operands are given apart."""

    team: Team
    passed: Value  # what the next step multiplies, in terms of the first state
    awaited: dict[Var, Load]  # where the operands' words arrive, if programs relay them
    arrivals: Buffer | None  # for each tile of rows, the programs that have finished and those that gave up


FIRST = "first"


def to_steps(loop: Recurrence, schedule: Schedule, device: Device) -> InMemory | InRegisters:
    if device.kind == "cuda":
        return _in_registers(loop, schedule, GpuRecurrences(device))
    return _in_memory(loop, schedule, CpuRecurrences(device))


def _in_memory(loop: Recurrence, schedule: Schedule, model: CpuRecurrences) -> InMemory:
    """Each state has two slots, of which a step reads one and writes the other."""
    time, point = Index.of(loop.time), (loop.lane, loop.row, loop.unit)
    buffers = [loop.scratch(var.name, 2) for var in loop.carried]
    loads: dict[Node, Node] = {
        var: _load(buffer, time % 2, *point) for var, buffer in zip(loop.carried, buffers, strict=True)
    }
    loads[loop.own] = _load(buffers[0], time % 2, loop.lane, loop.row, loop.depth)
    is_last = Mask.of([time + 1 - loop.time.extent])
    stores = [_store(buffer, x, (time + 1) % 2, *point) for buffer, x in zip(buffers, loop.updated, strict=True)]
    stores += [s if loop.is_at_each_step(s) else Store(s.buffer, s.offset, s.value, None, is_last) for s in loop.stores]
    nests = [
        Nest(tuple(_store(buffer, x, 0, *point) for buffer, x in zip(buffers, loop.initial, strict=True))),
        replace_nodes(Nest(tuple(stores)), loads),
    ]
    tilings = model.tilings(loop, schedule)
    begin, steps = (to_tiles(nest, schedule, tilings) for nest in nests)
    step = steps.body[0].body if tilings[loop.time].is_looped and isinstance(steps.body[0], Loop) else steps.body
    body = (*begin.body, Loop(loop.time, step, backwards=False))
    whole = loop.storing(nests[1].stores + nests[0].stores)
    return InMemory(whole, schedule, tilings, steps.number, steps.blocks, body, begin.body, step)


def _in_registers(loop: Recurrence, schedule: Schedule, model: GpuRecurrences) -> InRegisters:
    team, tilings = Team(loop, schedule), model.tilings(loop, schedule)
    time, lane, point = Index.of(loop.time), Index.of(loop.lane), (loop.lane, loop.row, loop.unit)
    sums = {m.reduce.parts[0]: Var(f"sums{n}", FLOAT, m.reduce.free) for n, m in enumerate(loop.matmuls)}
    states = dict(zip(loop.updated, loop.carried, strict=True))
    stores = [replace_nodes(store, states) for store in loop.stores]
    each = [store for store in stores if loop.is_at_each_step(store)]
    before: list[Store] = []
    after = [store for store in stores if store not in each]
    initial, awaited, arrivals, counts = loop.initial, {}, None, []
    passed = to_tf32(loop.carried[0]) if team.is_tf32 else loop.carried[0]
    tiles = tilings[loop.row].tiles
    if team.relays:
        # A word is the complement of a float's bits, so that zero can mean that it has not come.
        words, word = loop.scratch("words", loop.time.extent + 1, INT), ~op("bitcast", passed)
        first = Index.of(Coordinate(FIRST, loop.time.extent))
        before.append(_store(words, word, first, *point))
        each.insert(0, _store(words, word, time + 1, *point))
        awaited[loop.own] = _load(words, time, lane, loop.row, loop.depth)
        if loop.below:
            awaited[loop.below] = _load(words, time + 1, lane - 1, loop.row, loop.depth, mask=Mask.of([lane - 1]))
        parked = [loop.scratch(var.name, 1) for var in loop.carried]
        after += [_store(buffer, var, 0, *point) for buffer, var in zip(parked, loop.carried, strict=True)]
        is_start = position(first, INT).eq(0)
        initial = tuple(where(is_start, x, _load(to, 0, *point)) for x, to in zip(initial, parked, strict=True))
        arrivals = Buffer(f"{loop.name}_arrivals", (tiles,), (Index.of(1),), INT)
        counts = [Store(arrivals, Index.of(0), const(1, INT), lane, EVERYWHERE)]
        tiles = Index.of(min(model.teams(team), tiles.high))
    dots = (Dot(var, matmul, accumulate=False) for var, matmul in zip(sums.values(), loop.matmuls, strict=True))
    update = Assign(loop.carried, tuple(replace_nodes(value, sums) for value in loop.updated))
    steps = Loop(loop.time, (*dots, update, *each), backwards=False)
    body: tuple[Statement, ...] = (Assign(loop.carried, initial), *before, steps, *after)
    whole, number = loop.storing([*each, *after, *counts]), Coordinate("program", tiles * team.size)
    return InRegisters(whole, schedule, tilings, number, {}, body, team, passed, awaited, arrivals)


def _load(buffer: Buffer, *at: Index | Atom | int, mask: Mask = EVERYWHERE) -> Load:
    return Load(buffer, address(buffer, list(map(Index.of, at))), mask)


def _store(buffer: Buffer, value: Value, *at: Index | Atom | int) -> Store:
    return Store(buffer, address(buffer, list(map(Index.of, at))), value, None, EVERYWHERE)
