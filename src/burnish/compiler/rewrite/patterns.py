"""What a value may be read as, however it was spelled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from burnish.compiler.rewrite.graph import Term, Value

MATMULS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
PLAIN_MATMULS = ("aten.mm.default", "aten.addmm.default")  # of two matrices, with no `out_dtype`
PRODUCTS = (*MATMULS, "convolution")
_RUNNING_NORMS = ("_native_batch_norm_legit_no_training", "native_batch_norm", "cudnn_batch_norm")
AFFINE = ("add", "sub", "rsub", "mul", "div", "neg", *_RUNNING_NORMS)


def by_dimension(sizes: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (sizes,) * rank if isinstance(sizes, int) else tuple(sizes) * (rank // len(sizes))


@dataclass(frozen=True)
class Matmul:
    """`x @ weight + bias`, of two matrices or two batches of them. `weight` need not be one of the model's."""

    x: Value
    weight: Value
    bias: Term = 0

    channel = -1  # the result's dimension that `by_output` goes along, and the input's for `by_input`

    @staticmethod
    def of(value: Value) -> Matmul | None:
        if value.kind not in MATMULS or any(value.arguments.get(name, 1) != 1 for name in ("alpha", "beta")):
            return None
        x, weight = (value.arguments[name] for name in MATMULS[value.kind])
        bias = value.arguments["self"] if "beta" in value.arguments else 0
        return Matmul(x, weight.reshaped((*weight.shape, 1)) if value.kind == "mv" else weight, bias)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.weight.shape[-1])

    def by_output(self, vector: Value) -> Value:
        """The weight, with each output channel scaled."""
        return self.weight * vector

    def by_input(self, vector: Value) -> Value:
        return self.weight * vector.reshaped((vector.elements, 1))

    def made(self) -> Value:
        is_batched = len(self.shape) == 3
        if isinstance(self.bias, Value):
            return self.bias.then("baddbmm.default" if is_batched else "addmm.default", self.x, self.weight)
        return self.x.then("bmm.default" if is_batched else "mm.default", self.weight) + self.bias


@dataclass(frozen=True)
class Convolution:
    x: Value
    weight: Value
    bias: Term
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    transposed: bool
    groups: int

    channel = 1

    @staticmethod
    def of(value: Value) -> Convolution | None:
        if value.kind != "convolution":
            return None
        x, weight, bias, *sizes, transposed, extra, groups = value.arguments.values()
        stride, padding, dilation, extra = (by_dimension(each, len(x.shape) - 2) for each in (*sizes, extra))
        return Convolution(x, weight, bias or 0, stride, padding, dilation, extra, transposed, groups)

    @property
    def channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    @property
    def grouped(self) -> Value:
        """The weight with its groups as a dimension of their own."""
        return self.weight.reshaped((self.groups, self.weight.shape[0] // self.groups, *self.weight.shape[1:]))

    def by_output(self, vector: Value) -> Value:
        return self._scaled(vector, 1 + self.transposed)

    def by_input(self, vector: Value) -> Value:
        return self._scaled(vector, 2 - self.transposed)

    def made(self) -> Value:
        bias, rest = (self.bias, 0.0) if isinstance(self.bias, Value) else (None, self.bias)
        if bias and bias.shape != (self.channels,):
            bias = bias.then("expand.default", (self.channels,)).contiguous()
        sizes = self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups
        return self.x.then("convolution.default", self.weight, bias, *sizes) + rest

    def _scaled(self, vector: Value, dim: int) -> Value:
        shape = [size if d in (0, dim) and vector.elements > 1 else 1 for d, size in enumerate(self.grouped.shape)]
        return (self.grouped * vector.reshaped(shape)).reshaped(self.weight.shape)


def product_of(value: Value) -> Matmul | Convolution | None:
    return Matmul.of(value) or Convolution.of(value)


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, where `x` has the result's shape and type."""

    x: Value
    scale: Term = 1
    shift: Term = 0


def affine_readings(value: Value) -> Iterator[Affine]:
    """A sum or a product of two tensors may be read in two ways."""
    if value.kind not in AFFINE or any(operand.spec.dtype != value.spec.dtype for operand in value.operands):
        return
    given: Any = value.arguments
    if not all(math.isfinite(number) for number in given.values() if isinstance(number, float)):
        return
    if value.kind in _RUNNING_NORMS:
        if not given.get("training"):
            x, weight, bias, mean, variance = (_by_channel(each, value) for each in list(given.values())[:5])
            scale = (variance + given.get("eps", given.get("epsilon"))).then("rsqrt.default") * (weight or 1)
            yield Affine(x, scale, mean * scale * -1 + (bias or 0))
        return
    a, b, alpha = given["self"], given.get("other"), given.get("alpha", 1)
    for x, other, is_first in ((a, b, True), (b, a, False)):
        if not isinstance(x, Value) or x.shape != value.shape:
            continue
        if value.kind in ("mul", "neg"):
            yield Affine(x, -1 if other is None else other)
        elif value.kind != "div":
            factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[value.kind]
            yield Affine(x, factors[not is_first], other * factors[is_first])
        elif is_first and not given.get("rounding_mode") and not isinstance(other, Value) and other != 0:
            yield Affine(x, 1 / other)  # a weight may become zero, and its reciprocal would make NaN of a sum


@dataclass(frozen=True)
class GroupNorm:
    """With its statistics put together from those of each channel, which one pass over `x` gives."""

    x: Value
    weight: Term
    bias: Term
    groups: int
    eps: float

    @staticmethod
    def of(value: Value) -> GroupNorm | None:
        if value.kind != "native_group_norm" or len(value.shape) < 3 or value.arguments["eps"] <= 0:
            return None
        x, weight, bias, *_, groups, eps = value.arguments.values()
        return GroupNorm(x, _by_channel(weight, x) or 1, _by_channel(bias, x) or 0, groups, eps)

    @property
    def moments(self) -> list[Value]:
        """The variance and the mean of each channel. They are float32, as in PyTorch: 16 bits would overflow."""
        return _moments(self.x.cast(torch.float32), range(2, len(self.x.shape)))

    def applied(self, pooled: Value) -> Value:
        """To something else with the same samples and channels."""
        grouped = (pooled.shape[0], self.groups, pooled.shape[1] // self.groups)
        within, means = (each.reshaped((*grouped, 1)) for each in self.moments)
        between, mean = _moments(means, [2])
        factor = (within.then("mean.dim", (2,), True) + between + self.eps).then("rsqrt.default")
        normal = pooled.reshaped((*grouped, math.prod(pooled.shape[2:]))).then("sub.Tensor", mean) * factor
        return (normal.reshaped(pooled.shape) * self.weight + self.bias).cast(pooled.spec.dtype)


def _moments(x: Value, dims: range | list[int]) -> list[Value]:
    return x.graph.make("aten.var_mean.correction", x, tuple(dims), correction=0, keepdim=True)


def _by_channel(vector: Value | None, x: Value) -> Value:
    if vector is None or len(vector.shape) > 1:
        return vector  # type: ignore[return-value]
    return vector.reshaped((vector.elements, *[1] * (len(x.shape) - 2)))
