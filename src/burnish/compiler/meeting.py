"""Reads a long row once, though it is used twice: many programs each hold a share of it in registers, and meet.

Each leaves its partial state in memory, waits for the others', combines them all, and goes on with what it holds.
Nothing promises that they run at the same time, so one that has waited long reduces every share itself.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from burnish.compiler.ir.index import Axis, Coordinate, Index
from burnish.compiler.ir.nest import Nest, Store, volume
from burnish.compiler.ir.node import Node, replace_nodes
from burnish.compiler.ir.values import EVERYWHERE, INT, Buffer, Load, Reduce, const
from burnish.compiler.placing import to_tiles
from burnish.compiler.schedule.tiling import Schedule, Tiling, Tilings, power_of_two_above, programs
from burnish.compiler.tiles import Program, Var


@dataclass(frozen=True)
class Meeting(Program):
    """Its nest has all that the launch reads and writes."""

    before: Program  # reduces one share
    combine: Program  # its number is a row's. It stores each total to a buffer that stands for the variable
    after: Program
    totals: tuple[Var, ...]
    arrivals: Buffer  # how many of each row's partial states are in memory


def to_meeting(nest: Nest, schedule: Schedule, tilings: Tilings, label: str) -> Meeting:
    tilings = {axis: Tiling(axis, tiling.tile if axis in nest.shared else 1, 1) for axis, tiling in tilings.items()}
    rows, count = volume(nest.parallel), Index.of(programs(tilings))
    share = Axis((len(nest.axes),), count // rows)
    program, row = (Index.of(Coordinate("program", extent)) for extent in (count, rows))
    partial: list[Store] = []
    combined: list[Store] = []
    totals: dict[Node, Var] = {}
    for reduce in nest.reduces:
        parts = reduce.parts
        buffers = [_array(f"{label}_partial{len(partial) + n}", count, p.dtype) for n, p in enumerate(parts)]
        states = tuple(Load(buffer, row * share.extent + share, EVERYWHERE) for buffer in buffers)
        whole = Reduce(reduce.reducer, frozenset([share]), states)
        for buffer, part, total in zip(buffers, parts, whole.parts, strict=True):
            totals[part] = Var(f"whole{len(totals)}", part.dtype, part.free)
            partial.append(Store(buffer, program, part, None, EVERYWHERE))
            combined.append(Store(_array(totals[part].name, rows, part.dtype), row, total, None, EVERYWHERE))
    before = to_tiles(Nest(tuple(partial)), schedule, tilings)
    combine = to_tiles(Nest(tuple(combined)), schedule, {share: Tiling(share, power_of_two_above(share.extent.high))})
    after = to_tiles(replace_nodes(nest, totals), schedule, tilings)
    arrivals = _array(f"{label}_arrivals", rows, INT)
    everything = Nest((*nest.stores, *partial, Store(arrivals, row, const(1, INT), program, EVERYWHERE)))
    legs = before, combine, after, tuple(totals.values()), arrivals
    return Meeting(everything, schedule, tilings, before.number, before.blocks, before.body + after.body, *legs)


def _array(name: str, length: Index, dtype: torch.dtype) -> Buffer:
    return Buffer(name, (length,), (Index.of(1),), dtype)
