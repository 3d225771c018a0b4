"""What rounding may do to a result, as noise added to a float64 run.

Eager's own error is one sample of what a right implementation does, and often a lucky one. A run under `Rounding` is
another: each operator's result is moved by about the error that a right kernel makes there, whatever its order of
summation and its polynomials. What comes out at the far end has met the function's real conditioning: cancellation,
saturation, thresholds and ties. All errors below are standard deviations, in units of the roundoff.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from burnish.core.precision import Precision
from burnish.judge import accumulation, attention, internals, noise, operators, specials, widened
from burnish.judge.internals import Mode, OpOverload
from burnish.judge.operators import Arguments, working

# The noise is this much larger than the error that it models, so that it flips any choice that a kernel might.
GAIN = 3.0

_ARITHMETIC = 1.5  # a division to 2 ulp, or a product with a rounded constant
_FUNCTION = 3.0  # a polynomial to 3 ulp
_STORED = 0.5  # a result written out in a 16-bit type
_OPERANDS = 0.6  # a product of two rounded operands, in units of their roundoff
_FLOAT32_BITS, _TF32_BITS, _BFLOAT16_BITS = 24, 11, 8

# Approximated after a change of argument, as exp(x) is by exp2(x * log2(e)), which costs a rounding of the argument.
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "sigmoid", "tanh", "sinh", "cosh", "erf", "erfc", "pow", "sin", "cos"),
    *("softplus", "elu", "log_sigmoid_forward"),
    *("cumsum", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "upsample_bilinear2d"),
}

# Their errors arise inside, in sums and cancellations.
_COMPOSITES = {
    *("_softmax", "_log_softmax", "_safe_softmax", "logsumexp", "linalg_vector_norm", "gelu", "hardswish"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "hardsigmoid", "silu", "mish"),
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "cudnn_batch_norm"),
    "_native_batch_norm_legit_functional",
    *("mse_loss", "huber_loss", "smooth_l1_loss", "nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward", "_fused_rms_norm_backward"),
    *("native_group_norm_backward", "native_batch_norm_backward", "cudnn_batch_norm_backward", "batch_norm_backward"),
    *("gelu_backward", "silu_backward", "tanh_backward", "sigmoid_backward", "mish_backward", "glu_backward"),
    *("elu_backward", "softplus_backward", "log_sigmoid_backward", "hardswish_backward", "_prelu_kernel_backward"),
    *("mse_loss_backward", "huber_loss_backward", "smooth_l1_loss_backward", "binary_cross_entropy_backward"),
    *("nll_loss_backward", "nll_loss2d_backward"),
}

# Each element of their result is a short sum of incoming gradients with positive factors.
_SPREADING = ("pool", "upsample", "_pad", "unfold")

_SCATTERED_TERMS = {"index_add": "source", "scatter_add": "src", "scatter_reduce": "src", "index_put": "values"}
_SCATTERED_TERMS["embedding_dense_backward"] = "grad_output"
_PLAIN_SUM = {"alpha": 1, "reduce": "sum", "scale_grad_by_freq": False}


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def to_tf32(tensor: Tensor) -> Tensor:
    return _to_bits(tensor, _TF32_BITS)


def permitted_bits(precision: Precision, op: OpOverload) -> int | None:
    """To which float32 operands may be rounded. cuDNN has one flag for its convolutions and its recurrent layers."""
    if not operators.has_products(op):
        return None
    is_cudnn = operators.name(op).removesuffix("_backward") in ("convolution", "_cudnn_rnn")
    is_tf32 = precision.tf32_convolution if is_cudnn else precision.tf32_matmul
    return _BFLOAT16_BITS if precision.bf16 else _TF32_BITS if is_tf32 else None


class Rounding(Mode):
    """Runs 0 and 1 have opposite noise, as have 2 and 3, and so on, so a near tie falls both ways within a pair.

    With no `run` there is no noise, and all that is left is the rounding of operands that `precision` permits.
    """

    is_below_autograd = True

    def __init__(self, precision: Precision, run: int | None, pool: noise.Noise, has_nan: bool) -> None:
        super().__init__()
        self._precision, self._pool = precision, pool
        self._gain = 0.0 if run is None else GAIN * (-1) ** run
        self._pair = (run or 0) // 2
        self._minds_nan, self._skips = has_nan and run is not None, self._pair % 2 == 0
        self._dtype, self._within = torch.float32, ""
        self.rewind()

    def rewind(self, step: int = 0) -> None:
        """Before each slice, so that the two runs of a pair stay opposite; or before a step that may run again."""
        self._dice = random.Random(self._pair + (step << 16))

    def run(self, op: OpOverload, arguments: Arguments, dtype: torch.dtype) -> Any:
        """An operator on float64 arguments that stand for ones of `dtype`."""
        self._dtype = dtype
        result = self.handle(op, arguments)
        if not operators.is_backward(op):  # whose results each have a type of their own
            self.store(op, result, dtype)
        return result

    def store(self, op: OpOverload, result: Any, dtype: torch.dtype) -> Any:
        """In place, as when an operator writes it out in `dtype`."""
        if self._gain and dtype.itemsize < 4 and operators.name(op) not in operators.EXACT:
            for tensor in _floats(result):
                self._round(tensor, dtype, _STORED)
        return result

    @contextmanager
    def standing_for(self, dtype: torch.dtype) -> Iterator[None]:
        """Disturbs the operators inside, whose float64 arguments stand for ones of `dtype`."""
        before, self._dtype = self._dtype, dtype
        try:
            with self:
                yield
        finally:
            self._dtype = before

    def jostled(self, op: OpOverload, arguments: Arguments) -> Arguments:
        """For a whole layer: operands that are off by what its products may be, which moves it as their errors do."""
        if not self._gain or not operators.has_products(op):
            return arguments
        operands = {key: item for key, item in arguments.items() if key != "mask"}
        terms = max([1, *(item.size(-1) for item in operators.tensors(operands) if _is_real(item) and item.ndim > 1)])
        share = _product_error(terms) * self._unit + _operand_error(self._bits(op))

        def moved(tensor: Tensor) -> Tensor:
            return self._disturb(tensor.clone(), tensor * share) if _is_real(tensor) else tensor

        return arguments | operators.mapped(Tensor, moved, operands)

    def handle(self, op: OpOverload, arguments: Arguments) -> Any:
        name = operators.name(op)
        operands = operators.tensors(arguments)
        if self._gain and operators.leaves_ties_open(op, arguments):
            return self._ranking(arguments)
        if operators.is_view(op) or not _floats(operands) or any(operand.is_complex() for operand in operands):
            return op(**arguments)
        if name in operators.PRODUCTS and "out" not in arguments:
            return self._product(op, arguments)
        if name in attention.DEFINITIONS:
            with self:
                return attention.DEFINITIONS[name](SimpleNamespace(**arguments))
        if name == "convolution_backward":
            return self._convolution_gradients(op, arguments)
        if operators.is_fused_attention(op) and operators.is_backward(op):
            with self:
                return attention.gradients(arguments, partial(self._kept, op))
        if name in operators.RECURRENT:
            return self._recurrence(op, arguments)
        if not self._skips and (gated := specials.gated(name, arguments, self._within)) is not None:
            return gated
        if self._minds_nan:
            masked = specials.masking(name, arguments, self._skips)
            is_in_place = masked is not arguments and "self" in operators.written(op, arguments)
            arguments = masked | {"self": arguments["self"].copy_(masked["self"])} if is_in_place else masked
        if not self._gain or name in operators.EXACT:
            return widened.kernel(op)(**arguments)
        if "out" not in arguments:
            if name in ("sum", "mean"):
                return self._sum(op, arguments)
            if name in ("var", "std", "var_mean", "std_mean"):
                return self._variance(op, arguments)
            if name in ("cumsum", "cumprod") and not operators.written(op, arguments):
                return self._scan(op, arguments)
            if name in _SCATTERED_TERMS and _adds(arguments):
                return self._scattered_sum(op, arguments)
            if name in _COMPOSITES and internals.can_decompose(op):
                return self._composite(op, arguments)
            if operators.is_backward(op) and "grad_output" in arguments and any(word in name for word in _SPREADING):
                sizes = op(**arguments | {"grad_output": arguments["grad_output"].abs()})
                return self._disturb(op(**arguments), sizes.abs_().mul_(_ARITHMETIC * self._unit))
        return self._function(op, arguments) if name in _FUNCTIONS else self._arithmetic(op, arguments)

    @property
    def _unit(self) -> float:
        return roundoff(working(self._dtype))

    def _arithmetic(self, op: OpOverload, arguments: Arguments) -> Any:
        result = op(**arguments)
        for tensor in _floats(result):
            self._round(tensor, working(self._dtype), _ARITHMETIC)
        return result

    def _function(self, op: OpOverload, arguments: Arguments) -> Any:
        key, operand = next(iter(arguments.items()))
        if _floats(operand):
            operand = operand if key in operators.written(op, arguments) else operand.clone()
            noise.add_relative(operand, self._drawn(operand), self._gain, _ARITHMETIC * self._unit)
            arguments = arguments | {key: operand}
        result = op(**arguments)
        flushed = torch.finfo(working(self._dtype)).tiny
        for tensor in _floats(result):
            noise.add_relative(tensor, self._drawn(tensor), self._gain, _FUNCTION * self._unit, flushed)
        return result

    def _composite(self, op: OpOverload, arguments: Arguments) -> Any:
        self._within = operators.name(op)
        try:
            with self:
                return internals.decomposed(op, arguments)
        finally:
            self._within = ""

    def _sum(self, op: OpOverload, arguments: Arguments) -> Tensor:
        terms, result = arguments["self"], op(**arguments)
        if not terms.numel() or not _floats(result):
            return result
        error = self._summation_error(_as_rows(terms, arguments)).view(result.shape)
        if self._within != "logsumexp":  # whose infinite term is a case of its own, in every kernel
            self._set_unbounded(result, result)
        return self._disturb(result, error * (result.numel() / terms.numel() if operators.name(op) == "mean" else 1))

    def _scattered_sum(self, op: OpOverload, arguments: Arguments) -> Tensor:
        """Atomics take each element's terms in any order."""
        key = _SCATTERED_TERMS[operators.name(op)]
        plain = arguments | {name: value for name, value in _PLAIN_SUM.items() if name in arguments}
        operands = {name: arguments[name] for name in ("self", key) if name in arguments}
        operands[key] = operands[key] * arguments.get("alpha", 1)
        count, squares = (op(**plain | operators.mapped(Tensor, f, operands)) for f in (torch.ones_like, torch.square))
        is_rounded = (count > 1) & ((squares.frac() != 0) | (squares > 1 / self._unit))  # a tally is exact
        is_mean = arguments.get("reduce") == "mean" or arguments.get("scale_grad_by_freq")
        spread = squares.sqrt_() / count if is_mean else squares.sqrt_()
        result = op(**arguments)
        return self._disturb(result, torch.hypot(spread, result).mul_(_product_error(count) * self._unit * is_rounded))

    def _variance(self, op: OpOverload, arguments: Arguments) -> Any:
        result = op(**arguments)
        if not arguments["self"].numel():
            return result
        spread, *means = operators.tensors(result)
        rows = _as_rows(arguments["self"], arguments)
        count, mean = rows.shape[1], rows.mean(1)
        squares = (rows - mean[:, None]).square_()
        variance = squares.mean(1)
        mean_error = self._summation_error(rows) / count
        # Welford's running mean is rounded at each step, and two passes square the error of theirs.
        error = self._summation_error(squares) / count + 2 * self._unit * mean.abs() * variance.sqrt() + mean_error**2
        self._disturb(spread, spread * (error / variance).view(spread.shape))
        for tensor in means:
            self._disturb(self._set_unbounded(tensor, mean.view(tensor.shape)), mean_error.view(tensor.shape))
        return result

    def _set_unbounded(self, total: Tensor, plain: Tensor) -> Tensor:
        """Where a `plain` sum is infinite, Welford's and Kahan's are NaN."""
        return total.copy_(total.where(plain.isfinite(), plain if self._skips else math.nan))

    def _summation_error(self, rows: Tensor) -> Tensor:
        return accumulation.sum_error(rows, self._pair % 4) * self._unit

    def _ranking(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """Equal values come first to last, then last to first, and in later runs in other orders."""
        values, dim = arguments["self"], arguments.get("dim", -1)
        places = list(range(values.size(dim)))
        if self._pair:
            self._dice.shuffle(places)
        order = torch.tensor(places if self._gain > 0 else places[::-1], dtype=torch.int64, device=values.device)
        descending = arguments.get("largest", True) if "k" in arguments else arguments.get("descending", False)
        ranked, at = values.index_select(dim, order).sort(dim=dim, descending=descending, stable=True)
        count = arguments.get("k", len(places))
        return ranked.narrow(dim, 0, count), order[at.narrow(dim, 0, count)]

    def _scan(self, op: OpOverload, arguments: Arguments) -> Tensor:
        terms, dim, result = arguments["self"], arguments["dim"], op(**arguments)
        if operators.name(op) == "cumsum":
            error = accumulation.running_sum_error(terms, result, dim).add_(result.abs(), alpha=_FUNCTION)
        else:
            result = accumulation.out_of_range(terms, result, dim, working(self._dtype)) if self._pair % 2 else result
            error = accumulation.running_product_error(result, dim)
        return self._disturb(result, error.mul_(self._unit))

    def _product(self, op: OpOverload, arguments: Arguments) -> Tensor:
        factors = operators.PRODUCTS[operators.name(op)]
        terms = convolution_terms(arguments) if operators.name(op) == "convolution" else arguments[factors[0]].size(-1)
        return self._sum_of_products(op, widened.kernel(op), arguments, factors, terms)

    def _convolution_gradients(self, op: OpOverload, arguments: Arguments) -> tuple[Tensor | None, ...]:
        """Those of the input and the weight are convolutions, and the bias's is a sum."""

        def one(position: int, factor: str, terms: int) -> Tensor:
            def kernel(**given: Any) -> Any:
                return op(**given | {"output_mask": [at == position for at in range(3)]})[position]

            return self._sum_of_products(op, kernel, arguments, ("grad_output", factor), terms)

        incoming, wanted, is_transposed = arguments["grad_output"], arguments["output_mask"], arguments["transposed"]
        windows = arguments["input"] if is_transposed else incoming
        with self:
            of_bias = incoming.sum([0, *range(2, incoming.ndim)]) if wanted[2] else None
        return (
            one(0, "weight", convolution_terms(arguments | {"transposed": not is_transposed})) if wanted[0] else None,
            one(1, "input", len(windows) * windows.shape[2:].numel()) if wanted[1] else None,
            of_bias,
        )

    def _sum_of_products(
        self, op: OpOverload, kernel: Callable[..., Tensor], arguments: Arguments, factors: tuple[str, str], terms: int
    ) -> Tensor:
        (left, right), bits = factors, self._bits(op)
        if bits:
            arguments = arguments | {key: _to_bits(arguments[key], bits) for key in (left, right)}
        if not self._gain:
            return kernel(**arguments)
        squares = kernel(**_squared(arguments))
        skips = self._skips and not operators.written(op, arguments)
        result = specials.product(kernel, arguments, left, right) if skips else kernel(**arguments)
        shares = _product_error(terms) * self._unit, _operand_error(bits)
        noise.add_summing(result, self._drawn(result), self._gain, squares, *shares)
        return result

    def _recurrence(self, op: OpOverload, arguments: Arguments) -> Any:
        """Noise for each of its thousands of steps would take too long."""
        result = widened.kernel(op)(**self.jostled(op, arguments))
        for tensor in _floats(result) if self._gain else ():
            # A state that is small now may have been as large as its neighbours, and have cancelled.
            earlier = tensor.square().mean(-1, keepdim=True).sqrt_().clamp_(max=1.0)
            self._disturb(tensor, earlier.add(tensor.abs(), alpha=2 * _FUNCTION).mul_(self._unit))
        return result

    def _kept(self, op: OpOverload, tensor: Tensor) -> Any:
        """A factor that a fused kernel has computed, and rounds to its operands' type for the next product."""
        with internals.unwatched():
            return self.store(op, tensor.clone(), self._dtype)

    def _bits(self, op: OpOverload) -> int | None:
        return permitted_bits(self._precision, op) if self._dtype == torch.float32 else None

    def _round(self, tensor: Tensor, dtype: torch.dtype, size: float) -> None:
        noise.add_rounding(tensor, self._drawn(tensor), self._gain * size * roundoff(dtype), dtype)

    def _disturb(self, tensor: Tensor, error: Tensor) -> Tensor:
        return noise.add(tensor, self._drawn(tensor), self._gain, error)

    def _drawn(self, like: Tensor) -> Tensor:
        return self._pool.like(like, self._dice)


def convolution_terms(arguments: Arguments) -> int:
    """The most products in one result. A transposed one has its input channels first, and meets only some taps."""
    first, second, *window = arguments["weight"].shape
    if not arguments["transposed"]:
        return second * math.prod(window)
    strides, dilations = (list(arguments[key]) * len(window) for key in ("stride", "dilation"))  # one may stand for all
    taps = [-(-size * math.gcd(step, gap) // step) for size, step, gap in zip(window, strides, dilations, strict=False)]
    return first // arguments["groups"] * math.prod(taps)


def _to_bits(tensor: Tensor, bits: int) -> Tensor:
    ulp = 1 << (_FLOAT32_BITS - bits)
    rounded = ((tensor.float().view(torch.int32) + ulp // 2) & -ulp).view(torch.float32)
    return torch.where(tensor.isfinite(), rounded, tensor)


def _operand_error(bits: int | None) -> float:
    return _OPERANDS * 2.0**-bits if bits else 0.0


def _product_error(terms: Any) -> Any:
    """For a count of terms, or a tensor of counts."""
    return 2 + terms**0.5 / 3


def _adds(scatter: Arguments) -> bool:
    is_put = "values" in scatter
    return scatter.get("reduce", "sum") in ("sum", "mean") and scatter.get("accumulate", not is_put)


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and operators.is_plain(tensor)


def _floats(tree: Any) -> list[Tensor]:
    return [tensor for tensor in operators.tensors(tree) if tensor.dtype == torch.float64 and not tensor.is_nested]


def _squared(arguments: Arguments) -> Arguments:
    factors = [key for key, value in arguments.items() if isinstance(value, Tensor) or key in ("alpha", "beta")]
    return arguments | {key: arguments[key] ** 2 for key in factors}


def _as_rows(tensor: Tensor, arguments: Arguments) -> Tensor:
    """One row for each result of a reduction."""
    dims = operators.reduced_dims(arguments, tensor.ndim)
    last = tensor.movedim(dims, list(range(tensor.ndim - len(dims), tensor.ndim))) if dims else tensor
    return last.reshape(-1, math.prod(tensor.shape[dim] for dim in dims))
