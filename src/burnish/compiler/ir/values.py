"""Scalar expressions over axes. A value is float32, int32, int64 or bool; narrower types exist only in buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from burnish.compiler.ir.index import Atom, Axis, Index, product, total
from burnish.compiler.ir.node import Node, rewrite, walk
from burnish.core.plan import digest

if TYPE_CHECKING:
    from burnish.compiler.ir.reducers import Reducer

FLOAT, INT, LONG, BOOL = torch.float32, torch.int32, torch.int64, torch.bool

# The type in which each type of buffer is computed on.
COMPUTED_AS = {
    **dict.fromkeys([FLOAT, torch.bfloat16, torch.float16], FLOAT),
    **dict.fromkeys([INT, torch.int16, torch.int8, torch.uint8], INT),
    LONG: LONG,
    BOOL: BOOL,
}

Number = bool | int | float


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    dtype: torch.dtype
    base: str | None = None  # another of the same layout, whose values it holds wherever nothing is stored

    @property
    def elements(self) -> Index:
        return product(self.shape)


class Value(Node):
    dtype: torch.dtype

    def __add__(self, other: Value | Number) -> Value:
        return op("add", self, other)

    def __sub__(self, other: Value | Number) -> Value:
        return op("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return op("sub", other, self)

    def __mul__(self, other: Value | Number) -> Value:
        return op("mul", self, other)

    def __truediv__(self, other: Value | Number) -> Value:
        """To within two ulps. `op("div", ...)` is the correctly rounded quotient."""
        return op("quotient", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return op("quotient", other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return op("abs", self)

    def __lt__(self, other: Value | Number) -> Value:
        return op("lt", self, other)

    def __le__(self, other: Value | Number) -> Value:
        return op("le", self, other)

    def __gt__(self, other: Value | Number) -> Value:
        return op("lt", other, self)

    def __ge__(self, other: Value | Number) -> Value:
        return op("le", other, self)

    def __and__(self, other: Value | Number) -> Value:
        return op("and", self, other)

    def __or__(self, other: Value | Number) -> Value:
        return op("or", self, other)

    def __invert__(self) -> Value:
        return op("not", self) if self.dtype == BOOL else op("xor", self, -1)

    def eq(self, other: Value | Number) -> Value:
        return op("eq", self, other)

    def ne(self, other: Value | Number) -> Value:
        return op("ne", self, other)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False)
class Const(Value):
    value: Number
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Position(Value):
    """An index, as a number."""

    index: Index
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return position(new(self.index), self.dtype)


@dataclass(frozen=True, eq=False)
class Mask(Value):
    """True where none of the margins is negative."""

    margins: tuple[Index, ...]
    dtype = BOOL

    @staticmethod
    def of(margins: Iterable[Index]) -> Mask:
        return Mask(tuple(margin for margin in dict.fromkeys(margins) if margin.low < 0))

    @staticmethod
    def within(index: Index, extent: Index) -> Mask:
        return Mask.of([index, extent - 1 - index])

    def meet(self, other: Mask) -> Mask:
        return Mask.of(self.margins + other.margins)

    @property
    def children(self) -> tuple[Node, ...]:
        return self.margins

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Mask.of(map(new, self.margins))


EVERYWHERE = Mask(())


@dataclass(frozen=True, eq=False)
class Load(Value):
    """Zero, and no access to memory, where the mask is false."""

    buffer: Buffer
    offset: Index
    mask: Mask

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return COMPUTED_AS[self.buffer.dtype]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.offset, self.mask

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Load(self.buffer, new(self.offset), new(self.mask))


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """A number, as an index. Where the mask is true, one outside the extent is an error, as it is in PyTorch."""

    value: Value
    extent: Index
    mask: Mask

    @property
    def children(self) -> tuple[Node, ...]:
        return self.value, self.mask

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return type(self)(new(self.value), self.extent, new(self.mask))

    @property
    def most(self) -> Index:
        return self.extent - 1

    @cached_property
    def label(self) -> str:
        return digest([_label(node) for node in walk(self.children)])[:6]

    def __str__(self) -> str:
        return f"lookup_{self.label}"


class Code(Lookup):
    """One that has too few bits to lie outside its extent."""


@dataclass(frozen=True, eq=False)
class Op(Value):
    """An elementwise operation. `narrow` rounds to the type `through`, and stays in the type that it is computed as."""

    name: str
    args: tuple[Value, ...]
    dtype: torch.dtype
    through: torch.dtype | None

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        if self.name == "cast":
            return cast(new(self.args[0]), self.dtype)
        if self.through is not None:
            return narrow(new(self.args[0]), self.through)
        return op(self.name, *map(new, self.args))


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Combines the states at all points of `axes` into one. Below it lies its prologue, above it its epilogue.

    An expression above may use the same axes again. That is how a norm says that it is one pass over one row.
    """

    reducer: Reducer
    axes: frozenset[Axis]
    state: tuple[Value, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return *sorted(self.axes), *self.state

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        axes = frozenset().union(*(new(axis).free for axis in self.axes))
        return type(self)(self.reducer, axes, tuple(map(new, self.state)))

    @cached_property
    def free(self) -> frozenset[Axis]:
        return frozenset().union(*(value.free for value in self.state)) - self.axes

    @property
    def parts(self) -> tuple[Value, ...]:
        return tuple(Part(self, number) for number in range(len(self.state)))


class Scan(Reduce):
    """A reduction along one axis that gives the state reached at each point. That axis is never split or reordered."""

    @cached_property
    def free(self) -> frozenset[Axis]:
        return self.axes.union(*(value.free for value in self.state))


class Repeated(Reduce):
    """One that is so short that each program does it for itself, rather than wait for another kernel."""


class Relative(Reduce):
    """At each point, `exp(score - peak)`, where the peak is over `axes`. It is only ever a factor of sums over them.

    So a loop may take the peak of the tiles so far, and rescale those sums whenever that rises.
    """

    @cached_property
    def free(self) -> frozenset[Axis]:
        return self.axes | self.state[0].free


@dataclass(frozen=True, eq=False)
class Part(Value):
    """One member of a reduction's final state."""

    reduce: Reduce
    number: int

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.reduce.state[self.number].dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.reduce,)

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Part(new(self.reduce), self.number)


@dataclass(frozen=True, eq=False)
class Fallback(Value):
    """`fast` in a tile where `safe` is true throughout. Only other tiles compute `exact`, which is always right."""

    safe: Value
    fast: Value
    exact: Value
    dtype = FLOAT

    @property
    def children(self) -> tuple[Node, ...]:
        return self.safe, self.fast, self.exact

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Fallback(*map(new, self.children))


def const(value: Number, dtype: torch.dtype) -> Const:
    """The value after conversion to `dtype`, wrapping or rounding as PyTorch does."""
    widest = LONG if isinstance(value, int) and not dtype.is_floating_point else torch.float64
    return Const(torch.tensor(value, dtype=widest, device="cpu").to(dtype).item(), COMPUTED_AS[dtype])


def position(index: Index, dtype: torch.dtype = LONG) -> Value:
    if index.constant is not None:
        return const(index.constant, dtype)
    return cast(Position(index, LONG), dtype) if dtype == FLOAT else Position(index, dtype)


def op(name: str, *operands: Value | Number) -> Value:
    """Numbers take the type of the other operands. The condition of `where` comes first, and has no say in it."""
    typed = operands[1:] if name == "where" else operands
    dtype = next((x.dtype for x in typed if isinstance(x, Value)), FLOAT)
    args = tuple(x if isinstance(x, Value) else const(x, dtype) for x in operands)
    known = [x.value if isinstance(x, Const) else None for x in args]
    match name, known:
        case ("mul" | "div" | "quotient", [_, 1]):
            return args[0]
        case "mul", [1, _]:
            return args[1]
        case "add", _ if (nothing := const(-0.0, dtype)) in args:  # adding +0.0 would change the sign of a zero
            return args[0] if args[1] is nothing else args[1]
        case "where", [condition, _, _] if condition is not None or args[0] is EVERYWHERE:
            return args[2] if condition is False else args[1]
    if name in ("bitcast", "level"):
        dtype = INT if dtype == FLOAT else FLOAT
    return Op(name, args, BOOL if name in ("lt", "le", "eq", "ne") else dtype, None)


def where(condition: Value, then: Value | Number, otherwise: Value | Number) -> Value:
    return op("where", condition, then, otherwise)


def cast(value: Value | Number, dtype: torch.dtype) -> Value:
    """To the type that `dtype` is computed as, with no rounding to `dtype` itself."""
    dtype = COMPUTED_AS[dtype]
    if not isinstance(value, Value):
        return const(value, dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    return value.ne(0) if dtype == BOOL else Op("cast", (value,), dtype, None)


def narrow(value: Value | Number, dtype: torch.dtype) -> Value:
    """The value that a buffer of `dtype` would give back."""
    value = cast(value, dtype)
    if isinstance(value, Const):
        return const(value.value, dtype)
    already = value.dtype == dtype or (isinstance(value, Op) and value.through == dtype)
    return value if already else Op("narrow", (value,), value.dtype, dtype)


def masked(value: Value, mask: Mask, spares: Callable[[Load], bool] = lambda _: False) -> Value:
    """A value that means nothing where the mask is false, and touches no memory there but by the loads it `spares`."""

    def guard(node: Node) -> Node | None:
        if isinstance(node, Load) and not spares(node):
            return Load(node.buffer, node.offset, node.mask.meet(mask))
        return Lookup(node.value, node.extent, node.mask.meet(mask)) if type(node) is Lookup else None

    return rewrite(value, guard) if mask.margins else value


def padded(value: Value, mask: Mask, fill: Value | Number) -> Value:
    """`value` where the mask is true, and `fill` elsewhere."""
    if isinstance(value, Load) and not isinstance(fill, Value) and fill == 0:
        return masked(value, mask)
    # A mask would spread a broadcast operand, such as a norm's weights, over the whole tile.
    return where(mask, masked(value, mask, lambda load: not mask.free <= load.free and _is_in_bounds(load)), fill)


def _is_in_bounds(load: Load) -> bool:
    last = total((extent - 1) * stride for extent, stride in zip(load.buffer.shape, load.buffer.strides, strict=True))
    return load.offset.low >= 0 and (last - load.offset).low >= 0


def _label(node: Node) -> object:
    if isinstance(node, Index | Atom):
        return str(node)
    return getattr(node, "name", None) or getattr(node, "value", None) or (isinstance(node, Load) and node.buffer.name)
