"""Amounts of memory, as users write them."""

import re

from burnish.core.errors import BurnishError

_UNITS = {"": 1, "b": 1} | {f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}


def bytes_of(amount: object, subject: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", amount.lower()) if isinstance(amount, str) else None
    count = int(float(match[1]) * _UNITS[match[2]]) if match and match[2] in _UNITS else amount
    if type(count) is int and count > 0:
        return count
    raise BurnishError(
        f'{subject} {amount!r} is not an amount of memory. Give bytes, or a text like "12GB" or "800MiB".'
    )
