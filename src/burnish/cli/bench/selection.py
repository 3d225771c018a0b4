"""Which problems of a folder a run takes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from burnish.core.errors import BurnishError


def problems(folder: Path) -> dict[str, Path]:
    """By name, in the order of their numbers. A file whose name starts with _ or . is a helper, not a problem."""
    if not folder.is_dir():
        raise BurnishError(f"{folder} is not a folder. Give a folder of problem files.")
    found = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.rglob("*.py")}
    names = [name for name in found if not any(part.startswith(("_", ".")) for part in name.split("/"))]
    if not names:
        raise BurnishError(f"{folder} holds no .py file. Give a folder of problem files.")
    return {name: found[name] for name in sorted(names, key=_natural)}


def filtered(names: Sequence[str], terms: str | None) -> list[str]:
    if terms is None:
        return list(names)
    chosen: set[str] = set()
    for term in [term.strip() for term in terms.split(",") if term.strip()] or [terms]:
        if not (matches := [name for name in names if _matches(name, term)]):
            raise BurnishError(f"No problem matches {term!r}. Give --filter names, globs, numbers or ranges: 19-40,47.")
        chosen.update(matches)
    return [name for name in names if name in chosen]


def shard(names: Sequence[str], part: str) -> list[str]:
    """Dealt out in turn, since neighbours tend to cost alike."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", part)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BurnishError(f"--shard is {part!r}. Give I/N with I from 1 to N, such as 2/4.")
    return list(names[int(match[1]) - 1 :: int(match[2])])


def sample(names: Sequence[str], count: int) -> set[str]:
    """Evenly spread, so that nobody picks them."""
    return {names[(2 * i + 1) * len(names) // (2 * count)] for i in range(count)}


def _matches(name: str, term: str) -> bool:
    stem = PurePosixPath(name).name
    if span := re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", term):
        number = re.match(r"\d+", stem)
        return number is not None and int(span[1]) <= int(number[0]) <= int(span[2] or span[1])
    pattern = term.removesuffix(".py").casefold()
    forms = (name.casefold(), stem.casefold(), re.sub(r"^\d+_", "", stem).casefold())
    return any(form == pattern or fnmatchcase(form, pattern) for form in forms)


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
