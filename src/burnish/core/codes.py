"""Low-bit codes: how they lie in words, what they stand for, and the operator that unpacks them.

A *unit* is the fewest codes that fill whole words, such as eight of 4 bits in one word, or 32 of 3 bits in three.
The units of a group are interleaved, so that the same bits of neighbouring words hold neighbouring codes.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

LEVELS = "burnish.levels.default"
INTEGER, TABLE = "integer", "table"  # the other rules are small floats, such as "e4m3"


@dataclass(frozen=True)
class Unit:
    codes: int
    words: int

    @staticmethod
    def of(bits: int, word_bits: int = 32) -> Unit:
        common = math.gcd(bits, word_bits)
        return Unit(word_bits // common, bits // common)


@dataclass(frozen=True)
class SmallFloat:
    """With no infinity and no NaN. It has a sign if a bit is left for one, and subnormals if it has a mantissa."""

    exponent: int
    mantissa: int

    @staticmethod
    def parse(rule: str) -> SmallFloat | None:
        match = re.fullmatch(r"e([1-8])m([0-6])", rule)
        return SmallFloat(int(match[1]), int(match[2])) if match else None

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def value(self, code: int) -> float:
        high, fraction = divmod(code, 1 << self.mantissa)
        sign, exponent = divmod(high, 1 << self.exponent)
        significand = fraction / (1 << self.mantissa) + (exponent > 0)
        return (-1.0) ** sign * math.ldexp(significand, max(exponent, 1) - self.bias)


def by_rule(rule: str, bits: int) -> list[float]:
    """The value of each code. An integer's is the code less half its range."""
    small = SmallFloat.parse(rule)
    return [small.value(code) if small else float(code - (1 << bits - 1)) for code in range(1 << bits)]


def packed(codes: Tensor, bits: int) -> Tensor:
    """From groups of codes along the last dimension, to their words."""
    unit = Unit.of(bits)
    codes = codes.unflatten(-1, (unit.codes, -1))
    words = codes.new_zeros((*codes.shape[:-2], unit.words, codes.shape[-1]), dtype=torch.int32)
    for place in range(unit.codes):
        (word, bit), code = divmod(place * bits, 32), codes[..., place, :].int()
        words[..., word, :] |= code << bit
        if bit + bits > 32:
            words[..., word + 1, :] |= code >> 32 - bit
    return words.flatten(-2)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Bytes may be the words, for a width that divides them."""
    unit, words = Unit.of(bits, width := 8 * words.dtype.itemsize), words.int()
    if unit.codes == 1:
        return words
    words, parts = words.contiguous().unflatten(-1, (unit.words, -1)), []
    for word in range(unit.words):
        first = -word * width % bits  # where the first code begins that begins in this word
        parts.append(words[..., word, None, :] >> torch.arange(first, width, bits, device=words.device).int()[:, None])
        if low := (width - first) % bits:  # so many bits of the last one are here, and the others in the next word
            parts[-1][..., -1, :].bitwise_and_((1 << low) - 1).bitwise_or_(words[..., word + 1, :] << low)
    return (torch.cat(parts, -2) if parts[1:] else parts[0]).bitwise_and_((1 << bits) - 1).flatten(-2)


def _levels(words: Tensor, table: Tensor | None, after: Tensor, bits: int, rule: str, dtype: torch.dtype) -> Tensor:
    """The values of the codes in `words`, whose last dimension is a group. A table may differ by their first ones.

    A table overrules a small float's rule: it is for a device that looks up faster than it computes.
    `after` is not read. With it the result depends on more than weights, so freezing does not keep it at full size.
    """
    codes = unpacked(words, bits).contiguous()
    if rule == INTEGER:
        return (codes - (1 << bits - 1)).to(dtype)
    table = _table(rule, bits, words.device) if table is None else table
    if table.ndim == 1:
        return table.to(dtype).index_select(0, codes.flatten()).view(codes.shape)
    return table.to(dtype).expand(*codes.shape[:-1], -1).gather(-1, codes.long())


@cache
def _table(rule: str, bits: int, device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot record its copy from the host."""
    return torch.tensor(by_rule(rule, bits), device=device)


def _shape(words: Tensor, table: Tensor | None, after: Tensor, bits: int, rule: str, dtype: torch.dtype) -> Tensor:
    return words.new_empty((*words.shape[:-1], words.shape[-1] * 8 * words.dtype.itemsize // bits), dtype=dtype)


_LIBRARY = torch.library.Library("burnish", "FRAGMENT")
_LIBRARY.define("levels(Tensor words, Tensor? table, Tensor after, int bits, str rule, ScalarType dtype) -> Tensor")
_LIBRARY.impl("levels", _levels, "CompositeExplicitAutograd")
_LIBRARY.impl("levels", _shape, "Meta")
