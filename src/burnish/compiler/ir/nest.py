"""A nest: stores that share their axes. Lowering makes small ones, fusion joins them, and each becomes a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch

from burnish.compiler.ir.index import Axis, Index, product
from burnish.compiler.ir.node import Node, find, rewrite, walk
from burnish.compiler.ir.reducers import Chained, Contraction
from burnish.compiler.ir.values import Buffer, Const, Fallback, Load, Mask, Op, Reduce, Repeated, Scan, Value


@dataclass(frozen=True, eq=False)
class Store(Node):
    """Writes at every point of its free axes where the mask is true, rounding to the buffer's type.

    One with a `turn` adds to zeros, once for each value of that index, whether or not anything else varies with it.
    """

    buffer: Buffer
    offset: Index
    value: Value
    turn: Index | None
    mask: Mask

    @property
    def accumulate(self) -> bool:
        return self.turn is not None

    @property
    def children(self) -> tuple[Node, ...]:
        return self.offset, self.value, self.mask, *filter(None, [self.turn])

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Store(self.buffer, new(self.offset), new(self.value), self.turn and new(self.turn), new(self.mask))


@dataclass(frozen=True, eq=False)
class Nest(Node):
    stores: tuple[Store, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.stores

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Nest(tuple(map(new, self.stores)))

    def storing(self, stores: Iterable[Store]) -> Nest:
        """These in place of its own."""
        return Nest(tuple(stores))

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
        return [matmul for matmul in _matmuls(self.reduces) if matmul not in self.inner]

    @property
    def is_link(self) -> bool:
        """Whether its matmul may become part of a chain."""
        return bool(self.matmuls) and isinstance(self.matmuls[0].reduce.reducer, Chained)

    @cached_property
    def prologue(self) -> list[Reduce]:
        """The reductions in a matmul's operand. A nest that has any is a chain."""
        links = (reduce for reduce in self.reduces if isinstance(reduce.reducer, Chained))
        return find((value for link in links for value in link.state), Reduce)

    @cached_property
    def inner(self) -> list[Matmul]:
        """The matmuls among those, such as the one that gives attention its scores."""
        return _matmuls(self.prologue)

    def sums_apart(self, matmul: Matmul) -> bool:
        """Whether a tile's products are summed from zero first. A matrix unit truncates as it adds.

        That shows in float32, and in the halves that stand for it. A chain's 16-bit halves make a 16-bit result.
        """
        return len(matmul.products) > 1 and (matmul.operands == torch.float32 or not self.prologue)

    @cached_property
    def epilogue(self) -> list[Node]:
        """All that lies above its matmuls. An exact fallback is no part of that."""
        products = {matmul.reduce for matmul in self.matmuls}

        def above(node: Node) -> Iterable[Node]:
            return (node.safe, node.fast) if isinstance(node, Fallback) else () if node in products else node.children

        return list(walk([self], above))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def bases(self) -> tuple[str, ...]:
        """What it updates. It may do so in place, so it must not read them."""
        return tuple(buffer.base for buffer in self.writes if buffer.base)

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
    def scanned(self) -> frozenset[Axis]:
        return frozenset().union(*(reduce.axes for reduce in self.reduces if isinstance(reduce, Scan)))

    @cached_property
    def shared(self) -> frozenset[Axis]:
        """Axes along which a reduction's result is broadcast. One program must cover each, or repeat the work."""
        reduces = [node for node in self.epilogue if isinstance(node, Reduce)]
        axes = frozenset().union(*(r.axes if isinstance(r, Repeated) else self.contexts[r] - r.free for r in reduces))
        if self.prologue:  # a chain may walk what it sums over twice, but no more of its tile
            return axes.union(*(reduce.axes for reduce in self.prologue)) & self.matmuls[0].reduce.free
        return axes

    @cached_property
    def held(self) -> frozenset[Axis]:
        """Axes that one tile must cover: a loop over them would repeat a matmul, or have no place among the others."""
        if self.matmuls:
            return self.shared & self.matmuls[0].reduce.free
        return self.shared if self._ordered(frozenset()) is None else frozenset()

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
        looped = self.reduced if self.matmuls else self.reduced - self.held
        last = [reduce for reduce in self.outermost if not reduce.free & looped]
        inner = (reduce.axes for reduce in self.reduces if reduce not in last or reduce in self.prologue)
        common = frozenset.intersection(*(reduce.axes for reduce in last)) if last else frozenset()
        return common.difference(self.shared, *inner)

    @cached_property
    def loop_order(self) -> list[Axis] | None:
        """Outermost first, with each reduction inside the loops over its free axes. None if there is no such order."""
        return self._ordered(self.held)

    def _ordered(self, without: frozenset[Axis]) -> list[Axis] | None:
        axes = [axis for axis in self.axes if axis not in without]
        inside = {axis: {a for r in self.reduces if axis in r.axes for a in r.free - r.axes - without} for axis in axes}
        order: list[Axis] = []
        while ready := [axis for axis in axes if axis not in order and inside[axis] <= set(order)]:
            order.append(ready[0])
        return order if len(order) == len(axes) else None

    @cached_property
    def accesses(self) -> list[Load | Store]:
        """Those that touch the most elements first."""
        return sorted([*self.stores, *self.loads], key=lambda access: -volume(access.offset.free).typical)

    def substituted(self, axes: Mapping[Axis, Index]) -> Nest:
        return rewrite(self, axes.get)


class Clear(NamedTuple):
    """From a span's first term up to `stop`, all that a chain would read of its `mask` is the `usual` value."""

    stop: Load
    mask: Buffer
    usual: Const


@dataclass(frozen=True, eq=False)
class Spanned(Nest):
    """A chain whose reductions gain nothing from the terms before `first`, or from `stop` on.

    `marks` has a bit for each stretch of terms, which is clear if they gain nothing from that one either.
    """

    first: Load
    stop: Load
    marks: Load | None
    clear: Clear | None

    @property
    def children(self) -> tuple[Node, ...]:
        return *self.stores, self.first, self.stop, *filter(None, [self.marks, self.clear and self.clear.stop])

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        marks, clear = self.marks and new(self.marks), self.clear and self.clear._replace(stop=new(self.clear.stop))
        return Spanned(tuple(map(new, self.stores)), new(self.first), new(self.stop), marks, clear)

    def storing(self, stores: Iterable[Store]) -> Nest:
        return Spanned(tuple(stores), self.first, self.stop, self.marks, self.clear)

    def clear_unless(self, is_shared: bool) -> Clear | None:
        """Programs that share the terms take them in turn, in one loop."""
        return None if is_shared else self.clear

    @staticmethod
    def stretch(depth: Axis) -> int:
        """The terms for each of the 64 bits."""
        return 1 << ((depth.extent.high - 1) // 64).bit_length()


@dataclass(frozen=True)
class Matmul:
    """A contraction as a matrix unit sees it. Axes that both sides have, and that are not summed, are the batch.

    The unit sums along the last of the summed axes, the `depth`. Any others are steps, taken one point at a time.
    """

    reduce: Reduce
    products: tuple[tuple[Value, Value], ...]
    rows: frozenset[Axis]
    columns: frozenset[Axis]
    depth: Axis
    operands: torch.dtype

    @staticmethod
    def of(reduce: Reduce) -> Matmul | None:
        if not isinstance(reduce.reducer, Contraction):
            return None
        terms = list(walk(reduce.state, lambda node: node.args if _is(node, "add") else ()))
        factors = [node.args for node in terms if _is(node, "mul")]  # type: ignore[attr-defined]
        if len(factors) != sum(not _is(node, "add") for node in terms):
            return None
        left, right = (frozenset().union(*(value.free for value in side)) for side in zip(*factors, strict=True))
        depth = max(reduce.axes)
        rows, columns = left - right, right - left
        is_matrix = columns and reduce.axes <= left & right
        return Matmul(reduce, tuple(factors), rows, columns, depth, reduce.reducer.operands) if is_matrix else None

    @property
    def is_tf32(self) -> bool:
        return isinstance(self.reduce.reducer, Contraction) and self.reduce.reducer.is_tf32

    @cached_property
    def limits(self) -> dict[Axis, Index]:
        """For a step along which a mask makes the second factors zero from some point on, that point."""
        masks = [right.mask.margins if isinstance(right, Load) else () for _, right in self.products]
        batch = self.reduce.free - self.rows - self.columns
        return {
            axis: margin + axis + 1
            for margin in masks[0]
            for axis in self.reduce.axes - {self.depth}
            if all(margin in mask for mask in masks) and (margin + axis).free <= batch
        }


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


def _matmuls(reduces: Iterable[Reduce]) -> list[Matmul]:
    return [matmul for reduce in reduces if (matmul := Matmul.of(reduce))]


def _is(node: Node, name: str) -> bool:
    return isinstance(node, Op) and node.name == name
