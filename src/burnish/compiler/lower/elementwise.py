"""Operators that compute each element from the same element of their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.values import (
    BOOL,
    FLOAT,
    INT,
    Const,
    Number,
    Op,
    Value,
    cast,
    const,
    narrow,
    op,
    position,
    where,
)
from burnish.compiler.lower.site import Point, Rules, Site, Tensor, require

RULES = Rules()
Operand = Value | Number
Formula = Callable[..., Value]

# Minimax fits that are good to about half an ulp, and need no branch.
# log(erfc(t / sqrt(2))) / t. It keeps falling beyond the range of the fit, so `t` needs no bound.
_TAIL = (-0.7978853, -0.31829888, -0.036387578, 0.004895991, -9.491808e-5, -1.2904986e-4, 2.7294436e-5, -1.9650033e-6)
_SHORT_TAIL = (-0.7968192, -0.32156307, -0.033366298, 0.0039815553, -2.1311421e-4)  # 13 bits, for results of 16
_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # of the other GELU; (1 + tanh(u)) / 2 is the sigmoid of 2u
# log1p(e) / e, up to one.
_LOG1P = (1, -0.49999648, 0.3332132, -0.24857154, 0.19153616, -0.1375371, 0.07920336, -0.030065017, 0.005364618)
# tanh(x) / x in powers of x * x, up to 0.625.
_TANH = (1, -0.333332807, 0.133314416, -0.0537396967, 0.0206390209, -0.0057049091)


def element(argument: Any, at: Point) -> Any:
    if isinstance(argument, Index):
        return position(argument)
    return argument[at] if isinstance(argument, Tensor) else argument


def arithmetic(*names: str) -> Callable[[Formula], Formula]:
    """Registers a formula whose operands have been promoted to the type of its result."""

    def register(formula: Formula) -> Formula:
        RULES.lowers(*names)(partial(_arithmetic, formula))
        return formula

    return register


def _arithmetic(formula: Formula, site: Site, *args: Any, **kwargs: Any) -> Tensor:
    def promoted(argument: Any, at: Point) -> Any:
        operand = element(argument, at)
        if site.dtype.is_floating_point or site.dtype == BOOL:
            return cast(operand, INT if site.dtype == BOOL else FLOAT) if isinstance(operand, Value) else operand
        if isinstance(operand, int):
            return const(operand, site.dtype).value
        return narrow(operand, site.dtype) if isinstance(operand, Value) else operand

    def value(at: Point) -> Value:
        result = formula(*(promoted(x, at) for x in args), **{key: promoted(x, at) for key, x in kwargs.items()})
        # Integers wrap at their own width. Floats may skip the rounding between fused operations.
        return result if site.dtype.is_floating_point else narrow(result, site.dtype)

    return site.result(value)


def _rounded(x: Any) -> Any:
    """What has a jump must see the values that eager sees, and not the more exact ones that fusion keeps."""
    return Tensor(x.shape, x.dtype, lambda at: narrow(x[at], x.dtype)) if isinstance(x, Tensor) else x


def _whole(name: str, site: Site, x: Tensor, decimals: int = 0) -> Tensor:
    require(decimals == 0)
    return _arithmetic(partial(op, name), site, _rounded(x)) if x.dtype.is_floating_point else convert(site, x)


def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    raised = x if min is None else op("max", x, min)
    return raised if max is None else op("min", raised, max)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power first."""
    return reduce(lambda higher, c: higher * x + c, coefficients[-2::-1], cast(coefficients[-1], FLOAT))


def _exp(x: Value) -> Value:
    """Inside an activation, which flattens out before the rounding of a large argument can matter."""
    return op("fast_exp", x)


def _ratio(a: Operand, b: Value) -> Value:
    """For a divisor that is never small."""
    return op("fast_quotient", a, b)


def _sigmoid(x: Value) -> Value:
    """A GPU's quick quotient is zero once the divisor passes 2^126. A large factor would show what is lost there."""
    return _ratio(1, 0.25 * _exp(-x) + 0.25) * 0.25


FORMULAS: dict[str, Formula] = {
    **{name: partial(op, name) for name in ["exp", "expm1", "log", "log1p", "erf", "sin", "cos", "sqrt"]},
    "add": lambda a, b, alpha=1: op("add", a, b * alpha),
    "sub": lambda a, b, alpha=1: op("sub", a, b * alpha),
    "rsub": lambda a, b, alpha=1: op("sub", b, a * alpha),
    "mul": partial(op, "mul"),
    "neg": lambda x: -x,
    "abs": abs,
    "maximum": partial(op, "max"),
    "minimum": partial(op, "min"),
    "rsqrt": partial(op, "rsqrt"),
    "reciprocal": lambda x: op("div", 1, x),
    "log2": lambda x: op("log", x) * (1 / math.log(2)),
    "log10": lambda x: op("log", x) * (1 / math.log(10)),
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": lambda x: op("max", x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "sigmoid": _sigmoid,
    "silu": lambda x: _ratio(x, 1 + _exp(-x)),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) * (1 / 6),
    "bitwise_and": partial(op, "and"),
    "bitwise_or": partial(op, "or"),
    "bitwise_xor": partial(op, "xor"),
}
for _name, _formula in FORMULAS.items():
    arithmetic(_name)(_formula)
for _name in ["floor", "ceil", "trunc", "round"]:
    RULES.lowers(_name)(partial(_whole, _name))


def _gelu(site: Site, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return _ratio(x, 1 + _exp(x * _polynomial(x * x, (-_SLOPE, _CUBIC * -_SLOPE))))
    return x * _normal_below(x, _TAIL if site.dtype == FLOAT else _SHORT_TAIL)


def _normal_below(x: Value, fit: Sequence[float]) -> Value:
    tail = 0.5 * _exp(abs(x) * _polynomial(abs(x), fit))
    return where(x < 0, tail, 1 - tail)


# PyTorch decomposes these two into erf, exact exponentials and divisions, which are slow in a matmul's epilogue.
@arithmetic("gelu_backward")
def gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        share = _sigmoid(x * _polynomial(x * x, (_SLOPE, _CUBIC * _SLOPE)))
        return gradient * (share + x * (share * (1 - share)) * _polynomial(x * x, (_SLOPE, 3 * _CUBIC * _SLOPE)))
    return gradient * (_normal_below(x, _TAIL) + x * _exp(x * x * -0.5) * (2 * math.pi) ** -0.5)


@arithmetic("silu_backward")
def silu_backward(gradient: Value, x: Value) -> Value:
    return gradient * _sigmoid(x) * (1 + x * (1 - _sigmoid(x)))


@arithmetic("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, op("expm1", x * input_scale) * (alpha * scale))


@arithmetic("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    small = _exp(-abs(x * beta))
    smooth = (op("max", x * beta, 0) + small * _polynomial(small, _LOG1P)) * (1 / beta if beta else math.inf)
    # From 20 on the two round alike, unless `x * beta` overflows.
    return smooth if threshold >= 20 and abs(beta) <= 1 else where(x * beta > threshold, x, smooth)


def _tanh_of_softplus(x: Value) -> Value:
    # tanh(log(1 + e)) is a ratio of polynomials in e, and rounds to one long before they overflow.
    e = _exp(op("min", x, 20))
    grown = e * (e + 2)
    return _ratio(grown, grown + 2)


@arithmetic("mish")
def mish(x: Value) -> Value:
    return x * _tanh_of_softplus(x)


def _tanh(site: Site, x: Value) -> Value:
    match x:
        case Op("add", (Op("max", (inner, _)), _)) if softplus(inner) is x:
            return _tanh_of_softplus(inner)
    if site.lowering.device.kind != "cuda":
        return op("tanh", x)
    far = 1 - 2 * _ratio(1, 1 + _exp(x + x))
    if site.dtype != FLOAT:  # 13 bits, which is more than the result keeps
        return where(abs(x) < 2**-6, x, far)
    return where(abs(x) < 0.625, x * _polynomial(x * x, _TANH), far)


@arithmetic("pow")
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent in (1, 2, 3) or (base.dtype != FLOAT and exponent in range(1, 9)):
            return reduce(Value.__mul__, [base] * int(exponent))
        if base.dtype == FLOAT and exponent in (0.5, -0.5):
            return op("sqrt" if exponent > 0 else "rsqrt", base)
        if base.dtype == FLOAT and exponent in (-1, -2):
            return op("div", 1, power(base, -exponent))
    result = op("pow", base, exponent)
    require(result.dtype == FLOAT)
    return result


@arithmetic("bitwise_left_shift", "__lshift__")
def shift_left(x: Value, bits: Operand) -> Value:
    require(isinstance(bits, int) and 0 <= bits < 32)
    return op("shift_left", x, bits)


@arithmetic("bitwise_right_shift", "__rshift__")
def shift_right(x: Value, bits: Operand) -> Value:
    require(isinstance(bits, int) and 0 <= bits < 32)
    return op("shift_right", x, bits)


def _truncated(site: Site, name: str, a: Operand, b: Operand) -> Value:
    """Integer division. On a CPU PyTorch raises for a zero divisor, which only a constant can rule out."""
    result = op(name, a, b)
    divisor = result.children[1]
    require(site.lowering.device.kind == "cuda" or (isinstance(divisor, Const) and divisor.value != 0))
    return result


def _rounded_up(remainder: Value, b: Operand) -> Value:
    """Whether truncating gave a greater quotient than flooring would."""
    return remainder.ne(0) & op("xor", remainder < 0, cast(b, remainder.dtype) < 0)


def _fmod(site: Site, a: Operand, b: Operand) -> Value:
    return op("fmod", a, b) if site.dtype.is_floating_point else _truncated(site, "trunc_mod", a, b)


def _remainder(site: Site, a: Operand, b: Operand) -> Value:
    remainder = _fmod(site, a, b)
    return where(_rounded_up(remainder, b), remainder + b, remainder)


def _divide(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if not site.dtype.is_floating_point:
        quotient = _truncated(site, "trunc_div", a, b)
        if rounding_mode == "trunc":
            return quotient
        return quotient - cast(_rounded_up(_fmod(site, a, b), b), quotient.dtype)
    require(rounding_mode is None)
    return divided(site, a, b)


def divided(site: Site, a: Operand, b: Operand) -> Value:
    if site.lowering.device.kind == "cuda" and not isinstance(b, Value) and b != 0:
        return op("mul", a, 1 / b)  # as PyTorch does there
    return op("div", a, b)


def _with_site(formula: Formula, site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return _arithmetic(partial(formula, site), site, *args, **kwargs)


RULES.lowers("gelu")(partial(_with_site, _gelu))
RULES.lowers("tanh")(partial(_with_site, _tanh))
RULES.lowers("div", "prims.div")(partial(_with_site, _divide))
RULES.lowers("floor_divide")(partial(_with_site, partial(_divide, rounding_mode="floor")))
RULES.lowers("fmod")(lambda site, a, b: _with_site(_fmod, site, _rounded(a), _rounded(b)))
RULES.lowers("remainder")(lambda site, a, b: _with_site(_remainder, site, _rounded(a), _rounded(b)))


def _compare(test: Formula, site: Site, a: Any, b: Any) -> Tensor:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="meta")
        return 0 if isinstance(x, Index) else x

    common = torch.result_type(stand_in(a), stand_in(b))
    require(common != torch.float64)

    def operand(x: Any, at: Point) -> Value:
        # A choice must see the rounded values, or a row's maximum may equal none of its elements.
        return cast(element(x, at), INT) if common == BOOL else narrow(element(x, at), common)

    return site.result(lambda at: test(operand(a, at), operand(b, at)))


def _logical(test: Formula, site: Site, *args: Tensor) -> Tensor:
    return site.result(lambda at: test(*(cast(x[at], BOOL) for x in args)))


_TESTS = {
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": Value.eq,
    "ne": Value.ne,
}
for _name, _formula in _TESTS.items():
    RULES.lowers(_name)(partial(_compare, _formula))
for _name in ["and", "or", "xor", "not"]:
    RULES.lowers(f"logical_{_name}")(partial(_logical, partial(op, _name)))


@RULES.lowers("bitwise_not")
def bitwise_not(site: Site, x: Tensor) -> Tensor:
    return site.result(lambda at: narrow(~x[at], site.dtype))


@RULES.lowers("isnan")
def isnan(site: Site, x: Tensor) -> Tensor:
    return _compare(Value.ne, site, x, x)


@RULES.lowers("where")
def where_(site: Site, condition: Tensor, a: Any, b: Any) -> Tensor:
    def choice(x: Any, at: Point) -> Value:
        return cast(x[at], site.dtype) if isinstance(x, Tensor) else narrow(element(x, at), site.dtype)

    return site.result(lambda at: where(cast(condition[at], BOOL), choice(a, at), choice(b, at)))


@RULES.lowers("masked_fill")
def masked_fill(site: Site, x: Tensor, mask: Tensor, fill: Any) -> Tensor:
    return where_(site, mask, fill, x)


@RULES.lowers("clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type")
def convert(site: Site, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return site.result(lambda at: x[at] if x.dtype == site.dtype else narrow(narrow(x[at], x.dtype), site.dtype))


@RULES.lowers("copy")
def copy(site: Site, _: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return convert(site, source)


@RULES.lowers("scalar_tensor")
def filled(site: Site, fill: Any, **_: Any) -> Tensor:
    return site.result(lambda at: narrow(element(fill, at), site.dtype))


RULES.lowers("full", "full_like", "fill")(lambda site, _, fill, **__: filled(site, fill))
RULES.lowers("new_full")(lambda site, _, size, fill, **__: filled(site, fill))
RULES.lowers("zeros", "zeros_like", "new_zeros", "zero")(lambda site, *_, **__: filled(site, 0))
RULES.lowers("empty", "empty_like", "new_empty")(RULES["aten.zeros"])  # circular padding pastes into one
RULES.lowers("ones", "ones_like", "new_ones")(lambda site, *_, **__: filled(site, 1))


@RULES.lowers("arange")
def arange(site: Site, *bounds: Any, **_: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    require(not isinstance(start, float) and not isinstance(step, float))
    return site.result(lambda at: narrow(position(at[0] * step + start), site.dtype))
