"""Matmuls. A recipe says how the operands reach the device's fastest multiplier."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import SUM, Contraction
from burnish.compiler.ir.values import FLOAT, Load, Lookup, Reduce, Value
from burnish.compiler.lower.halves import product_of_halves
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.site import ONE, Lowering, Point, Rules, Site, Tensor, require
from burnish.core.device import Device

RULES = Rules()

# Both operands are indexed [*batch, line, depth]: `b` is held transposed, so that the two sides are alike.
Product = Callable[[Point], Value]


def panel_width(device: Device) -> int:
    """The columns of one packed panel. The microkernel's header has the same number, and kernels assert it."""
    return max(16, 2 * device.lanes)


@RULES.lowers("mm", "bmm")
def mm(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return addmm(site, None, a, b)


@RULES.lowers("mv")
def mv(site: Site, a: Tensor, vector: Tensor) -> Tensor:
    column = Site(site.lowering, ((*site.shape, ONE),), site.dtypes)
    return mm(column, a, vector.reshaped([*vector.shape, ONE])).reshaped(site.shape)


@RULES.lowers("addmm", "baddbmm")
def addmm(site: Site, bias: Tensor | None, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    require(site.dtype.is_floating_point and a.dtype == b.dtype == site.dtype and alpha != 0)
    lowering, b = site.lowering, b.transposed()
    lowering.matmuls.append((a, b))
    product = _recipe(lowering, a, b)(lowering, a, b)
    at = lowering.axes.over(site.shape)
    value = product(at) * alpha
    if bias is not None and beta != 0:
        value = value + bias[at] * beta
    return lowering.add((lowering.temporary("product", site.shape, site.dtype), at, value))[0]


def _recipe(lowering: Lowering, a: Tensor, b: Tensor) -> Callable[[Lowering, Tensor, Tensor], Product]:
    if lowering.recipe == "packed" and a.shape[-2] is ONE and _is_matrix(b):
        return _packed  # the microkernel streams packed weights faster than a reduction reads plain ones
    return RECIPES[lowering.recipe] if _is_matrix(a) and _is_matrix(b) else _summed


def _is_matrix(x: Tensor) -> bool:
    """Whether it varies along both lines and depth. A vector, or an expanded one, has no use for a matrix unit."""
    return all(position.free & x[x.anywhere].free for position in x.anywhere[-2:])


def _contracted(lowering: Lowering, a: Tensor, b: Tensor, reducer: Any) -> Product:
    def product(at: Point) -> Value:
        (depth,) = lowering.axes.over(a.shape[-1:])
        term = a[(*at[:-1], depth)] * b[(*at[:-2], at[-1], depth)]
        return Reduce(reducer, depth.free, (term,)).parts[0] if depth.free else term

    return product


def _summed(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    return _contracted(lowering, a, b, SUM)


def _direct(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    operands = a.dtype if lowering.device.kind == "cuda" else FLOAT
    return _contracted(lowering, prologue(lowering, a), prologue(lowering, b), Contraction("add", operands))


def _packed(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    return _contracted(lowering, prologue(lowering, a), _panels(lowering, b), Contraction("add", FLOAT))


def _packed_first(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    """The transposed product, for when `a` is the cheaper side to pack."""
    product = _packed(lowering, b, a)
    return lambda at: product((*at[:-2], at[-1], at[-2]))


def _halves(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    a, b = prologue(lowering, a), prologue(lowering, b)
    return product_of_halves(lowering, a, b, exact=_contracted(lowering, a, b, Contraction("add", FLOAT)))


RECIPES = {"direct": _direct, "packed": _packed, "packed_first": _packed_first, "halves": _halves}


def prologue(lowering: Lowering, x: Tensor) -> Tensor:
    """Gives a computed operand a nest of its own, so that fusion can weigh repeating it against storing it."""
    value = x[x.anywhere]
    if isinstance(value, Load) and not find([value], Lookup):
        return x
    return lowering.store(x, lowering.temporary("operand", x.shape, x.dtype))


def _panels(lowering: Lowering, x: Tensor) -> Tensor:
    """A copy in the order in which the microkernel reads: a panel of lines at a time, by depth."""
    width = Index.of(panel_width(lowering.device))
    *batch, lines, depth = x.shape
    shape = (*batch, lines.ceil_over(width.typical), depth, width)
    source = Tensor(shape, FLOAT, lambda at: read_padded(x, (*at[:-3], at[-3] * width + at[-1], at[-2]), 0))
    packed = lowering.store(source, lowering.temporary("packed", shape, torch.float32))
    lowering.keep_last_apart()
    return packed.reindexed(x.shape, lambda at: (*at[:-2], at[-2] // width, at[-1], at[-2] % width))
