"""A loop over time with carried state. A step multiplies the state by weights, and updates it elementwise."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from burnish.compiler.ir.index import Axis, Index, dense_strides
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node
from burnish.compiler.ir.reducers import State
from burnish.compiler.ir.values import FLOAT, Buffer
from burnish.compiler.tiles import Var


@dataclass(frozen=True, eq=False)
class Recurrence(Nest):
    """Its stores hold `updated` values. One whose offset does not vary with time keeps the last.

    Rows are independent sequences. A lane has weights of its own: it is a direction, or a layer of a stack. The
    products are ordinary contractions over `depth`, of `own` and `below`: two views of the first state.
    """

    carried: tuple[Var, ...]
    initial: State
    updated: State
    own: Var  # as the step finds it
    below: Var | None  # as the same step leaves it in the lane below; zeros in the lowest
    time: Axis
    lane: Axis
    row: Axis
    unit: Axis
    depth: Axis

    @property
    def children(self) -> tuple[Node, ...]:
        return *self.stores, *self.updated, *self.initial, self.time, self.lane, self.row, self.unit

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        raise NotImplementedError("A recurrence is never fused. Rewrite its values.")

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """What it keeps in memory for itself is among its writes alone."""
        return tuple(dict.fromkeys(load.buffer for load in self.loads if load.buffer not in self.writes))

    def storing(self, stores: Iterable[Store]) -> Recurrence:
        return Recurrence(tuple(stores), *(getattr(self, each.name) for each in fields(self)[1:]))

    def is_at_each_step(self, store: Store) -> bool:
        return self.time in store.offset.free

    def scratch(self, name: str, slots: Index | int, dtype: Any = FLOAT) -> Buffer:
        """Room for one state, so many times over: [slot, lane, row, unit]."""
        shape = (Index.of(slots), self.lane.extent, self.row.extent, self.unit.extent)
        return Buffer(f"{self.name}_{name}", shape, dense_strides(shape), dtype)


def axes_of(steps: Index, lanes: Index, rows: Index, units: Index) -> list[Axis]:
    """In the order of a recurrence's fields. Each numbers its own, so that equal layers have one kernel."""
    return [Axis((number,), extent) for number, extent in enumerate((steps, lanes, rows, units, units))]
