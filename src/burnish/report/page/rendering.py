"""From a template and its values to HTML. Every value is escaped, and the page may run no script but its own."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from rich.table import Table

from burnish.report import text
from burnish.report.page.code import Highlighter

ABSENT = "\N{EN DASH}"
_MARK = b'<meta name="generator" content="Burnish">'


@dataclass(frozen=True)
class Page:
    template: str
    title: str
    values: Mapping[str, Any] = field(default_factory=dict)

    def html(self, is_live: bool = False) -> str:
        """A live page asks the server that it came from for news."""
        script, style = _asset("page.js"), _asset("page.css")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
        policy += "; base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * is_live
        frame = {"title": self.title, "is_live": is_live, "policy": policy, "script": script, "style": style}
        template = _environment().get_template(f"{self.template}.html.jinja")
        return template.render(self.values, highlighted=Highlighter(), **frame)


def is_page(path: Path) -> bool:
    """Whether Burnish wrote this file."""
    try:
        with path.open("rb") as file:
            return _MARK in file.read(200)
    except OSError:
        return False


def typeset(figure: str) -> str:
    """A figure as the terminal shows it, with the signs that a page can afford."""
    signed = figure.replace(" us", " \N{MICRO SIGN}s").replace("x", "\N{MULTIPLICATION SIGN}")
    return ABSENT if figure == text.ABSENT else signed


def duration(seconds: float | None) -> str:
    return typeset(text.duration(seconds))


def times(ratio: float | None) -> str:
    return typeset(text.times(ratio))


def multiple(ratio: float) -> str:
    return typeset(f"{ratio:g}x")


def share(part: float | None) -> str:
    return ABSENT if part is None else "<1%" if 0 < part < 0.005 else f"{part:.0%}"


def flops(count: float) -> str:
    return f"{text.flops(count)}{' ' * (count < 999.5)}FLOP"


def _error(value: float | None) -> str:
    return "0" if value == 0 else typeset(text.error(value))


def _cells(table: Table) -> list[tuple[str, ...]]:
    """The rows of a table that was made for the terminal."""
    columns = [map(str, column.cells) for column in table.columns]
    return list(zip(*columns, strict=True))


def _legible(value: object) -> object:
    """Control characters could reorder what is shown, and a lone surrogate cannot be saved."""
    is_odd = isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable()
    return text.printable(str(value).replace("\r\n", "\n")) if is_odd else value


@cache
def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath("templates", name).read_text(encoding="utf-8"))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_legible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, times=times, share=share, flops=flops, error=_error, cells=_cells)
    environment.filters.update(size=text.size, counted=text.counted, operators=text.operators, named=text.named)
    environment.filters.update(typeset=typeset)
    environment.globals.update(ABSENT=ABSENT, mode=text.mode)
    return environment
