"""The kinds of reduction. Each is a tuple of state with an identity and an associative way to combine two."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from burnish.compiler.ir.values import FLOAT, Const, Number, Value, cast, const, op, where

State = tuple[Value, ...]

# Combines a value over all points of a tile, with "add", "or", "mul", "max" or "min".
Fold = Callable[[str, Value], Value]


def identity(operation: str, dtype: torch.dtype) -> Const:
    ends: tuple[Number, Number]
    ends = (-math.inf, math.inf) if dtype == FLOAT else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return const({"add": 0, "or": 0, "mul": 1, "max": ends[0], "min": ends[1]}[operation], dtype)


class Reducer:
    def identity(self, like: State) -> State:
        raise NotImplementedError

    def combine(self, a: State, b: State) -> State:
        raise NotImplementedError

    def fold(self, state: State, fold: Fold) -> State:
        """Combines a whole tile. A tile can be read many times, which is cheaper than combining it in pairs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Reducer):
    """State: the value so far."""

    operation: str

    def identity(self, like: State) -> State:
        return (identity(self.operation, like[0].dtype),)

    def combine(self, a: State, b: State) -> State:
        return (op(self.operation, a[0], b[0]),)

    def fold(self, state: State, fold: Fold) -> State:
        return (fold(self.operation, state[0]),)


@dataclass(frozen=True)
class Contraction(Plain):
    """A sum of products whose factors are exact in the type `operands`, so that a matrix unit may multiply them.

    The first factor of each product gives the unit its rows, and the second its columns.
    """

    operands: torch.dtype
    is_tf32: bool = False  # they are float32, and have been rounded to TF32


@dataclass(frozen=True)
class Chained(Contraction):
    """One whose first factor may be computed, tile by tile, from another and from reductions of that."""

    waits: bool = False  # for those to end, so that the factor is rounded exactly where the model rounds it


@dataclass(frozen=True)
class Extreme(Reducer):
    """State: the greatest or least value, and the first position that holds it. NaN beats every number."""

    operation: str

    def identity(self, like: State) -> State:
        return identity(self.operation, like[0].dtype), identity("min", like[1].dtype)

    def combine(self, a: State, b: State) -> State:
        best = op(self.operation, a[0], b[0])
        return best, op("min", self._claim(a, best), self._claim(b, best))

    def fold(self, state: State, fold: Fold) -> State:
        best = fold(self.operation, state[0])
        return best, fold("min", self._claim(state, best))

    @staticmethod
    def _claim(state: State, best: Value) -> Value:
        value, at = state
        wins = value.eq(best) | value.ne(value) if value.dtype == FLOAT else value.eq(best)
        return where(wins, at, identity("min", at.dtype))


@dataclass(frozen=True)
class Welford(Reducer):
    """State: a count, the mean, and the sum of squared distances from the mean."""

    def identity(self, like: State) -> State:
        return (const(0, FLOAT),) * 3

    def combine(self, a: State, b: State) -> State:
        count, step = a[0] + b[0], b[1] - a[1]
        shift = step * (b[0] / op("max", count, 1))
        # An empty side must add nothing, even where the square of the step would overflow.
        return count, a[1] + shift, a[2] + b[2] + step * (shift * a[0])

    def fold(self, state: State, fold: Fold) -> State:
        counts, means, squares = state
        count = fold("add", counts)
        divisor = op("max", count, 1)  # a tile may lie wholly outside a mask
        rough = fold("add", counts * means) / divisor
        distance = means - rough
        # What the first pass lost to rounding shows in the second, which matters far from zero.
        drift = fold("add", counts * distance)
        spread = fold("add", squares + counts * distance * distance)
        correction = drift / divisor
        return count, rough + correction, op("max", spread - drift * correction, 0)


@dataclass(frozen=True)
class OnlineSoftmax(Reducer):
    """State: the greatest value, and the sum of `exp(value - self.shift(greatest))`."""

    def identity(self, like: State) -> State:
        return identity("max", FLOAT), const(0, FLOAT)

    def combine(self, a: State, b: State) -> State:
        peak = op("max", a[0], b[0])
        return peak, self._rescaled(a, peak) + self._rescaled(b, peak)

    def fold(self, state: State, fold: Fold) -> State:
        peak = fold("max", state[0])
        return peak, fold("add", self._rescaled(state, peak))

    @staticmethod
    def shift(peak: Value) -> Value:
        """Zero for a row that is all hidden, whose sum would else be NaN."""
        return where(peak.eq(-math.inf), cast(0, FLOAT), peak)

    def _rescaled(self, state: State, peak: Value) -> Value:
        """The sum is at least one, so the rounding of a large exponent costs it nothing."""
        return state[1] * op("fast_exp", state[0] - self.shift(peak))


SUM, MAX, MIN = Plain("add"), Plain("max"), Plain("min")
