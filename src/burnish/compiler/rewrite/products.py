"""Rules that fold work into the weights of matmuls and convolutions, reorder them, and merge them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from burnish.compiler.rewrite.graph import Term, Value, in_order, is_constant, joined
from burnish.compiler.rewrite.patterns import Convolution, Matmul, affine_readings, product_of


def folded(value: Value) -> Iterator[Value]:
    """A scale and a shift for each channel of a product's result, or a scale for each channel of its input."""
    for affine in affine_readings(value):
        product = product_of(affine.x.unshaped)
        if product and _has_spare_weights(product) and _keeps_channels(affine.x, product):
            scale, shift = (_vector(term, value, product.channel) for term in (affine.scale, affine.shift))
            if scale is not None and shift is not None:
                weight = product.by_output(scale) if isinstance(scale, Value) else product.weight * scale
                yield replace(product, weight=weight, bias=(product.bias and product.bias * scale) + shift).made()
    if (product := product_of(value)) and _has_spare_weights(product) and _keeps_channels(product.x, product):
        for affine in affine_readings(product.x.unshaped):
            if affine.shift == 0 and (scale := _vector(affine.scale, affine.x, product.channel)) is not None:
                weight = product.by_input(scale) if isinstance(scale, Value) else product.weight * scale
                yield replace(product, x=affine.x.reshaped(product.x.shape), weight=weight).made()


def reordered(value: Value) -> Iterator[Value]:
    """`(a @ b) @ c` as `a @ (b @ c)`, and the other way."""
    if not (outer := Matmul.of(value)):
        return
    if (inner := Matmul.of(outer.x)) and inner.shape == outer.x.shape:
        bias = outer.bias
        if isinstance(inner.bias, Value):
            rows = inner.bias.at_rank(len(inner.shape))
            rows = rows.then("expand.default", (*inner.shape[:-2], rows.shape[-2], inner.shape[-1]))
            bias = Matmul(rows, outer.weight).made() + bias
        yield Matmul(inner.x, Matmul(inner.weight, outer.weight).made(), bias).made()
    inner = Matmul.of(outer.weight.unshaped)
    if inner and inner.shape == outer.weight.shape and inner.bias == 0:
        yield Matmul(Matmul(outer.x, inner.x).made(), inner.weight, outer.bias).made()


def merged_siblings(value: Value) -> Iterator[dict[Value, Value]]:
    """Products that differ only in their weights and biases become slices of one."""
    if not (first := _sibling(value)):
        return
    others = {other: product for other in in_order(value.graph.outputs) if (product := _sibling(other))}
    siblings = {other: product for other, product in others.items() if _is_alike(product, first)}
    if len(siblings) < 2 or next(iter(siblings)) is not value:
        return
    dim = first.channel % len(value.shape)
    sizes = [sibling.shape[dim] for sibling in siblings]
    biases = [product.bias for product in siblings.values()]
    side = int(first.transposed) if isinstance(first, Convolution) else -1
    weight = joined([product.weight for product in siblings.values()], side)
    bias: Term = 0
    if given := next((each for each in biases if isinstance(each, Value)), None):
        parts = zip(biases, sizes, strict=True)
        bias = joined([b if isinstance(b, Value) else given.then("new_zeros.default", (n,)) for b, n in parts], 0)
    whole = replace(first, weight=weight, bias=bias).made()
    ends = zip(siblings, sizes, accumulate(sizes), strict=True)
    yield {sibling: whole.sliced(dim, range(end - size, end)) for sibling, size, end in ends}


def _sibling(value: Value) -> Matmul | Convolution | None:
    product = product_of(value)
    if not product or value.kind == "mv" or not (_has_spare_weights(product) and is_constant(product.bias)):
        return None
    has_vector = not isinstance(product.bias, Value) or product.bias.shape == (value.shape[product.channel],)
    return product if has_vector and getattr(product, "groups", 1) == 1 and not product.x.is_constant else None


def _has_spare_weights(product: Matmul | Convolution) -> bool:
    """Whether a copy of them can be made beforehand, and be worth its memory. One row reads each just once anyway."""
    is_one_row = isinstance(product, Matmul) and product.x.elements == product.x.shape[-1]
    return product.weight.is_constant and not is_one_row


def _is_alike(one: Matmul | Convolution, other: Matmul | Convolution) -> bool:
    same_taps = isinstance(one, Matmul) or one.weight.shape[2:] == other.weight.shape[2:]
    return same_taps and replace(one, weight=other.weight, bias=other.bias) == other


def _keeps_channels(x: Value, product: Matmul | Convolution) -> bool:
    """Whether a reshape on the way left the channels where they were."""
    if isinstance(product, Convolution):
        return x.shape[:2] == x.unshaped.shape[:2]
    return x.unshaped.kind != "mv" and x.shape[-1:] == x.unshaped.shape[-1:]


def _vector(term: Term, x: Value, dim: int) -> Term | None:
    """A constant that is broadcast against `x`, if it varies along no other dimension."""
    if not isinstance(term, Value):
        return term
    is_vector = term.is_constant and term.at_rank(len(x.shape)).shape[dim] == term.elements
    return term.reshaped((term.elements,)) if is_vector else None
