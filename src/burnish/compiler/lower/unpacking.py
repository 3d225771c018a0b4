"""Low-bit codes, and products with them. One lowering serves every width, rule and table, on both kinds of device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import find
from burnish.compiler.ir.reducers import SUM, Contraction
from burnish.compiler.ir.values import EVERYWHERE, FLOAT, INT, Code, Load, Op, Value, cast, op, position, where
from burnish.compiler.lower.site import ONE, Lowering, Packing, Point, Rules, Site, Tensor, reduced, require
from burnish.core.codes import INTEGER, SmallFloat, Unit

RULES = Rules()
MANTISSA, BIAS, WORD = 23, 127, 32


@RULES.lowers("burnish.levels")
def levels(site: Site, words: Tensor, table: Tensor | None, after: Tensor, bits: int, rule: str, *_: Any) -> Tensor:
    unit, group = Unit.of(bits, 8 * words.dtype.itemsize), site.shape[-1].constant
    small, is_cpu = SmallFloat.parse(rule), (device := site.lowering.device).kind == "cpu"
    require(group and site.dtype.is_floating_point and (rule == INTEGER or small or table))
    units = site.shape[-1] // unit.codes
    if words.dtype == INT:
        packing = Packing(site.shape[-1].typical, unit.codes)
        site.lowering.packings |= {load.buffer: packing for load in find([words[words.anywhere]], Load)}

    def element(at: Point) -> Value:
        place, lane = divmod(at[-1], units)
        field, bit = _field(lambda word: cast(words[(*at[:-1], word * units + lane)], INT), place * bits, bits, unit)
        if rule == INTEGER:
            return integer(field, bit, bits) if is_cpu or device.is_amd else op("level", field, bit, bits)
        if small and table is None:
            return (
                _without_denormals(_right(field, bit), bits, small) if is_cpu else _small_float(field, bit, bits, small)
            )
        assert table
        field = _right(field, bit)
        if is_cpu and table.rank > 1:  # each lane has a table of its own
            return _chosen([table[(*at[:-1], Index.of(code))] for code in range(1 << bits)], field)
        code = Index.of(Code(field & (1 << bits) - 1, Index.of(1 << bits), EVERYWHERE))
        return table[(*at[:-1], code)]

    return site.result(element)


def packing_of(lowering: Lowering, b: Tensor) -> Packing | None:
    """How a matmul's second operand is packed along its depth, if it is."""
    found = (lowering.packings.get(load.buffer) for load in find([b[b.anywhere]], Load))
    return next((each for each in found if each and b.shape[-1].exactly_over(each.group)), None)


def summed(lowering: Lowering, a: Tensor, b: Tensor, packing: Packing) -> Callable[[Point], Value]:
    """A term for each unit, in which its codes are written out. What they all share, as a scale, is applied once."""

    def product(at: Point) -> Value:
        group, lane = lowering.axes.over([b.shape[-1] // packing.group, Index.of(packing.units)])
        lefts, rights = _factors(a, b, packing, at, group, lane)
        shared = {right.args[1] if isinstance(right, Op) and right.name == "mul" else None for right in rights}
        scale = shared.pop() if len(shared) == 1 else None
        terms = map(operator.mul, lefts, (right.children[0] if scale else right for right in rights))
        total = reduce(operator.add, terms)
        return reduced(SUM, [group, lane], total * scale if scale else total)

    return product


def multiplied(lowering: Lowering, a: Tensor, b: Tensor, packing: Packing) -> Callable[[Point], Value]:
    """For a matrix unit: a product for each code of a unit, all from one tile of words."""

    def product(at: Point) -> Value:
        (unit,) = lowering.axes.over([b.shape[-1] // packing.codes])
        terms = map(operator.mul, *_factors(a, b, packing, at, *divmod(unit, packing.units)))
        return reduced(Contraction("add", a.dtype), [unit], reduce(operator.add, terms))

    return product


def ordered(lowering: Lowering, a: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    """A copy in which all that meets one code of the units lies together, so that a tile's loads fill cache lines."""
    *batch, rows, depth = a.shape
    group, units = packing.group, packing.units
    shape = (*batch, Index.of(packing.codes), depth // group, rows, Index.of(units))
    copy = lowering.copied_once(
        Tensor(shape, dtype, lambda at: a[(*at[:-4], at[-2], at[-3] * group + at[-4] * units + at[-1])])
    )
    return copy.reindexed(
        a.shape, lambda at: (*at[:-2], at[-1] % group // units, at[-1] // group, at[-2], at[-1] % units)
    )


def _factors(
    a: Tensor, b: Tensor, packing: Packing, at: Point, group: Index, lane: Index
) -> tuple[list[Value], list[Value]]:
    depths = [group * packing.group + lane + place * packing.units for place in range(packing.codes)]
    return [a[(*at[:-1], depth)] for depth in depths], [b[(*at[:-2], at[-1], depth)] for depth in depths]


def _field(word: Callable[[Index], Value], start: Index, bits: int, unit: Unit) -> tuple[Value, int]:
    """A word that has the code at this bit. Its other bits hold anything."""
    number, bit = divmod(start, WORD) if unit.words > 1 else (Index.of(0), start)
    if bit.constant is not None and bit.constant + bits <= WORD:
        return word(number), bit.constant
    shift = position(bit, INT)
    low = op("shift_right", word(number), shift)
    if unit.words == 1:
        return low, 0
    # The shift has filled the top with the sign. One by all 32 bits is not defined, so those go in two steps.
    top = op("shift_left", op("shift_left", -1, 31 - shift), 1)
    high = op("shift_left", op("shift_left", word((number + ONE) % unit.words), 31 - shift), 1)
    return low & ~top | high, 0


def integer(field: Value, bit: int, bits: int) -> Value:
    """For NVIDIA's cards the operation `level` stands for this until it is printed: they have quicker ways."""
    field, mask, base = in_mantissa(field, bit, bits)
    filled = field | bits_of(math.inf)  # once for a word's codes, so that one mask then makes each
    return op("bitcast", filled & (mask | bits_of(base))) - (base + (1 << bits - 1))


def in_mantissa(field: Value, bit: int, bits: int) -> tuple[Value, int, float]:
    """A word, the code's mask in it, and the float whose mantissa has a unit of one there. That needs no conversion."""
    if bit + bits > MANTISSA:
        shift = WORD // 2 if bit >= WORD // 2 else bit
        field, bit = _right(field, shift), bit - shift
    return field, (1 << bits) - 1 << bit, 2.0 ** (MANTISSA - bit)


def _small_float(field: Value, bit: int, bits: int, kind: SmallFloat) -> Value:
    """From the top of a word, a shift takes the code to its place in a float, and leaves the sign behind."""
    width, lowest = kind.exponent + kind.mantissa, MANTISSA - kind.mantissa
    mask = (1 << width) - 1 << lowest | (-(1 << WORD - 1) if bits > width else 0)
    raised = op("shift_left", field, WORD - bits - bit) if bit + bits < WORD else field
    return op("bitcast", _right(raised, WORD - bits - lowest) & mask) * 2.0 ** (BIAS - kind.bias)


def _without_denormals(field: Value, bits: int, kind: SmallFloat) -> Value:
    """Some CPUs take a hundred times as long to multiply one. A GPU does not mind."""
    width = kind.exponent + kind.mantissa
    magnitude = field & (1 << width) - 1
    normal = op("bitcast", op("shift_left", magnitude, MANTISSA - kind.mantissa) + (BIAS - kind.bias << MANTISSA))
    value = where(magnitude < 1 << kind.mantissa, cast(magnitude, FLOAT) * kind.value(1), normal)
    if bits == width:
        return value
    return op("bitcast", op("bitcast", value) | op("shift_left", _right(field, width), WORD - 1))


def _chosen(entries: Sequence[Value], field: Value, bit: int = 0) -> Value:
    if len(entries) == 1:
        return entries[0]
    return _chosen(
        [*map(lambda a, b: where((field & 1 << bit).eq(0), a, b), entries[::2], entries[1::2])], field, bit + 1
    )


def _right(field: Value, bit: int) -> Value:
    return op("shift_right", field, bit) if bit else field


def bits_of(number: float, dtype: torch.dtype = FLOAT) -> int:
    return int(torch.tensor(number, dtype=dtype, device="cpu").view(INT if dtype == FLOAT else torch.int16))
