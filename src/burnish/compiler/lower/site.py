"""What a lowering rule is given, and what it builds with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis, Index, dense_strides, flatten, product, total, unflatten
from burnish.compiler.ir.nest import Axes, Nest, Store
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import Reducer, State
from burnish.compiler.ir.values import EVERYWHERE, Buffer, Load, Op, Reduce, Value
from burnish.compiler.lower.recipe import Recipe
from burnish.core.device import Device
from burnish.core.precision import Precision

if TYPE_CHECKING:
    from burnish.compiler.lower.sweeps import Convolution

Point = tuple[Index, ...]
Shape = tuple[Index, ...]
ZERO, ONE = Index.of(0), Index.of(1)


class Unsupported(Exception):
    """The call stays with PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Tensor:
    """A function from an index to a value. Composing two costs no memory, which is all that elementwise fusion is."""

    def __init__(self, shape: Iterable[Index], dtype: torch.dtype, element: Callable[[Point], Value]) -> None:
        self.shape, self.dtype, self._element = tuple(shape), dtype, cache(element)
        self.buffer: Buffer | None = None  # if it is the whole of one

    @staticmethod
    def over(buffer: Buffer) -> Tensor:
        tensor = Tensor(buffer.shape, buffer.dtype, lambda at: Load(buffer, address(buffer, at), EVERYWHERE))
        tensor.buffer = buffer
        return tensor

    def __getitem__(self, at: Sequence[Index]) -> Value:
        """Broadcasts, as PyTorch does."""
        trailing = zip(at[len(at) - self.rank :], self.shape, strict=True)
        return self._element(tuple(ZERO if extent is ONE else position for position, extent in trailing))

    @property
    def anywhere(self) -> Point:
        """A point that stands for all, to look at an element's expression. Its axes belong in no nest."""
        return tuple(ZERO if extent is ONE else Index.of(Axis((dim,), extent)) for dim, extent in enumerate(self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_channels_last(self) -> bool:
        """Whether its second dimension runs through memory in smaller steps than its last."""
        at = self.anywhere
        offsets = [load.offset for load in find([self[at]], Load) if at[1].free | at[-1].free <= load.offset.free]
        return any(step(offset, a) < step(offset, b) for offset in offsets for a in at[1].free for b in at[-1].free)

    @property
    def is_dense(self) -> bool:
        """Whether it lies at the start of a buffer just as a copy of it would."""
        value = self[at := self.anywhere]
        if not isinstance(value, Load) or value.buffer.dtype != self.dtype:
            return False
        return value is Load(value.buffer, flatten(at, self.shape), EVERYWHERE)

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """As reductions read them: none means all."""
        listed = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return sorted(self.dim(dim) for dim in listed) if self.rank else []

    def reindexed(self, shape: Iterable[Index], source: Callable[[Point], Sequence[Index]]) -> Tensor:
        return Tensor(shape, self.dtype, lambda at: self[source(at)])

    def transposed(self) -> Tensor:
        return self.reindexed(_swapped(self.shape), _swapped)

    def reshaped(self, shape: Sequence[Index]) -> Tensor:
        def source(at: Point) -> Point:
            groups = _matching_groups(self.shape, tuple(shape))
            return sum((unflatten(flatten(at[new], shape[new]), self.shape[old]) for old, new in groups), ())

        return self.reindexed(shape, source)


@dataclass(frozen=True)
class Packing:
    """Of low-bit codes along a row; see `core/codes.py`."""

    group: int
    codes: int  # in a unit

    @property
    def units(self) -> int:
        return self.group // self.codes


@dataclass
class Lowering:
    """The nests made so far, in an order in which they can run."""

    device: Device
    precision: Precision = field(default_factory=Precision)
    recipe: Recipe = field(default_factory=Recipe)
    axes: Axes = field(default_factory=Axes)
    nests: list[Nest] = field(default_factory=list)
    apart: set[str] = field(default_factory=set)  # the nests whose purpose is to store, and that must not be fused
    matmuls: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)
    packings: dict[Buffer, Packing] = field(default_factory=dict)  # by the words that hold them
    _vectors: dict[tuple[Shape, Value], Tensor] = field(default_factory=dict)
    _temporaries: int = 0

    @property
    def products(self) -> int:
        """How many matmuls and convolutions there have been."""
        return len(self.matmuls) + len(self.convolutions)

    def follows_a_product(self, x: Tensor) -> bool:
        derived: set[Buffer] = set()
        for nest in self.nests:
            if nest.matmuls or derived.intersection(nest.reads):
                derived.update(nest.writes)
        return any(load.buffer in derived for load in find([x[x.anywhere]], Load))

    def temporary(self, label: str, shape: Sequence[Index], dtype: torch.dtype, last: Collection[int] = ()) -> Buffer:
        """The dimensions in `last` lie innermost in its memory."""
        self._temporaries += 1
        order = sorted(range(len(shape)), key=lambda dim: dim in last)
        strides = dict(zip(order, dense_strides([shape[dim] for dim in order]), strict=True))
        return Buffer(f"{label}_{self._temporaries}", tuple(shape), tuple(strides[dim] for dim in sorted(order)), dtype)

    def add(self, *writes: tuple[Buffer, Sequence[Index], Value], turn: Index | None = None) -> list[Tensor]:
        self.nests.append(Nest(tuple(Store(to, address(to, at), value, turn, EVERYWHERE) for to, at, value in writes)))
        return [Tensor.over(buffer) for buffer, _, _ in writes]

    def store(self, tensor: Tensor, buffer: Buffer) -> Tensor:
        at = self.axes.over(buffer.shape)
        return self.add((buffer, at, tensor[at]))[0]

    def copy(self, label: str, tensor: Tensor, dtype: torch.dtype | None = None, last: Collection[int] = ()) -> Tensor:
        """In a `temporary`, by a kernel of its own."""
        stored = self.store(tensor, self.temporary(label, tensor.shape, dtype or tensor.dtype, last))
        self.keep_last_apart()
        return stored

    def worked_out(self, vector: Tensor) -> Tensor:
        """A copy, unless it is only loaded."""
        return self.copied_once(vector) if find([vector[vector.anywhere]], Op) else vector

    def copied_once(self, vector: Tensor) -> Tensor:
        """For all the products that read it."""
        if (key := (vector.shape, vector[vector.anywhere])) not in self._vectors:
            self._vectors[key] = self.copy("vector", vector)
        return self._vectors[key]

    def keep_last_apart(self) -> None:
        self.apart.add(self.nests[-1].name)

    def reduce(
        self,
        label: str,
        reducer: Reducer,
        shape: Shape,
        dims: Collection[int],
        state: Callable[[Point], State],
        last: Collection[int] = (),
    ) -> list[Tensor]:
        """Each member of the final state, with the reduced dimensions kept as ones."""
        kept = tuple(ONE if dim in dims else extent for dim, extent in enumerate(shape))
        at = self.axes.over(shape)
        axes = frozenset().union(*(at[dim].free for dim in dims))
        if not axes:
            return members(kept, state(at), state)
        outer = [ZERO if dim in dims else position for dim, position in enumerate(at)]
        parts = Reduce(reducer, axes, state(at)).parts
        return self.add(*((self.temporary(label, kept, part.dtype, last), outer, part) for part in parts))


@dataclass(frozen=True)
class Site:
    """One call being lowered. PyTorch has already worked out the shapes and types of its results."""

    lowering: Lowering
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    has_channels_last: bool = False  # the first result
    buffer: Buffer | None = None  # where the plan has that; None inside a decomposition

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    def result(self, element: Callable[[Point], Value]) -> Tensor:
        return Tensor(self.shape, self.dtype, element)


# Takes a site and the operator's arguments, and gives its leading results. It may raise `Unsupported`.
Rule = Callable[..., Tensor | Sequence[Tensor]]
R = TypeVar("R", bound=Callable[..., Any])


class Rules(dict[str, Rule]):
    """Rules by the name of their operator, such as "aten.add", for all of its overloads."""

    def lowers(self, *names: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.update({name if "." in name else f"aten.{name}": rule for name in names})
            return rule

        return register


def members(shape: Shape, like: Sequence[Value | Tensor], state: Callable[[Point], State]) -> list[Tensor]:
    """A tensor for each member of a state, of the types that those `like` it have."""
    return [Tensor(shape, part.dtype, lambda at, n=n: state(at)[n]) for n, part in enumerate(like)]  # type: ignore[misc]


def reduced(reducer: Reducer, over: Sequence[Index], term: Value) -> Value:
    """Over all axes of these indices. A dimension of one has none."""
    axes = frozenset().union(*(index.free for index in over))
    return Reduce(reducer, axes, (term,)).parts[0] if axes else term


def address(buffer: Buffer, at: Sequence[Index]) -> Index:
    return total(position * stride for position, stride in zip(at, buffer.strides, strict=True))


def replaced(at: Sequence[Index], dim: int, *positions: Index) -> Point:
    return (*at[:dim], *positions, *at[dim + 1 :])


def _swapped(at: Point) -> Point:
    return (*at[:-2], at[-1], at[-2])


def _matching_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements, so that a reshape touches no others."""
    ends = {product(new[:stop]): stop for stop in range(len(new))}
    cuts = [(0, 0)]
    for stop in range(1, len(old)):
        if (other := ends.get(product(old[:stop]), 0)) > cuts[-1][1]:
            cuts.append((stop, other))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]
