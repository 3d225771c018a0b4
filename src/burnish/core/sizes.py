"""Sizes that vary between calls: their ranges, the traces that hold for them, and plans pinned to one choice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

import torch

from burnish.core import source
from burnish.core.plan import Call, Plan, Ref, Size, Spec, Step, Symbol, map_refs

Sizes = Mapping[str, int]  # a value for each symbol


@dataclass(frozen=True)
class Range:
    """What the user calls a size, and the values that it takes. Its symbol counts steps."""

    name: str
    symbol: str  # the user's names never reach a plan, where they might meet a value's or a keyword
    low: int
    high: int
    step: int = 1

    @property
    def size(self) -> str:
        return self.symbol if self.step == 1 else f"{self.step}*{self.symbol}"

    @property
    def counts(self) -> range:
        """The values of its symbol."""
        return range(self.low // self.step, self.high // self.step + 1)

    def __str__(self) -> str:
        return f"{self.name}={self.low}..{self.high}" + f" by {self.step}" * (self.step > 1)


@dataclass(frozen=True)
class Variant:
    """The sizes for which one trace of a function holds."""

    symbols: tuple[Symbol, ...]  # it was traced at their typical values
    condition: str  # what else it took for granted
    key: str  # of the plan that it gave
    inputs: tuple[Spec | Size, ...] = ()  # of one of Dynamo's graphs, which takes numbers too

    def admits(self, sizes: Sizes) -> bool:
        is_within = all(symbol.low <= sizes[symbol.name] <= symbol.high for symbol in self.symbols)
        return is_within and bool(compute(self.condition, sizes))


def label(ranges: Iterable[Range], sizes: Sizes) -> str:
    return ", ".join(f"{each.name}={each.step * sizes[each.symbol]}" for each in ranges)


def typical(symbols: Iterable[Symbol]) -> dict[str, int]:
    return {symbol.name: symbol.typical for symbol in symbols}


def volume(sizes: Sizes) -> int:
    return math.prod(sizes.values())


def distance(a: Sizes, b: Sizes) -> float:
    """Kernels care most about how much work there is, so buckets go by that alone."""
    return abs(math.log(volume(a) / volume(b)))


def evaluate(size: Size, sizes: Sizes) -> int:
    return size if isinstance(size, int) else eval(_code(size, tuple(sizes), False), {}, sizes)


def compute(formula: str, sizes: Sizes) -> Any:
    return eval(_code(formula, tuple(sizes), True), dict(source.FUNCTIONS), sizes)


@lru_cache(maxsize=4096)
def _code(text: str, symbols: tuple[str, ...], is_formula: bool) -> CodeType:
    checked = (source.formula if is_formula else source.size)(text, dict(zip(symbols, symbols, strict=True)))
    return compile(checked, "<burnish size>", "eval", dont_inherit=True)


def is_size(name: str, plan: Plan) -> bool:
    """Of what a `Ref` names."""
    return not name.isidentifier() or any(symbol.name == name for symbol in plan.symbols)


def varies(spec: Spec) -> bool:
    return any(isinstance(size, str) for size in spec.shape + spec.strides)


def spec_at(spec: Spec, sizes: Sizes) -> Spec:
    shape, strides = (tuple(evaluate(size, sizes) for size in each) for each in (spec.shape, spec.strides))
    return replace(spec, shape=shape, strides=strides)


def pinned(plan: Plan, sizes: Sizes | None = None) -> Plan:
    """The same steps and kernels for one choice of sizes, by default the typical one. It has no symbols."""
    if not plan.symbols:
        return plan
    at = sizes or typical(plan.symbols)

    def argument(ref: Ref) -> Any:
        return compute(ref.name, at) if is_size(ref.name, plan) else ref

    def step_at(step: Step) -> Step:
        if isinstance(step, Call):
            args, kwargs = map_refs((step.args, step.kwargs), argument)
            return replace(step, args=args, kwargs=kwargs)
        grid = tuple(evaluate(n, at) for n in step.grid) if isinstance(step.grid, tuple) else evaluate(step.grid, at)
        return replace(step, sizes=tuple(evaluate(size, at) for size in step.sizes), grid=grid)

    specs = {name: spec_at(spec, at) for name, spec in plan.specs.items()}
    return replace(plan, steps=tuple(map(step_at, plan.steps)), specs=specs, symbols=())


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, or None if the elements leave gaps or overlap."""
    rank = len(shape)
    by_stride = sorted(range(rank), key=lambda dim: -strides[dim])
    channels_last = [(0, *range(2, rank), 1)] if rank in (4, 5) else []
    for order in (tuple(range(rank)), *channels_last, tuple(by_stride)):  # a size of 1 fits several
        if agree(shape, strides, dense_strides(shape, order)):
            return order
    return None


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """For numbers, PyTorch's symbolic integers, or sizes."""
    strides: list[Any] = [1] * len(shape)
    for outer, inner in reversed(list(pairwise(order))):
        a, b = strides[inner], shape[inner]
        strides[outer] = f"({a})*({b})" if isinstance(a, str) or isinstance(b, str) else a * b
    return tuple(strides)


def agree(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    """No step is ever taken along a dimension of size 1, so its stride may be anything."""
    return all(size == 1 or has == wants for size, has, wants in zip(shape, strides, wanted, strict=True))


def fits(value: Any, wanted: Spec | Size, sizes: Sizes) -> bool:
    if not isinstance(wanted, Spec):
        return type(value) is int and value == evaluate(wanted, sizes)
    spec: Any = spec_at(wanted, sizes)
    if not isinstance(value, torch.Tensor) or (value.dtype, str(value.device)) != (spec.dtype, spec.device):
        return False
    return value.shape == spec.shape and agree(spec.shape, value.stride(), spec.strides)
