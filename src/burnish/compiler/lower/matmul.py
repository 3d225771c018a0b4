"""Matmuls. A recipe says how the operands reach the device's fastest multiplier."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from burnish.compiler.ir.index import Index, product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import SUM, Chained, Contraction, Reducer
from burnish.compiler.ir.values import FLOAT, Fallback, Load, Lookup, Value, narrow, op, where
from burnish.compiler.lower import unpacking
from burnish.compiler.lower.halves import product_of_halves
from burnish.compiler.lower.movement import read_padded
from burnish.compiler.lower.narrowing import in_two_halves, nearest_tf32, to_tf32
from burnish.compiler.lower.operands import aligned, in_shares, innermost, is_a_matrix, is_transposed, is_vectored
from burnish.compiler.lower.site import (
    ONE,
    ZERO,
    Lowering,
    Packing,
    Point,
    Rules,
    Shape,
    Site,
    Tensor,
    reduced,
    require,
)
from burnish.core.device import Device

RULES = Rules()

SMALLEST_IN_PARTS = 2.0**-100  # the low part of anything much smaller would be subnormal
FEW_ROWS = 128  # that do not fill a tile
FEW_QUERIES = 4  # times fewer than the keys
SLENDER = 16  # of the 256 elements on one face of the smallest tile

# Both operands are indexed [*batch, line, depth]: `b` is held transposed, so that the two sides are alike.
Product = Callable[[Point], Value]
Way = Callable[[Lowering, Tensor, Tensor], Product]


def panel_width(device: Device) -> int:
    """The columns of one packed panel. The microkernel's header has the same number, and kernels assert it."""
    return max(16, 2 * device.lanes)


@RULES.lowers("mm", "bmm")
def mm(site: Site, a: Tensor, b: Tensor, out_dtype: Any = None) -> Tensor:
    return addmm(site, None, a, b, out_dtype)


@RULES.lowers("mv")
def mv(site: Site, a: Tensor, vector: Tensor) -> Tensor:
    column = Site(site.lowering, ((*site.shape, ONE),), site.dtypes)
    return mm(column, a, vector.reshaped([*vector.shape, ONE])).reshaped(site.shape)


@RULES.lowers("addmm", "baddbmm")
def addmm(
    site: Site, bias: Tensor | None, a: Tensor, b: Tensor, out_dtype: Any = None, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    require(site.dtype.is_floating_point and a.dtype == b.dtype == site.dtype and out_dtype is None and alpha != 0)
    lowering, b = site.lowering, b.transposed()
    product = _product(lowering, a, b)
    at = lowering.axes.over(site.shape)
    value = product(at) * alpha
    if bias is not None and beta != 0:
        value = value + bias[at] * beta
    return lowering.add((lowering.temporary("product", site.shape, site.dtype), at, value))[0]


def stored_product(lowering: Lowering, a: Tensor, b: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    return lowering.store(Tensor(shape, dtype, _product(lowering, a, b)), lowering.temporary("product", shape, dtype))


def _product(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    way, shares = lowering.recipe.way, lowering.recipe.count
    if not way.startswith("chained") and _shares_its_weights(a, b):
        (batch, rows, depth), weights = a.shape, b.reindexed(b.shape[1:], lambda at: (ZERO, *at))
        whole = _product(lowering, a.reshaped([batch * rows, depth]), weights)
        return lambda at: whole((at[0] * rows + at[1], at[2]))
    if b.shape[-2] is ONE and unpacking.packing_of(lowering, a) and not unpacking.packing_of(lowering, b):
        transposed = _product(lowering, b, a)
        return lambda at: transposed((*at[:-2], at[-1], at[-2]))
    lowering.matmuls.append((a, b))
    if way.startswith(("summed", "unpacked")):
        packing = unpacking.packing_of(lowering, b)
        return _with_codes(lowering, a, b, packing) if packing else _contracted(lowering, a, b, SUM)
    if way == "packed" and a.shape[-2] is ONE and is_a_matrix(b):
        return _packed(lowering, a, b)
    # One line for each head is enough for a chain. Heads that share their keys become its rows.
    has_rows = is_a_matrix(a) or (way.startswith("chained") and a.shape[-2] is ONE and _has_heads(b))
    if not (has_rows and is_a_matrix(b)) or (lowering.device.kind == "cuda" and _is_slender(a, b)):
        return _contracted(lowering, a, b, SUM)
    return _in_shares(lowering, a, b, WAYS[way], shares) if shares else WAYS[way](lowering, a, b)


def _with_codes(lowering: Lowering, a: Tensor, b: Tensor, packing: Packing) -> Product:
    is_ordered = lowering.recipe.way in ("summed_ordered", "unpacked_ordered")
    if lowering.recipe.way.startswith("unpacked"):
        a = unpacking.ordered(lowering, a, packing, a.dtype) if is_ordered else _operand(lowering, a)
        return unpacking.multiplied(lowering, a, b, packing)
    if lowering.device.kind == "cuda":  # unpacking leaves no time to work on the vector again in each program
        a = unpacking.ordered(lowering, a, packing, FLOAT) if is_ordered else lowering.worked_out(a)
        return unpacking.summed(lowering, a, b, packing)
    # A CPU's vectors run across the matrix's rows, which no prologue or epilogue may disturb.
    product = unpacking.summed(lowering, lowering.copy("operand", a, FLOAT), b, packing)
    return lowering.copy("sums", Tensor((*a.shape[:-1], b.shape[-2]), FLOAT, product)).__getitem__


def _shares_its_weights(a: Tensor, b: Tensor) -> bool:
    """Whether a batch of few rows each meets one `b`, as PyTorch has it for a linear layer of a transposed input."""
    if (a.rank, b.rank) != (3, 3) or a.shape[0] is ONE or a.shape[1].high >= FEW_ROWS:
        return False
    is_broadcast = any(position.free and not position.free & a[a.anywhere].free for position in a.anywhere[:2])
    return not is_broadcast and not b.anywhere[0].free & b[b.anywhere].free


def _is_slender(a: Tensor, b: Tensor) -> bool:
    """Whether two of its three sides are so short that a matrix unit would multiply little but padding."""
    shortest, second, _ = sorted(extent.high for extent in (*a.shape[-2:], b.shape[-2]))
    return shortest * second <= SLENDER


def _has_heads(x: Tensor) -> bool:
    """Whether it stands for several matrices, as keys do and weights do not. They may all be one, repeated."""
    return product(x.shape[:-2]) is not ONE


def _contracted(
    lowering: Lowering, a: Tensor, b: Tensor, reducer: Reducer, times: Callable[..., Value] = operator.mul
) -> Product:
    def product(at: Point) -> Value:
        (depth,) = lowering.axes.over(a.shape[-1:])
        return reduced(reducer, [depth], times(a[(*at[:-1], depth)], b[(*at[:-2], at[-1], depth)]))

    return product


def _direct(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    return _as_permitted(lowering, _operand(lowering, a), _operand(lowering, b))


def _as_permitted(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    reducer, rounded = permitted(lowering, a.dtype, lowering.precision.tf32_matmul)
    a, b = (Tensor(x.shape, x.dtype, lambda at, x=x: rounded(x[at])) for x in (a, b))  # type: ignore[misc]
    return _contracted(lowering, a, b, reducer)


def _aligned(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    def ready(x: Tensor) -> Tensor:
        if is_vectored(x):
            return aligned(_operand(lowering, x))
        return lowering.copy("aligned", aligned(x), last=innermost(x))

    return _as_permitted(lowering, ready(a), ready(b))


def _bfloat16(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    require(lowering.precision.bf16)
    a, b = (lowering.copy("bfloat16", x, torch.bfloat16, innermost(x)) for x in map(aligned, (a, b)))
    return _contracted(lowering, a, b, Contraction("add", torch.bfloat16))


def _packed(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    return _contracted(lowering, prologue(lowering, a), panels(lowering, b), Contraction("add", FLOAT))


def _packed_first(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    """The transposed product, for when `a` is the cheaper side to pack."""
    product = _packed(lowering, b, a)
    return lambda at: product((*at[:-2], at[-1], at[-2]))


def _halves(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    a, b = _operand(lowering, a), _operand(lowering, b)
    return product_of_halves(lowering, a, b, exact=_as_permitted(lowering, a, b))


def _parts(lowering: Lowering, a: Tensor, b: Tensor) -> Product:
    """Each element is split into two TF32 parts as it is read: slower than halves, but with no pass beforehand."""
    a, b = _operand(lowering, a), _operand(lowering, b)

    def split(x: Value) -> tuple[Value, Value]:
        """What two parts cannot hold becomes NaN, which sends its tiles to the exact sum."""
        high = nearest_tf32(x)
        return high, where((abs(x) < SMALLEST_IN_PARTS) & x.ne(0), math.nan, x - high)

    def product(at: Point) -> Value:
        (depth,) = lowering.axes.over(a.shape[-1:])
        left, right = split(a[(*at[:-1], depth)]), split(b[(*at[:-2], at[-1], depth)])
        term = left[1] * right[0] + left[0] * right[1] + left[0] * right[0]
        sums = reduced(Contraction("add", FLOAT, is_tf32=True), [depth], term)
        return Fallback(abs(sums) < math.inf, sums, _contracted(lowering, a, b, Contraction("add", FLOAT))(at))

    return product


def _chained(lowering: Lowering, a: Tensor, b: Tensor, waits: bool = False, is_exact: bool = False) -> Product:
    """For two matmuls that are to share a kernel. `a` is made ready as it is computed, and `b` beforehand.

    But a long `b` that few rows read, such as a cache, is made ready tile by tile: most of it may be hidden.
    """
    if lowering.follows_a_product(b) and not lowering.follows_a_product(a):
        transposed = _chained(lowering, b, a, waits, is_exact)
        return lambda at: transposed((*at[:-2], at[-1], at[-2]))
    is_exact &= lowering.follows_a_product(a)
    a, chained = prologue(lowering, a), partial(Chained, "add", waits=waits)
    is_streamed = _has_heads(b) and FEW_QUERIES * a.shape[-2].typical <= max(n.typical for n in b.shape[-2:])
    if lowering.device.kind == "cpu":
        return _contracted(lowering, a, _operand(lowering, b) if is_streamed else panels(lowering, b), chained(FLOAT))
    if a.dtype != FLOAT:
        times = partial(in_two_halves, dtype=a.dtype) if is_exact else operator.mul
        return _contracted(lowering, a, _operand(lowering, b), chained(a.dtype), times)
    if lowering.precision.bf16:
        b = _operand(lowering, b) if is_streamed else lowering.copy("bfloat16", b, torch.bfloat16, innermost(b))
        return _contracted(lowering, a, b, chained(torch.bfloat16))
    names = ["tf32"] if lowering.precision.tf32_matmul else ["high_part", "low_part"]
    if is_streamed:
        b = _operand(lowering, b)
        copies = [Tensor(b.shape, FLOAT, lambda at, name=name: op(name, b[at])) for name in names]  # type: ignore[misc]
    else:
        at = lowering.axes.over((padded := aligned(b)).shape)
        copies = lowering.add(*((lowering.temporary(n, padded.shape, FLOAT), at, op(n, padded[at])) for n in names))
        lowering.keep_last_apart()

    def product(at: Point) -> Value:
        (depth,) = lowering.axes.over(a.shape[-1:])
        left = [op(name, a[(*at[:-1], depth)]) for name in names]
        right = [copy[(*at[:-2], at[-1], depth)] for copy in copies]
        term = left[0] * right[0]
        term = left[1] * right[0] + left[0] * right[1] + term if len(names) > 1 else term
        return reduced(chained(FLOAT, is_tf32=True), [depth], term)

    return product


def _in_shares(lowering: Lowering, a: Tensor, b: Tensor, way: Way, count: int) -> Product:
    """A matmul for each share of the depth, with its own scales and its own check, and then their sum."""
    a, b = in_shares(_operand(lowering, a), count), in_shares(_operand(lowering, b), count)
    shape = (*a.shape[:-1], b.shape[-2])
    shares = lowering.copy("shares", Tensor(shape, FLOAT, way(lowering, a, b)))
    (sums,) = lowering.reduce("sums", SUM, shape, [len(shape) - 3], lambda at: (shares[at],))
    return lambda at: sums[(*at[:-2], ZERO, *at[-2:])]


WAYS: dict[str, Way] = {
    "direct": _direct,
    "aligned": _aligned,
    "packed": _packed,
    "packed_first": _packed_first,
    "halves": _halves,
    "parts": _parts,
    "bfloat16": _bfloat16,
    "chained": _chained,
    "chained_twice": partial(_chained, waits=True),
    "chained_exact": partial(_chained, is_exact=True),
}


def permitted(lowering: Lowering, dtype: torch.dtype, tf32: bool) -> tuple[Contraction, Callable[[Value], Value]]:
    """The fastest product that needs no scaling, and what makes an operand for it."""
    if lowering.device.kind == "cuda" and dtype == FLOAT and lowering.precision.bf16:
        return Contraction("add", torch.bfloat16), lambda value: narrow(value, torch.bfloat16)
    if lowering.device.kind == "cuda" and dtype == FLOAT and tf32:
        return Contraction("add", FLOAT, is_tf32=True), to_tf32
    return Contraction("add", dtype if lowering.device.kind == "cuda" else FLOAT), lambda value: value


def _operand(lowering: Lowering, x: Tensor) -> Tensor:
    """A `prologue` that keeps the layout of what it reads."""
    return prologue(lowering, x.transposed()).transposed() if is_transposed(x) else prologue(lowering, x)


def prologue(lowering: Lowering, x: Tensor, last: Collection[int] = ()) -> Tensor:
    """Gives a computed operand a nest of its own, so that fusion can weigh repeating it against storing it."""
    value = x[x.anywhere]
    if isinstance(value, Load) and not find([value], Lookup):
        return x
    return lowering.store(x, lowering.temporary("operand", x.shape, x.dtype, last))


def panels(lowering: Lowering, x: Tensor) -> Tensor:
    """A copy in the order in which the microkernel reads: a panel of lines at a time, by depth."""
    width = Index.of(panel_width(lowering.device))
    *batch, lines, depth = x.shape
    shape = (*batch, lines.ceil_over(width.typical), depth, width)
    source = Tensor(shape, FLOAT, lambda at: read_padded(x, (*at[:-3], at[-3] * width + at[-1], at[-2]), 0))
    packed = lowering.copy("packed", source)
    return packed.reindexed(x.shape, lambda at: (*at[:-2], at[-2] // width, at[-1], at[-2] % width))
