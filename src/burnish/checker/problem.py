"""A problem file, at its own sizes or at others."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from burnish.checker import flashinfer
from burnish.checker.source import Definition, Source
from burnish.core import files
from burnish.core.errors import BurnishError

_HINT = "A problem is a Python file that defines Model, or a FlashInfer-Bench definition."


def locate(problem: str | os.PathLike[str] | Source) -> Source:
    if not isinstance(problem, str | os.PathLike):
        return problem
    name = os.fspath(problem)
    return flashinfer.locate(name) or ProblemFile(Path(name))


@dataclass(init=False)
class ProblemFile:
    """Its sizes are the whole numbers among its globals, and those in its tuples, such as `input_shape.0`."""

    path: Path
    source: bytes | str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.source = files.read(self.path, _HINT)

    @property
    def name(self) -> str:
        return str(self.path)

    def sizes(self, changed: Mapping[str, int] | None = None) -> dict[str, int]:
        with files.blaming(self.path):
            return _sizes(vars(files.execute(self.path, self.source, partial(_resize, changed) if changed else None)))

    def define(self, sizes: Mapping[str, int]) -> Definition:
        """A size is set again after each statement, so what the file works out from it follows."""
        with files.blaming(self.path):
            module = files.execute(self.path, self.source, partial(_resize, sizes) if sizes else None)
        if unknown := sizes.keys() - (known := _sizes(vars(module))).keys():
            choice = f"Its sizes are {', '.join(known)}." if known else "Only numbers among its globals can be changed."
            raise BurnishError(f"{self.path} has no size called {min(unknown)}. {choice}")
        model, get_init_inputs, get_inputs = files.problem_of(module, self.path)
        return Definition(
            partial(self._call, model),
            partial(self._arguments, get_init_inputs, "get_init_inputs"),
            partial(self._arguments, get_inputs, "get_inputs"),
        )

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        with files.blaming(self.path):
            return function(*args)

    def _arguments(self, function: Callable[[], Any], name: str) -> tuple[Any, ...]:
        return files.arguments(self._call(function), f"{name}() in {self.path}")


def _sizes(names: Mapping[str, Any]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, value in names.items():
        parts = (
            {f"{name}.{at}": item for at, item in enumerate(value)} if type(value) in (tuple, list) else {name: value}
        )
        found |= {key: item for key, item in parts.items() if type(item) is int and not name.startswith("_")}
    return found


def _resize(sizes: Mapping[str, int], names: dict[str, Any]) -> None:
    for key in sizes.keys() & _sizes(names).keys():
        name, _, at = key.partition(".")
        old = names[name]
        names[name] = type(old)([*old[: int(at)], sizes[key], *old[int(at) + 1 :]]) if at else sizes[key]
