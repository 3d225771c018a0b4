"""A format is data: the width of a code, what each code stands for, the size of a group, and the type of its scale."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

from burnish.core.codes import INTEGER, TABLE, SmallFloat, Unit, by_rule
from burnish.core.errors import BurnishError

SCALE_BITS = {"bfloat16": 16, "e4m3": 8, "e8m0": 8}


@dataclass(frozen=True)
class Format:
    """A weight is the level of its code, times its group's scale."""

    name: str
    bits: int
    levels: str | tuple[float, ...] = INTEGER  # or a small float such as "e4m3", or the value of each code
    group: int | None = 128  # weights in a row that share a scale; None for the whole row
    scale: Literal["bfloat16", "e4m3", "e8m0"] = "bfloat16"  # "e4m3" comes with one more, for the whole matrix
    unused: tuple[int, ...] = ()  # codes that are never chosen
    fitted: Literal["rows", "cubic"] | None = None  # the levels are only a start, for a table to each row or a curve
    other_levels: tuple[float, ...] | None = None  # for the groups whose scale has its sign bit set

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise BurnishError(f"The format {self.name!r} {fault}.")

    @property
    def rule(self) -> str:
        return self.levels if isinstance(self.levels, str) else TABLE

    @property
    def values(self) -> list[float]:
        return by_rule(self.levels, self.bits) if isinstance(self.levels, str) else list(self.levels)

    def group_in(self, width: int) -> int:
        """For rows so wide. Zeros fill up the last group."""
        codes = Unit.of(self.bits).codes
        return min(self.group or width, width) + -min(self.group or width, width) % codes

    def stored_bits(self, width: int) -> float:
        """For each weight of such a row, with its scales, its table and what fills up its last group."""
        group = self.group_in(width)
        table = 16 << self.bits if self.fitted == "rows" else 0
        return (math.ceil(width / group) * (group * self.bits + SCALE_BITS[self.scale]) + table) / width

    def _fault(self) -> str | None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            return f"has {self.bits!r} bits. Give 2 to 8"
        if self.scale not in SCALE_BITS:
            return f"has scales of {self.scale!r}. Use one of {', '.join(SCALE_BITS)}"
        codes = Unit.of(self.bits).codes
        if self.group is not None and (type(self.group) is not int or self.group < 1 or self.group % codes):
            return f"has groups of {self.group!r}. With {self.bits} bits, give a multiple of {codes}, or None for a row"
        if isinstance(self.levels, str) and self.levels != INTEGER:
            small = SmallFloat.parse(self.levels)
            if not small or small.exponent + small.mantissa + 1 != self.bits:
                return f'has the rule {self.levels!r}. Give "integer", or a signed float of its width such as "e4m3"'
        tables = [
            table for table in (self.levels, self.other_levels) if table is not None and not isinstance(table, str)
        ]
        if not all(_is_table(table, 1 << self.bits) for table in tables):
            return f"needs {1 << self.bits} finite levels in a table, not all of them zero"
        is_known = isinstance(self.unused, Collection) and all(code in range(1 << self.bits) for code in self.unused)
        if not is_known or not any(value for code, value in enumerate(self.values) if code not in self.unused):
            return (
                f"has the unused codes {self.unused!r}. Give some from 0 to {(1 << self.bits) - 1}, and leave a level"
            )
        if self.fitted and (self.fitted not in ("rows", "cubic") or self.rule != TABLE or self.other_levels):
            return 'can be fitted only by "rows" or as a "cubic", from a table, and with no other levels'
        return (
            "has other levels, and so needs a scale with a sign" if self.other_levels and self.scale == "e8m0" else None
        )


def _is_table(levels: Collection[float], count: int) -> bool:
    try:
        return len(levels) == count and all(map(math.isfinite, levels)) and any(levels)
    except TypeError:
        return False


def _normal_quantiles() -> tuple[float, ...]:
    """NF4, as Dettmers et al. define it for QLoRA: seven levels below zero and eight above, between -1 and 1."""
    last = 1 - (1 / 32 + 1 / 30) / 2
    sides = [[NormalDist().inv_cdf(0.5 + (last - 0.5) * step / count) for step in range(count + 1)] for count in (7, 8)]
    return tuple(value / sides[1][-1] for value in (*(-each for each in sides[0][:0:-1]), *sides[1]))


_INT4 = tuple(by_rule(INTEGER, 4))

FORMATS = {
    each.name: each
    for each in (
        *(Format(f"int{bits}", bits) for bits in range(2, 9)),
        Format("ternary", 2, unused=(0,)),
        Format("fp8", 8, "e4m3", None, unused=(127, 255)),  # those two are NaN in the standard
        Format("fp6", 6, "e2m3"),
        Format("nf4", 4, _normal_quantiles(), 64),
        Format("learned4", 4, _normal_quantiles(), fitted="rows"),
        Format("cubic4", 4, _INT4, fitted="cubic"),
        Format("mxfp4", 4, "e2m1", 32, "e8m0"),
        Format("mxint8", 8, INTEGER, 32, "e8m0", unused=(0,)),
        Format("nvfp4", 4, "e2m1", 16, "e4m3"),
        Format("intfp4", 4, "e2m1", 16, "e4m3", other_levels=tuple(level * 6 / 8 for level in _INT4)),
    )
}


def format_of(given: str | Format) -> Format:
    """A name may have a size of group after it, as in "int4/32" or "int8/row"."""
    if isinstance(given, Format):
        return given
    name, _, group = given.partition("/") if isinstance(given, str) else ("", "", "")
    if name not in FORMATS or not (group.isdecimal() or group in ("", "row")):
        raise BurnishError(
            f'There is no format {given!r}. Use one of {", ".join(FORMATS)}, perhaps with a group as in "int4/32".'
        )
    return replace(FORMATS[name], name=given, group=None if group == "row" else int(group)) if group else FORMATS[name]
