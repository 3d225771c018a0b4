"""Which problems of a folder a run takes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from burnish.checker import flashinfer
from burnish.cli import output
from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.report import text

_GOLDEN = (5**0.5 - 1) / 2


def problems(folder: Path, without: Path | None = None) -> dict[str, Path]:
    """By name, in the order of their numbers. `without` is a folder inside it that holds something else."""
    if not folder.is_dir():
        raise BurnishError(f"{folder} is not a folder. Give a folder of problem files.")
    is_data_set = bool(visible(folder / "definitions", ".json"))
    found = {} if is_data_set else visible(folder, ".py")
    if without and without.resolve().is_relative_to(folder.resolve()):
        found = {name: path for name, path in found.items() if not path.resolve().is_relative_to(without.resolve())}
    found = found or _workloads(folder / "definitions" if is_data_set else folder)
    if not found:
        raise BurnishError(
            f"{folder} holds no .py file and no FlashInfer-Bench workload. Give a folder of problem files."
        )
    return found


def visible(folder: Path, suffix: str) -> dict[str, Path]:
    """A file or a folder whose name starts with _ or . is a helper."""
    found = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.rglob(f"*{suffix}")}
    names = [name for name in found if not any(part.startswith(("_", ".")) for part in name.split("/"))]
    return {name: found[name] for name in sorted(names, key=_natural) if not found[name].is_dir()}


def file_of(problem: Path) -> Path:
    """A workload's path is its definition's, with its number after a colon."""
    return problem.with_name(re.sub(r":\d+$", "", problem.name))


def digest_of(path: Path) -> str:
    try:
        workload = flashinfer.locate(str(path))
        return digest(workload.kernel, workload.workload) if workload else digest(path.read_bytes())
    except (OSError, BurnishError):
        return ""  # the worker says why, as this problem's error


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


def scattered(names: Sequence[str]) -> list[str]:
    """By the golden ratio, so that however many come first are spread over them all."""
    left = list(names)
    return [left.pop(int(turn * _GOLDEN % 1 * len(left))) for turn in range(len(names))]


def _workloads(folder: Path) -> dict[str, Path]:
    """Of the FlashInfer-Bench definitions in a folder."""
    found, idle = dict[str, Path](), 0
    for name, path in visible(folder, ".json").items():
        try:
            count = len(flashinfer.workloads(path))
        except BurnishError:
            # A broken definition counts as an error. Elsewhere the file may be anything, such as a run's results.
            if "definitions" in path.absolute().parent.parts or path.with_suffix(".jsonl").exists():
                found[name] = path
            continue
        found |= {f"{name}:{number}": Path(f"{path}:{number}") for number in range(1, count + 1)}
        idle += not count
    if idle:
        output.say(f"Left out for want of a workload: {text.counted(idle, 'definition')}.")
    return found


def _matches(name: str, term: str) -> bool:
    stem = PurePosixPath(name).name
    if span := re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", term):
        number = re.match(r"\d+", stem)
        return number is not None and int(span[1]) <= int(number[0]) <= int(span[2] or span[1])
    pattern = re.sub(r"\.py$|\.json(?=:|$)", "", term).casefold()
    forms: tuple[str, ...] = (name.casefold(), stem.casefold(), re.sub(r"^\d+_", "", stem).casefold())
    forms += tuple(re.sub(r":\d+$", "", form) for form in forms)  # a definition stands for all its workloads
    return any(form == pattern or fnmatchcase(form, pattern) for form in forms)


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
