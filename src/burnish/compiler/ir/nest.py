"""A nest: stores that share their axes. Lowering makes small ones, fusion joins them, and each becomes a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import torch

from burnish.compiler.ir.index import Axis, Index, product
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.reducers import Contraction
from burnish.compiler.ir.values import Buffer, Load, Op, Reduce, Value


@dataclass(frozen=True, eq=False)
class Store(Node):
    """Writes at every point of its free axes, rounding to the buffer's type.

    One with a `turn` adds to zeros, once for each value of that index, whether or not anything else varies with it.
    """

    buffer: Buffer
    offset: Index
    value: Value
    turn: Index | None

    @property
    def accumulate(self) -> bool:
        return self.turn is not None

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.offset, self.value) if self.turn is None else (self.offset, self.value, self.turn)

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Store(self.buffer, new(self.offset), new(self.value), self.turn and new(self.turn))


@dataclass(frozen=True, eq=False)
class Nest(Node):
    stores: tuple[Store, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.stores

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Nest(tuple(map(new, self.stores)))

    @property
    def name(self) -> str:
        return self.stores[0].buffer.name

    @cached_property
    def axes(self) -> list[Axis]:
        return sorted(find([self], Axis))

    @cached_property
    def loads(self) -> list[Load]:
        return find([self], Load)

    @cached_property
    def reduces(self) -> list[Reduce]:
        return find([self], Reduce)

    @cached_property
    def matmuls(self) -> list[Matmul]:
        """The one that the kernel is built around, and then its exact fallback if it has one."""
        return [matmul for reduce in self.reduces if (matmul := Matmul.of(reduce))]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.buffer for store in self.stores)

    @cached_property
    def contexts(self) -> dict[Node, frozenset[Axis]]:
        """For each node, the axes at whose every point something above asks for it."""
        contexts: dict[Node, frozenset[Axis]] = {store: store.free for store in self.stores}
        for node in reversed(list(walk(self.stores))):
            asked = node.free | node.axes if isinstance(node, Reduce) else contexts[node]
            for child in node.children:
                contexts[child] = contexts.get(child, frozenset()) | asked
        return contexts

    @cached_property
    def reduced(self) -> frozenset[Axis]:
        return frozenset().union(*(reduce.axes for reduce in self.reduces))

    @cached_property
    def shared(self) -> frozenset[Axis]:
        """Axes along which a reduction's result is broadcast. One program must cover each, or repeat the work."""
        return frozenset().union(*(self.contexts[reduce] - reduce.free for reduce in self.reduces))

    @cached_property
    def parallel(self) -> frozenset[Axis]:
        return self.free - self.reduced - self.shared

    @cached_property
    def outermost(self) -> list[Reduce]:
        """The reductions that lie in no other one."""
        nodes = walk([self], lambda node: () if isinstance(node, Reduce) else node.children)
        return [node for node in nodes if isinstance(node, Reduce)]

    @cached_property
    def splittable(self) -> frozenset[Axis]:
        """Reduced axes that programs can divide among them, each leaving a partial state for a second stage."""
        last = [reduce for reduce in self.outermost if not reduce.free & self.reduced]
        inner = (reduce.axes for reduce in self.reduces if reduce not in last)
        common = frozenset.intersection(*(reduce.axes for reduce in last)) if last else frozenset()
        return common.difference(self.shared, *inner)

    @cached_property
    def loop_order(self) -> list[Axis] | None:
        """Outermost first, with each reduction inside the loops over its free axes. None if there is no such order."""
        inside = {axis: {a for r in self.reduces if axis in r.axes for a in r.free} for axis in self.axes}
        order: list[Axis] = []
        while ready := [axis for axis in self.axes if axis not in order and inside[axis] <= set(order)]:
            order.append(ready[0])
        return order if len(order) == len(self.axes) else None

    @cached_property
    def accesses(self) -> list[Load | Store]:
        """Those that touch the most elements first."""
        return sorted([*self.stores, *self.loads], key=lambda access: -volume(access.offset.free).typical)

    def substituted(self, axes: Mapping[Axis, Index]) -> Nest:
        return rewrite(self, axes.get)


@dataclass(frozen=True)
class Matmul:
    """A contraction as a matrix unit sees it. Axes that both sides have, and that are not summed, are the batch."""

    reduce: Reduce
    products: tuple[tuple[Value, Value], ...]
    rows: frozenset[Axis]
    columns: frozenset[Axis]
    depth: Axis
    operands: torch.dtype

    @staticmethod
    def of(reduce: Reduce) -> Matmul | None:
        if not isinstance(reduce.reducer, Contraction) or len(reduce.axes) != 1:
            return None
        terms = list(walk(reduce.state, lambda node: node.args if _is(node, "add") else ()))
        factors = [node.args for node in terms if _is(node, "mul")]  # type: ignore[attr-defined]
        if len(factors) != sum(not _is(node, "add") for node in terms):
            return None
        left, right = (frozenset().union(*(value.free for value in side)) for side in zip(*factors, strict=True))
        (depth,) = reduce.axes
        rows, columns = left - right, right - left
        is_matrix = columns and depth in left & right
        return Matmul(reduce, tuple(factors), rows, columns, depth, reduce.reducer.operands) if is_matrix else None


class Axes:
    """A supply of axes that no other nest uses."""

    def __init__(self) -> None:
        self._numbers = count()

    def new(self, extent: Index) -> Axis:
        return Axis((next(self._numbers),), extent)

    def over(self, shape: Iterable[Index]) -> tuple[Index, ...]:
        """An index that runs over a shape. A dimension of one needs no axis."""
        return tuple(Index.of(0 if extent.constant == 1 else self.new(extent)) for extent in shape)


def volume(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def _is(node: Node, name: str) -> bool:
    return isinstance(node, Op) and node.name == name
