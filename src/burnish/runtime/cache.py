"""The folder of built kernels."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.core.home import home


def entry(name: str) -> Path:
    return home() / "kernels" / name


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` at once, if all goes well."""
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(exist_ok=True)
        scratch.touch()
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise BurnishError(f"Cannot write {path}: {error.strerror}. Set BURNISH_HOME to a writable folder.") from None
