"""Replaces a folder in one step. Whenever the writer is killed, a reader finds the old folder or the new, whole."""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` if all goes well. Writers take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    new, old = _beside(folder, "new"), _beside(folder, "old")
    with _locked(_beside(folder, "lock")):
        _settle(folder)  # after a writer that was killed
        try:
            new.mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                _flush(path)
            if not _exchanged(new, folder):
                with suppress(FileNotFoundError):
                    folder.rename(old)
                new.rename(folder)
            _flush(folder.parent)
        finally:
            _settle(folder)


def standing(folder: Path) -> Path:
    """Where to read it. A file system that cannot exchange two names, such as NFS, has it aside for a moment."""
    old = _beside(folder.resolve(), "old")
    return old if not os.path.exists(folder) and os.path.isdir(old) else folder  # noqa: PTH110, PTH112  # never raise


def _beside(folder: Path, role: str) -> Path:
    return folder.parent / f".{folder.name}.burnish-{role}"


def _settle(folder: Path) -> None:
    if (found := standing(folder)) != folder:
        found.rename(folder)
    for role in ("new", "old"):
        shutil.rmtree(_beside(folder, role), ignore_errors=True)


def _exchanged(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_HERE, bytes(a), _HERE, bytes(b), _EXCHANGE) == 0


def _flush(path: Path) -> None:
    """Or a power cut might keep the new name and lose what it holds."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems flush no folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The file goes with the lock, so one who waited must make sure that it has locked the present one."""
    while True:
        with path.open("a") as file:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # a child that was forked meanwhile would keep it
                    fcntl.flock(file, fcntl.LOCK_UN)
            return
