"""Integer expressions for extents, strides and addresses: polynomials over axes, symbols, quotients and remainders.

Views are nothing but these. The simplifier has one aim, which is that a reshape and its inverse cancel.
"""

from __future__ import annotations

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from burnish.compiler.ir.node import Node, walk
from burnish.core.plan import Size, Symbol


class Atom(Node):
    """A factor of a term. It is never negative."""

    @property
    def least(self) -> Index:
        return Index.of(0)

    @property
    def most(self) -> Index:
        """Its largest value, in symbols alone."""
        raise NotImplementedError

    @cached_property
    def rank(self) -> tuple[int, str]:
        """Sorts the same way in every process, so that generated source is stable."""
        return len(str(self)), str(self)


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """Runs from zero up to its extent."""

    path: tuple[int, ...]  # its number, and then which half of each split it is
    extent: Index

    @cached_property
    def free(self) -> frozenset[Axis]:
        return frozenset([self])

    @property
    def most(self) -> Index:
        return self.extent - 1

    def __lt__(self, other: Axis) -> bool:
        return self.path < other.path

    def __str__(self) -> str:
        return "i" + "_".join(map(str, self.path))


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    """A size that is known only at the call."""

    symbol: Symbol

    @property
    def least(self) -> Index:
        return Index.of(self)

    most = least

    def __str__(self) -> str:
        return self.symbol.name


@dataclass(frozen=True, eq=False)
class Coordinate(Atom):
    """A number that is the same for a whole tile, such as where it starts."""

    name: str
    extent: Index

    @property
    def most(self) -> Index:
        return self.extent - 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Division(Atom):
    """The numerator is never negative, so flooring and truncating agree."""

    sign: str  # "//" or "%"
    numerator: Index
    divisor: Index

    @property
    def children(self) -> tuple[Node, ...]:
        return self.numerator, self.divisor

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        quotient, remainder = divmod(new(self.numerator), new(self.divisor))
        return quotient if self.sign == "//" else remainder

    @cached_property
    def is_size(self) -> bool:
        return all(isinstance(node, Index | Division | Variable) for node in walk([self]))

    @property
    def least(self) -> Index:
        return Index.of(self if self.is_size else 0)

    @property
    def most(self) -> Index:
        if self.is_size:
            return Index.of(self)
        return self.numerator.most // self.divisor if self.sign == "//" else self.divisor - 1

    def __str__(self) -> str:
        return f"(({self.numerator}) {self.sign} ({self.divisor}))"


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Index(Node):
    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return Index((((value,), 1),)) if isinstance(value, Atom) else Index((((), value),) if value else ())

    @staticmethod
    def parse(size: Size, symbols: Iterable[Symbol]) -> Index:
        if isinstance(size, int):
            return Index.of(size)
        return _evaluate(ast.parse(size, mode="eval").body, {s.name: Index.of(Variable(s)) for s in symbols})

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(atom for monomial, _ in self.terms for atom in monomial)

    def rebuilt(self, new: Callable[[Any], Any]) -> Index:
        def term(atoms: Monomial, factor: int) -> Index:
            changed = tuple(map(new, atoms))
            return _term(atoms, factor) if changed == atoms else product(changed) * factor

        return total(term(*each) for each in self.terms)

    @property
    def constant(self) -> int | None:
        return None if self.children else sum(factor for _, factor in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is no more than one."""
        return self.children[0] if self.children and self is Index.of(self.children[0]) else None  # type: ignore

    @cached_property
    def least(self) -> Index:
        return total(product(a.least if factor > 0 else a.most for a in atoms) * factor for atoms, factor in self.terms)

    @property
    def most(self) -> Index:
        return -(-self).least

    @cached_property
    def low(self) -> int:
        """A bound over all values of the symbols."""
        return sum(
            factor * math.prod(_bounds(atom)[factor < 0] for atom in atoms) for atoms, factor in self.least.terms
        )

    @property
    def high(self) -> int:
        return -(-self).low

    @cached_property
    def typical(self) -> int:
        """The value of a size at the symbols' typical values."""
        return sum(factor * math.prod(map(_typical, atoms)) for atoms, factor in self.terms)

    def stride(self, axis: Axis) -> Index | None:
        """How much it grows with each step along `axis`, if that is the same everywhere."""
        stride = total(_term(atoms, factor) for atoms, factor in self.terms if axis in atoms).exactly_over(axis)
        return None if stride is None or stride.free or axis in (self - stride * axis).free else stride

    def exactly_over(self, divisor: Index | Atom | int) -> Index | None:
        quotient, rest = _divisible_part(self, Index.of(divisor))
        return None if rest.terms else quotient

    def ceil_over(self, divisor: int) -> Index:
        return (self + (divisor - 1)) // divisor

    def __add__(self, other: Index | Atom | int) -> Index:
        return total([self, Index.of(other)])

    def __neg__(self) -> Index:
        return Index(tuple((atoms, -factor) for atoms, factor in self.terms))

    def __sub__(self, other: Index | Atom | int) -> Index:
        return self + -Index.of(other)

    def __mul__(self, other: Index | Atom | int) -> Index:
        return _collected(_times(self, Index.of(other)))

    def __floordiv__(self, other: Index | int) -> Index:
        return divmod(self, other)[0]

    def __mod__(self, other: Index | int) -> Index:
        return divmod(self, other)[1]

    def __divmod__(self, other: Index | int) -> tuple[Index, Index]:
        return _divmod(self, Index.of(other))

    def text(self, name: Callable[[Any], str] = str) -> str:
        """As Python or C, with `name` printing the atoms."""
        parts = []
        for atoms, factor in self.terms:
            factors = [*map(name, atoms), *([str(abs(factor))] if abs(factor) != 1 or not atoms else [])]
            parts.append(("- " if factor < 0 else "+ ") + " * ".join(factors))
        return " ".join(parts).removeprefix("+ ") or "0"

    def __str__(self) -> str:
        return self.text()

    @property
    def size(self) -> Size:
        return str(self) if self.constant is None else self.constant


def total(indices: Iterable[Index]) -> Index:
    """The sum, with every `x // d * d + x % d` put together again."""
    result = _collected(term for index in indices for term in index.terms)
    for atoms, factor in result.terms:
        for atom in atoms:
            if isinstance(atom, Division) and atom.sign == "%":
                weight = _term(_without(atoms, (atom,)), factor)
                partner = weight * atom.divisor * (atom.numerator // atom.divisor)
                if partner.terms and set(partner.terms) <= set(result.terms):
                    return total([result, -partner, -_term(atoms, factor), weight * atom.numerator])
    return result


def product(factors: Iterable[Index | Atom]) -> Index:
    result = Index.of(1)
    for factor in factors:
        result = result * factor
    return result


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    return total(position * stride for position, stride in zip(index, dense_strides(shape), strict=True))


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    index = []
    for extent in reversed(shape[1:]):
        offset, position = divmod(offset, extent)
        index.append(position)
    return (offset, *reversed(index))[: len(shape)]


def dense_strides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=1 << 14)
def _divmod(x: Index, divisor: Index) -> tuple[Index, Index]:
    whole, rest = _divisible_part(x, divisor)
    offset = sum(factor for atoms, factor in rest.terms if not atoms)
    carry = min(rest.low, offset) // max(divisor.low, 1) if divisor.constant or rest.low < 0 else 0
    quotient, remainder = _divided(rest - divisor * carry, divisor)
    return whole + carry + quotient, remainder


def _divided(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Quotient and remainder of an `x` that is not negative, and has no term that the divisor divides."""
    if (divisor - 1 - x).low >= 0:
        return Index.of(0), x
    for common in _common_factors(x, divisor):
        coarse, fine = _divisible_part(x, common)
        if fine.low >= 0 and (common - 1 - fine).low >= 0:
            quotient, remainder = divmod(coarse, divisor // common)
            return quotient, remainder * common + fine
    quotient, remainder = (Index.of(Division(sign, x, divisor)) for sign in ("//", "%"))
    if isinstance(inner := x.atom, Division):
        if inner.sign == "//":
            return inner.numerator // (inner.divisor * divisor), remainder
        if (times := inner.divisor.exactly_over(divisor)) is not None:
            return inner.numerator // divisor % times, inner.numerator % divisor
    return quotient, remainder


def _common_factors(x: Index, divisor: Index) -> list[Index]:
    if len(divisor.terms) != 1:
        return []
    ((symbols, count),) = divisor.terms
    factors = [_term(_without(symbols, _without(symbols, atoms)), math.gcd(count, n)) for atoms, n in x.terms if atoms]
    return [factor for factor in factors if factor.constant != 1]


def _divisible_part(x: Index, divisor: Index) -> tuple[Index, Index]:
    """`q` and `r` with `x == q * divisor + r`, where `r` keeps the terms that the divisor does not divide."""
    if len(divisor.terms) != 1:
        return (Index.of(1), Index.of(0)) if x is divisor else (Index.of(0), x)
    ((symbols, count),) = divisor.terms
    divisible = [(atoms, n) for atoms, n in x.terms if n % count == 0 and not _without(symbols, atoms)]
    quotient = _collected((_without(atoms, symbols), n // count) for atoms, n in divisible)
    return quotient, Index(tuple(term for term in x.terms if term not in divisible))


def _term(atoms: Monomial, factor: int) -> Index:
    return Index(((atoms, factor),))


def _times(a: Index, b: Index) -> Iterable[tuple[Monomial, int]]:
    return ((tuple(sorted(x + y, key=lambda atom: atom.rank)), m * n) for x, m in a.terms for y, n in b.terms)


def _without(atoms: Monomial, removed: Monomial) -> Monomial:
    return tuple((Counter(atoms) - Counter(removed)).elements()) if removed else atoms


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for atoms, factor in terms:
        sums[atoms] = sums.get(atoms, 0) + factor
    order = sorted(sums, key=lambda atoms: (not atoms, [atom.rank for atom in atoms]))
    return Index(tuple((atoms, sums[atoms]) for atoms in order if sums[atoms]))


def _bounds(size: Atom) -> tuple[int, int]:
    if isinstance(size, Variable):
        return size.symbol.low, size.symbol.high
    assert isinstance(size, Division)
    x, divisor = size.numerator, size.divisor
    return (x.low // divisor.high, x.high // max(divisor.low, 1)) if size.sign == "//" else (0, divisor.high - 1)


def _typical(size: Atom) -> int:
    if isinstance(size, Variable):
        return size.symbol.typical
    assert isinstance(size, Division)
    return divmod(size.numerator.typical, size.divisor.typical)[size.sign == "%"]


_OPERATORS: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _evaluate(tree: ast.expr, symbols: Mapping[str, Index]) -> Index:
    match tree:
        case ast.Constant(int(value)):
            return Index.of(value)
        case ast.Name(name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, symbols)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left, symbols), _evaluate(right, symbols))
    raise ValueError(f"{ast.unparse(tree)!r} is not a size")
