"""Two passes over long rows in one launch, so close together that the second finds its row in the cache.

Many programs share a row. Each reduces its share, and the last to finish combines the partial states. Each then does
the second pass over the share of the program that lies a row and `lag` more before it. So a program waits only for
ones with lower numbers, and none of those waits before its own share is counted.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from burnish.compiler.ir.index import Coordinate, Index, dense_strides, flatten
from burnish.compiler.ir.nest import Nest, Store, volume
from burnish.compiler.ir.node import Node, replace_nodes
from burnish.compiler.ir.values import EVERYWHERE, INT, Buffer, Load, const
from burnish.compiler.schedule.stages import in_stages
from burnish.compiler.schedule.tiling import Schedule, Tiling, Tilings, power_of_two_above, programs
from burnish.compiler.tiles import Program, to_tiles

MOST_COMBINED = 1024  # partial states in one tile


@dataclass(frozen=True)
class Relay(Program):
    """Its nest and body are those of all its legs."""

    legs: tuple[Program, Program, Program]  # they reduce a share, combine a row's shares, and use the result
    counts: Buffer  # of each row's finished shares, and one more once they are combined
    shares: int  # of a row


def to_relay(nest: Nest, schedule: Schedule, tilings: Tilings, label: str) -> Relay:
    tilings = {axis: Tiling(axis, tiling.tile if axis in nest.shared else 1, 1) for axis, tiling in tilings.items()}
    rows = sorted(nest.parallel)
    shape = tuple(axis.extent for axis in rows)
    row = flatten([*map(Index.of, rows)], shape)
    totals = [store for store in nest.stores if not store.free & nest.shared]
    rest = Nest(tuple(store for store in nest.stores if store not in totals))
    results: dict[Node, Node] = {}
    for part in (part for reduce in rest.reduces for part in reduce.parts):
        buffer = Buffer(f"{label}_total{len(totals)}", shape, dense_strides(shape), part.dtype)
        totals.append(Store(buffer, row, part, None, EVERYWHERE))
        results[part] = Load(buffer, row, EVERYWHERE)
    first, second = in_stages(Nest(tuple(totals)), tilings, label)
    assert second, "a row fits one tile"
    one_row = {axis: Tiling(axis, 1, 1) for axis in second.axes}
    for axis in second.reduced:
        room = MOST_COMBINED // math.prod(tiling.tile for tiling in one_row.values())
        one_row[axis] = Tiling(axis, min(power_of_two_above(axis.extent.high), room))
    legs = (
        to_tiles(first, schedule, tilings),
        to_tiles(second, replace(schedule, lanewise=False), one_row),
        to_tiles(replace_nodes(rest, results), schedule, tilings),
    )
    counts = Buffer(f"{label}_counts", shape, dense_strides(shape), INT)
    stores = (*(store for leg in legs for store in leg.nest.stores), Store(counts, row, const(1, INT), row, EVERYWHERE))
    shares = programs(tilings) // volume(rows).typical
    number = Coordinate("program", Index.of(programs(tilings) + shares + schedule.lag))
    body = tuple(statement for leg in legs for statement in leg.body)
    return Relay(Nest(stores), schedule, one_row | tilings, number, legs[0].blocks, body, legs, counts, shares)
