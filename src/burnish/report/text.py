"""Numbers and tables, written the same way everywhere."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from burnish.core.verdict import Speedup

ABSENT = "-"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def flops(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T", "P")) if count else ABSENT


def _scaled(value: float, units: Sequence[str]) -> str:
    """Three significant digits, in units that are a thousand apart."""
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.3g} {units[0]}".rstrip()


def times(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:.2f}x"


def interval(speedup: Speedup) -> str:
    return f"{speedup.low:.2f} to {speedup.high:.2f}"


def error(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1e}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def operators(names: Sequence[str], most: int = 6) -> str:
    return " ".join(names if len(names) <= most else [*names[: most - 1], f"+{len(names) - most + 1}"])


def named(contender: str) -> str:
    return contender.replace("burnish", "Burnish")


def printable(words: str) -> str:
    """An LLM's words must not steer the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else "?" for each in words)


def mode(frozen: bool, precision: str = "match") -> str:
    weights = "frozen: the weights must not change" if frozen else "live: the weights are read at each call"
    return weights + f"; {precision} is permitted to all sides" * (precision != "match")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A header that starts with ">" is over numbers. Cells are plain text, never markup: they hold users' words."""
    columns = [
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    result.show_header = any(column.header for column in columns)
    for row in rows:
        result.add_row(*map(Text, row))
    return result
