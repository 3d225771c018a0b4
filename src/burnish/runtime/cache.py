"""The folder of built kernels."""

from __future__ import annotations

import atexit
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.core.home import home

_SHARED_MEMORY = "/dev/shm"

_stand_ins: dict[str | None, Path] = {}  # by the value of BURNISH_HOME


def entry(name: str) -> Path:
    return (_stand_ins.get(os.environ.get("BURNISH_HOME")) or home() / "kernels") / name


def find_temporary_folder() -> None:
    """Dynamo cannot be imported without one. In a read-only container, shared memory may be the only place."""
    try:
        tempfile.gettempdir()
    except OSError:
        if os.access(_SHARED_MEMORY, os.W_OK):
            tempfile.tempdir = _SHARED_MEMORY


def stand_in_if_unwritable() -> None:
    """A server may have no folder of its own to write to. It then builds into a temporary one."""
    built: list[Path] = []
    with suppress(BurnishError, OSError):
        built = list(entry("").glob("*.*"))
        entry("").mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=entry("")).close()
        return
    with suppress(OSError):
        folder, owner = Path(tempfile.mkdtemp(prefix="burnish-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        for file in built:
            (folder / file.name).symlink_to(file)
        _stand_ins[os.environ.get("BURNISH_HOME")] = folder


def check_room(complaint: str) -> None:
    """A compiler that found the disk full has said nothing of the kernel, which must not be rejected for good."""
    for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if re.search(rf"(: |\] ){cause}", complaint):
            raise BurnishError(f"Cannot build a kernel: {cause}. Free some in {entry('')} and the temporary folder.")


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
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise BurnishError(f"Cannot write {path}: {error.strerror}. Set BURNISH_HOME to a writable folder.") from None
