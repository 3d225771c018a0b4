"""Moves maxima, minima and max pools before monotone functions.

A negative scale turns a maximum into a minimum. So the plan itself takes the signs of the scales, and finds
`sign * max(sign * x)`. That holds for any weights, and there is no precondition left to go stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.rewrite.graph import Term, Value, is_constant
from burnish.compiler.rewrite.patterns import GroupNorm, affine_readings
from burnish.compiler.rewrite.pooling import Pooling

_FARTHEST = 12  # calls

# Functions that never fall, and make no NaN of a number or an infinity. A logarithm or a root would hide one.
_FLOORED = ("relu", "sigmoid", "tanh", "hardtanh", "hardsigmoid", "erf", "exp", "expm1", "softplus", "elu")
_RISING: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    **dict.fromkeys((*_FLOORED, "clamp", "clamp_min", "clamp_max", "maximum", "minimum"), lambda _: True),
    "log1p": lambda given: _is_not_negative(given["self"]),
    "leaky_relu": lambda given: given["negative_slope"] > 0,
    "softplus": lambda given: given["beta"] > 0 and given["threshold"] >= 20,  # it steps down at the threshold
    "elu": lambda given: min(given["alpha"], given["scale"], given["input_scale"]) > 0,
}


def moved_extremes(value: Value) -> Iterator[Value]:
    if (pooling := Pooling.of(value)) and pooling.kind != "sum":
        sign = 1 if pooling.kind == "max" else -1
        yield from _moved(replace(pooling, kind="max"), value.operands[0], sign, False, _FARTHEST)


def _moved(pooling: Pooling, x: Value, sign: Term, has_zeros: bool, reach: int) -> Iterator[Value]:
    """The maximum where `sign` is 1, and the minimum where it is -1.

    It is 0 for a scale of zero. That makes NaN of any infinity, as the model did, and must not pass a function that
    would have made a number of it.
    """

    def ways(inner: Value, sign: Term, has_zeros: bool) -> Iterator[Value]:
        yield _extreme(pooling, inner, sign)
        yield from _moved(pooling, inner, sign, has_zeros, reach - 1)

    if not reach:
        return
    if x.kind in _RISING and _RISING[x.kind](x.arguments) and (x.kind == "leaky_relu" or not has_zeros):
        inner, *bounds = x.operands
        is_whole = inner.shape == x.shape and inner.spec.dtype == x.spec.dtype
        if is_whole and inner is x.arguments["self"] and all(map(pooling.is_even, bounds)):
            yield from (x.again({inner: result}) for result in ways(inner, sign, has_zeros))
    if (masked := _mask_moved_inside(x)) and not has_zeros:
        yield from _moved(pooling, masked, sign, has_zeros, reach - 1)
    for affine in affine_readings(x):
        if affine.scale != 0 and all(is_constant(t) and pooling.is_even(t) for t in (affine.scale, affine.shift)):
            turned, zeros = _turned(sign, affine.scale), has_zeros or isinstance(affine.scale, Value)
            if isinstance(turned, Value) and not has_zeros and affine.x.kind in _FLOORED:
                turned, zeros = turned + turned.then("eq.Scalar", 0), False  # the maximum finds any infinity there
            yield from (x.again({affine.x: result}) for result in ways(affine.x, turned, zeros))
    if (norm := GroupNorm.of(x)) and pooling.only([0, 1]).is_even(x) and is_constant(norm.weight):
        yield norm.applied(_extreme(pooling, norm.x, _turned(sign, norm.weight)))
    if not isinstance(sign, Value) and x.is_view:
        for inner_pooling, source, restored in pooling.beneath(x):
            yield from map(restored, _moved(inner_pooling, source, sign, has_zeros, reach - 1))


def _mask_moved_inside(x: Value) -> Value | None:
    """`f(y) * mask` as `f(y * mask)`, where `f` keeps both zero and infinity, so that the same terms are NaN."""
    if x.kind != "mul" or len(x.operands) != 2:
        return None
    for outer, mask in (x.operands, x.operands[::-1]):
        is_whole = outer.shape == x.shape and outer.spec.dtype == x.spec.dtype
        if outer.kind == "log1p" and is_whole and _is_not_negative(outer.operands[0]) and _is_mask(mask):
            return outer.again({outer.operands[0]: outer.operands[0] * mask})
    return None


def _is_mask(x: Value) -> bool:
    is_converted = x.kind == "_to_copy" or (x.is_view and x.spec.dtype == x.operands[0].spec.dtype)
    return x.spec.dtype == torch.bool or (is_converted and _is_mask(x.operands[0]))


def _is_not_negative(x: Value) -> bool:
    if x.kind == "mul" and len(x.operands) == 2:
        return all(map(_is_not_negative, x.operands))
    # Integers wrap, and take the type of the mask that they meet.
    return (x.kind in ("relu", "abs", "exp", "sigmoid") and x.spec.dtype.is_floating_point) or _is_mask(x)


def _turned(sign: Term, scale: Term) -> Term:
    return sign * (scale.then("sign.default") if isinstance(scale, Value) else 1 if scale > 0 else -1)


def _extreme(pooling: Pooling, x: Value, sign: Term) -> Value:
    if sign == -1 and all(size == stride for size, stride in pooling.windows) and not pooling.irregular:
        return replace(pooling, kind="min").applied(x)
    return pooling.applied(x * sign) * sign
