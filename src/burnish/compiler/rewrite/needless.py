"""Rules that drop work which changes nothing, or which one call can do."""

from __future__ import annotations

from collections.abc import Iterator

from burnish.compiler.rewrite.graph import Value
from burnish.compiler.rewrite.patterns import affine_readings
from burnish.compiler.rewrite.pooling import Pooling


def dropped(value: Value) -> Iterator[Value]:
    """A copy, a scale of one, or a reduction of one element. Adding zero stays: it changes the sign of a zero."""
    pooling = Pooling.of(value)
    is_plain = pooling and pooling.factor == 1 and not pooling.irregular and all(w.size == 1 for w in pooling.windows)
    if is_plain or value.kind in ("clone", "logsumexp"):
        (x,) = value.operands
        if x.elements == value.elements and x.spec.dtype == value.spec.dtype:
            yield x
    if value.kind in ("mul", "div"):
        yield from (affine.x for affine in affine_readings(value) if affine.scale == 1)


def merged_pools(value: Value) -> Iterator[Value]:
    """Two pools or reductions of one kind, with nothing but views between them."""
    if pooling := Pooling.of(value):
        yield from _merged(pooling, value.operands[0])


def _merged(pooling: Pooling, x: Value) -> Iterator[Value]:
    for inner, source, restored in pooling.beneath(x):
        yield from map(restored, _merged(inner, source) if x.is_view else [inner.applied(source)])
