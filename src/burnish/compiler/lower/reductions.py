"""Reductions, and the operators made of one: softmax and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from burnish.compiler.ir.index import flatten, product
from burnish.compiler.ir.reducers import MAX, MIN, SUM, Extreme, OnlineSoftmax, Plain, Welford
from burnish.compiler.ir.values import BOOL, FLOAT, INT, LONG, Value, cast, const, narrow, op, position, where
from burnish.compiler.lower.elementwise import divided
from burnish.compiler.lower.site import ONE, Point, Rules, Site, Tensor, require

RULES = Rules()
Dims = int | Sequence[int] | None


def _unchanged(value: Value) -> Value:
    return value


def _reduced(
    site: Site,
    reducer: Plain,
    x: Tensor,
    dim: Dims,
    before: Callable[[Value], Value],
    after: Callable[[Value], Value] = _unchanged,
) -> Tensor:
    (kept,) = site.lowering.reduce(reducer.operation, reducer, x.shape, x.dims(dim), lambda at: (before(x[at]),))
    return _finished(site, 0, after, kept)


def _finished(site: Site, result: int, finish: Callable[..., Value], *state: Tensor) -> Tensor:
    kept = Tensor(state[0].shape, site.dtypes[result], lambda at: finish(*(member[at] for member in state)))
    return kept.reshaped(site.shapes[result])


def _count(x: Tensor, dim: Dims) -> Value:
    return cast(position(product(x.shape[d] for d in x.dims(dim))), FLOAT)


def _accumulated(reducer: Plain, site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    require(site.dtype != BOOL)
    before = _unchanged if x.dtype == site.dtype else partial(narrow, dtype=site.dtype)
    after = _unchanged if site.dtype.is_floating_point else partial(narrow, dtype=site.dtype)
    return _reduced(site, reducer, x, dim, before, after)


RULES.lowers("sum")(partial(_accumulated, SUM))
RULES.lowers("prod")(partial(_accumulated, Plain("mul")))


@RULES.lowers("mean")
def mean(site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    before = _unchanged if x.dtype == site.dtype else partial(narrow, dtype=site.dtype)
    count = product(x.shape[d] for d in x.dims(dim)).constant or _count(x, dim)
    return _reduced(site, SUM, x, dim, before, lambda total: divided(site, total, count))


def _ordered(value: Value) -> Value:
    return cast(value, INT) if value.dtype == BOOL else value


def _extreme(reducer: Plain, site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(site, reducer, x, dim, _ordered, partial(cast, dtype=site.dtype))


def _place_of(reducer: Plain, site: Site, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    dims = x.dims(dim)
    extents = [x.shape[d] for d in dims]
    counter = INT if product(extents).high < 2**31 - 1 else LONG

    def state(at: Point) -> tuple[Value, Value]:
        return _ordered(narrow(x[at], x.dtype)), position(flatten([at[d] for d in dims], extents), counter)

    _, place = site.lowering.reduce(f"arg{reducer.operation}", Extreme(reducer.operation), x.shape, dims, state)
    return _finished(site, -1, partial(cast, dtype=LONG), place)


def _extreme_and_place(reducer: Plain, site: Site, x: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Two reductions, so that the one whose result goes unused costs nothing."""
    require(not any(isinstance(argument, Tensor) for argument in args))
    return [rule(reducer, site, x, *args, **kwargs) for rule in (_extreme, _place_of)[: len(site.shapes)]]


def _truth(reducer: Plain, site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    require(dim != ())
    return _reduced(site, reducer, x, dim, lambda v: cast(cast(v, BOOL), INT), partial(cast, dtype=site.dtype))


for _reducer, _quantifier in [(MAX, "any"), (MIN, "all")]:
    RULES.lowers(f"a{_reducer.operation}")(partial(_extreme, _reducer))
    RULES.lowers(f"arg{_reducer.operation}")(partial(_place_of, _reducer))
    RULES.lowers(_reducer.operation)(partial(_extreme_and_place, _reducer))
    RULES.lowers(_quantifier)(partial(_truth, _reducer))


@RULES.lowers("linalg_vector_norm")
def vector_norm(site: Site, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    if ord == 2:
        require(product(x.shape[d] for d in x.dims(dim)) is not ONE)  # PyTorch takes that one's absolute value
        return _reduced(site, SUM, x, dim, lambda value: value * value, partial(op, "sqrt"))
    require(ord in (1, math.inf, -math.inf))
    return _reduced(site, {1: SUM, math.inf: MAX, -math.inf: MIN}[ord], x, dim, abs)


def _moments(site: Site, x: Tensor, dim: Dims, correction: float = 0) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the reduced dimensions kept."""

    def state(at: Point) -> tuple[Value, ...]:
        return const(1, FLOAT), x[at], const(-0.0, FLOAT)

    _, average, squares = site.lowering.reduce("moments", Welford(), x.shape, x.dims(dim), state)
    freedom = op("max", _count(x, dim) - correction, 0) if correction else _count(x, dim)
    return average, Tensor(squares.shape, FLOAT, lambda at: op("div", squares[at], freedom))


def _spread(
    finish: Callable[[Value], Value], site: Site, x: Tensor, dim: Dims = None, correction: Any = None, **_: Any
) -> list[Tensor]:
    require(not isinstance(dim, bool))
    average, variance = _moments(site, x, dim, 1 if correction is None else correction)
    return [_finished(site, 0, finish, variance), _finished(site, -1, _unchanged, average)][: len(site.shapes)]


RULES.lowers("var", "var_mean")(partial(_spread, _unchanged))
RULES.lowers("std", "std_mean")(partial(_spread, partial(op, "sqrt")))


def _exponentials(site: Site, x: Tensor, dim: Dims) -> list[Tensor]:
    """The peak, and the sum of exponentials below it."""
    require(x.dtype.is_floating_point)
    dims = x.dims(dim)
    if product(x.shape[d] for d in dims) is ONE:  # alone, an infinity must still make NaN
        return [x, Tensor(x.shape, FLOAT, lambda at: op("exp", x[at] - OnlineSoftmax.shift(x[at])))]
    return site.lowering.reduce("softmax", OnlineSoftmax(), x.shape, dims, lambda at: (x[at], const(1, FLOAT)))


@RULES.lowers("_softmax")
def softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    peak, total = _exponentials(site, x, dim)
    return site.result(lambda at: op("exp", x[at] - OnlineSoftmax.shift(peak[at])) * op("div", 1, total[at]))


@RULES.lowers("_log_softmax")
def log_softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    peak, total = _exponentials(site, x, dim)
    return site.result(lambda at: x[at] - peak[at] - op("log", total[at]))


@RULES.lowers("logsumexp")
def logsumexp(site: Site, x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    def finish(peak: Value, total: Value) -> Value:
        return where(abs(peak).eq(math.inf), peak, op("log", total) + peak)

    return _finished(site, 0, finish, *_exponentials(site, x, dim))


def _standardized(x: Tensor, average: Tensor, variance: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` at zero mean and unit variance, and the factor that took it there."""
    factor = Tensor(variance.shape, FLOAT, lambda at: op("rsqrt", variance[at] + eps))
    return Tensor(x.shape, FLOAT, lambda at: (x[at] - average[at]) * factor[at]), factor


def _affine(site: Site, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    def value(at: Point) -> Value:
        scaled = x[at] if weight is None else x[at] * weight[at]
        return scaled if bias is None else scaled + bias[at]

    return site.result(value)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [vector and vector.reshaped([x.shape[1], *[ONE] * (x.rank - 2)]) for vector in vectors]


@RULES.lowers("native_layer_norm")
def layer_norm(site: Site, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    average, variance = _moments(site, x, range(-len(shape), 0))
    normal, factor = _standardized(x, average, variance, eps)
    return [_affine(site, normal, weight, bias), *(_finished(site, 1, _unchanged, t) for t in (average, factor))]


@RULES.lowers("native_group_norm")
def group_norm(site: Site, x: Tensor, weight: Any, bias: Any, _n: Any, _c: Any, _s: Any, n: int, eps: float) -> Tensor:
    grouped = x.reshaped([x.shape[0], ONE * n, x.shape[1] // n, *x.shape[2:]])
    normal, _ = _standardized(grouped, *_moments(site, grouped, range(2, grouped.rank)), eps)
    return _affine(site, normal.reshaped(x.shape), *_by_channel(x, weight, bias))


@RULES.lowers("native_batch_norm", "cudnn_batch_norm")
def batch_norm(
    site: Site, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Tensor:
    require(not training or mean is None)  # else the running statistics are written to
    moments = _moments(site, x, [0, *range(2, x.rank)]) if training else _by_channel(x, mean, variance)
    normal, _factor = _standardized(x, moments[0], moments[1], eps)
    return _affine(site, normal, *_by_channel(x, weight, bias))


@RULES.lowers("_native_batch_norm_legit_no_training")
def running_batch_norm(site: Site, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: float) -> Tensor:
    return batch_norm(site, x, weight, bias, mean, variance, False, *rest)


@RULES.lowers("_native_batch_norm_legit")
def stateless_batch_norm(site: Site, x: Tensor, weight: Any, bias: Any, training: Any, *rest: float) -> Tensor:
    require(training is True)
    return batch_norm(site, x, weight, bias, None, None, True, *rest)


@RULES.lowers("_fused_rms_norm")
def rms_norm(site: Site, x: Tensor, shape: Sequence[Any], weight: Any, eps: float | None) -> Tensor:
    dims = x.dims(range(-len(shape), 0))
    (squares,) = site.lowering.reduce("squares", SUM, x.shape, dims, lambda at: (x[at] * x[at],))
    floor = torch.finfo(FLOAT).eps if eps is None else eps
    normal = site.result(lambda at: x[at] * op("rsqrt", op("div", squares[at], _count(x, dims)) + floor))
    return _affine(site, normal, weight, None)
