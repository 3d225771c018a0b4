"""The tile IR, which both emitters print.

A program is what one GPU block or one turn of a CPU thread runs. Its values are the IR's own expressions, read as
tiles: each stands for all points of the current tile along its free axes. Only reductions and stores need a place.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from burnish.compiler.ir.index import Axis, Coordinate, Index
from burnish.compiler.ir.nest import Matmul, Nest, Store
from burnish.compiler.ir.node import Node
from burnish.compiler.ir.reducers import Reducer, State
from burnish.compiler.ir.values import Buffer, Const, Value
from burnish.compiler.schedule.tiling import Schedule, Tilings


@dataclass(frozen=True, eq=False)
class Var(Value):
    """A tile that statements write. Only its own update reads it before its last write."""

    name: str
    dtype: torch.dtype
    axes: frozenset[Axis]

    @cached_property
    def free(self) -> frozenset[Axis]:
        return self.axes

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Assign:
    """All at once. Lanes past the end of an axis in `inside` keep what they held."""

    vars: tuple[Var, ...]
    values: State
    inside: frozenset[Axis] = frozenset()


@dataclass(frozen=True)
class Fold:
    """Combines a tile along some of its axes, leaving out the lanes past the end of an axis in `inside`."""

    var: Var
    operation: str
    value: Value
    axes: frozenset[Axis]
    inside: frozenset[Axis]


@dataclass(frozen=True)
class Running:
    """In place, each lane's state becomes that of all the tile's lanes up to it along an axis."""

    vars: tuple[Var, ...]
    reducer: Reducer
    axis: Axis


@dataclass(frozen=True)
class Dot:
    """One tile of a matmul."""

    var: Var
    matmul: Matmul
    accumulate: bool
    minor: Var | None = None  # takes all products but the last, which are too small for that truncation to matter


@dataclass(frozen=True)
class Clearing:
    """The trips in which every element that is read of a buffer is the `usual` one."""

    first: Var
    stop: Var
    buffer: Buffer
    usual: Const


@dataclass(frozen=True)
class Span:
    """The trips of a loop that add anything. Programs that share the loop take them in turn."""

    first: Var
    stop: Var
    marks: Var | None = None  # a trip is left out unless a bit is set for one of the stretches that its tile meets
    stretch: int = 0
    clearing: Clearing | None = None


@dataclass(frozen=True)
class Loop:
    """Over the program's tiles along an axis."""

    axis: Axis
    body: tuple[Statement, ...]
    backwards: bool
    limit: Index | None = None  # from this trip on, the body adds nothing
    span: Span | None = None


@dataclass(frozen=True)
class When:
    """Runs if the condition holds anywhere in the tile."""

    condition: Value
    body: tuple[Statement, ...]
    is_rare: bool = True


Statement = Assign | Fold | Running | Dot | Store | Loop | When


@dataclass(frozen=True)
class Program:
    nest: Nest
    schedule: Schedule
    tilings: Tilings
    number: Coordinate  # which program this is
    blocks: dict[Coordinate, Index]  # its share of each divided axis, in terms of that number
    body: tuple[Statement, ...]

    def tiled(self, axes: Iterable[Axis]) -> list[Axis]:
        return sorted(axis for axis in axes if self.tilings[axis].tile > 1)


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from statements(statement.body)


def operands(statement: Statement) -> tuple[Node, ...]:
    """What it evaluates itself, apart from its body."""
    match statement:
        case Assign():
            return statement.values
        case Fold():
            return (statement.value,)
        case Dot():
            return statement.matmul.reduce.state
        case Store():
            return statement.children
        case When():
            return (statement.condition,)
    return ()
