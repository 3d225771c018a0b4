"""How large a model and a file may be. Past these, Burnish refuses at once, where it would otherwise seem to hang."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from pathlib import Path

from burnish.core.errors import BurnishError

MOST_OPERATORS = 100_000  # in one call of a model
SOURCE_MIB, SOURCE_FILES = 4, 200  # of a problem, or of a solution with the files beside it
MANIFEST_MIB = 256  # of a task's or a bundle's manifest, and of each other file in a bundle


class TooLarge(BurnishError):
    """The input lies past one of these limits."""


def operator_counter() -> Callable[[], None]:
    """To be called for each operator while a model runs in eager, which is far quicker than tracing it."""
    operators = count(1)

    def counter() -> None:
        if next(operators) > MOST_OPERATORS:
            raise TooLarge(
                f"One call of the model runs more than {MOST_OPERATORS:,} operators, which is Burnish's limit. "
                "Optimise one turn of its longest loop, or one of its blocks."
            )

    return counter


def read_at_most(path: Path, mib: int) -> bytes:
    """A pipe has no size to ask for, so the reading stops at the limit too."""
    check_size(path, path.stat().st_size, mib)
    with path.open("rb") as file:
        chunks = [chunk for _ in range(mib + 1) if (chunk := file.read(1 << 20))]
    check_size(path, sum(map(len, chunks)), mib)
    return b"".join(chunks)


def check_size(name: object, size: int, mib: int) -> None:
    if size > mib << 20:
        raise TooLarge(f"{name} is larger than {mib} MiB, which is the limit for a file of its kind.")
