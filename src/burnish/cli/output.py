"""What `--out` and `--json` mean. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import uuid
from contextlib import AbstractContextManager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish.cli.failures import Status
from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from rich.console import RenderableType

_WIDTH_OF_A_LOG = 140


class Answer(NamedTuple):
    data: dict[str, Any]  # JSON
    shown: RenderableType  # a string is printed as it is
    status: Status = Status.DONE


def check_replaceable(path: Path, format: str) -> None:
    """Finds out before the work whether its result can be saved. Only an earlier result of its kind gives way."""
    check_writable(path)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not os.path.lexists(path) or (path.is_file() and json.loads(path.read_bytes())["format"] == format):
            return
    raise BurnishError(f"{path} holds something else, and is left as it is. Give --out a new name, or remove it.")


def check_writable(path: Path) -> None:
    try:
        path.exists()  # raises for a name that is too long
        parent = next(each for each in (*path.absolute().parents, path) if os.path.lexists(each))
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise _unwritable(path, error) from None


def write_json(path: Path, data: Any) -> None:
    write_text(path, _as_json(data) + "\n")


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    scratch = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("w", encoding="utf-8") as file:
                print(text, end="", file=file, flush=True)
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def create(path: Path, text: str) -> None:
    """Replaces nothing. Text that cannot be saved is shown, since it was paid for."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        say(text)
        raise _unwritable(path, error) from None


def show(data: Any, tables: RenderableType, as_json: bool) -> None:
    if as_json:
        print(_as_json(data))
    elif isinstance(tables, str):
        print(tables, end="")
    else:
        from rich.console import Console  # a third of the time of `--help`

        Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_LOG).print(tables, crop=False)


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def prints_aside() -> AbstractContextManager[Any]:
    """What the user's code prints must not get into the result."""
    return redirect_stdout(sys.stderr)


def _as_json(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False)


def _unwritable(path: Path, error: OSError) -> BurnishError:
    return BurnishError(f"Cannot write {path}: {error.strerror}. Give --out a path in a folder that can be written.")
