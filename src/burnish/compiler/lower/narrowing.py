"""Float32 operands in fewer bits, where PyTorch's flags permit TF32.

Float16 has the 11 bits of TF32, in half the bytes and at twice the speed, but it has little range. So values are scaled
by a power of two, and any that float16 still cannot hold to 11 bits is replaced by NaN. That spoils exactly the sums
which needed it, and their tiles are computed again in TF32. A poor scale can cost time, but no accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from burnish.compiler.ir.index import Index, product, unflatten
from burnish.compiler.ir.reducers import MAX
from burnish.compiler.ir.values import FLOAT, Reduce, Value, narrow, op, where
from burnish.compiler.lower.site import Lowering, Tensor

ROUNDOFF = 2.0**-11
WIDEST_SCALE = 2.0**48  # so that two inverse scales multiply without overflow
SAMPLES = 4096
HEADROOM = 16  # how far above the peak of the samples float16 still reaches


def nearest_tf32(value: Value) -> Value:
    """Of a finite value that is not next to the largest."""
    return op("bitcast", (op("bitcast", value) + 0x1000) & -0x2000)


def to_tf32(value: Value) -> Value:
    """Rounded, since a matrix unit would cut the bits off, and so bias every sum."""
    return where(abs(value) < 2.0**127, nearest_tf32(value), value)


def _high_part(value: Value) -> Value:
    """An infinity goes whole into the low part, which meets only high parts: no zero of a low part turns it to NaN."""
    return where(abs(value) < 2.0**127 * 1.999, nearest_tf32(value), 0)


# Operations that stand for their bit tricks until they are printed, so that rules can see that they only round.
ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "tf32": to_tf32,
    "high_part": _high_part,
    "low_part": lambda value: value - _high_part(value),
}


def to_half(value: Value, unscale: Value) -> Value:
    scaled = value * op("div", 1, unscale)
    half = narrow(scaled, torch.float16)
    is_lost = scaled.eq(0) & value.ne(0)
    return where((abs(half - scaled) <= abs(scaled) * ROUNDOFF) & ~is_lost, half, math.nan)


def unscale_for(peak: Value) -> Value:
    """The power of two that takes a peak to just under 2^15, when it is divided by that."""
    binade = op("bitcast", op("bitcast", peak) & 0x7F800000)
    return op("min", op("max", binade, 1 / WIDEST_SCALE), WIDEST_SCALE) * 2.0**-14


def sampled_unscale(lowering: Lowering, x: Tensor) -> Value:
    """From a few elements, as finding the true peak would take one more pass over memory."""
    size = product(x.shape)
    count = min(SAMPLES, size.low)
    stride = size // count
    while size.constant and math.gcd(stride.typical, size.constant) > 1:  # else all samples might share a column
        stride -= 1
    (sample,) = lowering.axes.over([Index.of(count)])
    magnitude = abs(x[unflatten(sample * stride, x.shape)])
    (peak,) = Reduce(MAX, sample.free, (where(magnitude < math.inf, magnitude, 0),)).parts
    (stored,) = lowering.add((lowering.temporary("unscale", (), FLOAT), (), unscale_for(peak * HEADROOM)))
    lowering.keep_last_apart()
    return stored[()]


def in_two_halves(x: Value, other: Value, dtype: torch.dtype) -> Value:
    """A product for a matrix unit of 16 bits, in which `x` keeps twice its bits."""
    high = narrow(x, dtype)
    return (x - high) * other + high * other
