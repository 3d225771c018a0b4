"""A sandbox's folders in Burnish's home: its scratch folder, and the builds that are kept for each solution.

Untrusted code has written to them, so no link in them is ever followed. A folder in use is locked.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from burnish.core.home import home
from burnish.judge.channel import Descriptor

_MOST_FOR_ONE, _MOST_IN_ALL = 512 << 20, 4 << 30  # bytes of kept builds
_LEAST_CHARGE = 4 << 20  # for each solution, which bounds their number
_MOST_ENTRIES = 20_000
_GRACE_SECONDS = 60  # between making a folder and locking it

_NATIVE = {".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".ptx"}
_MOST_SOURCES, _MOST_SOURCE_BYTES = 2000, 32 << 20


def claim(folder: Path) -> Descriptor | None:
    """The lock on a folder, unless another has it. It lasts as long as the descriptor."""
    with suppress(OSError):
        lock = Descriptor(os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        fcntl.flock(lock.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock if is_locked_by(lock, folder) else None
    return None


def is_locked_by(lock: Descriptor, folder: Path) -> bool:
    return os.path.samestat(os.fstat(lock.number), folder.lstat())


def new_scratch() -> Path:
    """Also clears away those of checks that were killed."""
    root = _root("scratch")
    for folder in root.iterdir():
        with suppress(OSError):
            if time.time() - folder.lstat().st_mtime > _GRACE_SECONDS and (_lock := claim(folder)):
                remove(folder)
    return Path(tempfile.mkdtemp(dir=root))


def builds(name: str) -> Path:
    return _root("builds") / name


def tidy(folder: Path) -> int | None:
    """Leaves only files and folders, and no lock of a killed build. Their bytes, or None if unfit to keep."""
    size, count, unseen = 0, 0, [folder]
    try:
        while unseen:
            for path in unseen.pop().iterdir():
                facts, count = path.lstat(), count + 1
                if stat.S_ISDIR(facts.st_mode):
                    unseen.append(path)
                elif stat.S_ISREG(facts.st_mode) and path.name != "lock":
                    size += facts.st_size
                else:
                    path.unlink()
                if size > _MOST_FOR_ONE or count > _MOST_ENTRIES:
                    return None
    except OSError:
        return None
    return size


def record(folder: Path, size: int) -> None:
    """Notes that these builds were used just now, and drops those used longest ago when there are too many."""
    folder.with_suffix(".size").write_text(str(max(size, _LEAST_CHARGE)))
    notes = []
    for note in folder.parent.glob("*.size"):
        with suppress(OSError, ValueError):
            notes.append((note.stat().st_mtime, int(note.read_text()), note))
    total = 0
    for _, charge, note in sorted(notes, reverse=True):
        if (total := total + charge) > _MOST_IN_ALL:
            if _lock := claim(note.with_suffix("")):
                remove(note.with_suffix(""))
            note.unlink(missing_ok=True)


def remove(path: Path) -> None:
    with suppress(OSError, RecursionError):
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()
    if os.path.lexists(path) and not path.is_symlink():  # too deep for Python, or with its permissions taken away
        for words in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*words, str(path)], capture_output=True)


def copy_sources(solution: Path, target: Path) -> None:
    """With the C, C++ and CUDA files beside it, and the modules and folders of source that it names, or that those do.

    Times of change are kept, or ninja would build again.
    """
    folder, size = solution.parent, 0
    unnamed = [path for path in _listing(folder) if path.name != solution.name]
    queue = [solution, *(path for path in unnamed if path.suffix in _NATIVE and path.is_file())]
    for file in itertools.islice(queue, _MOST_SOURCES):
        try:
            facts = file.stat()
            if file != solution and size + facts.st_size > _MOST_SOURCE_BYTES:
                continue
            text = file.read_bytes()
        except OSError:
            if file == solution:
                raise
            continue
        copy, size = target / file.relative_to(folder), size + len(text)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
        os.utime(copy, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        words = {os.fsdecode(word) for pattern in (rb"\w+", rb"[\w-]+") for word in re.findall(pattern, text)}
        named = [path for path in unnamed if path.stem in words and path.suffix not in _NATIVE]
        unnamed = [path for path in unnamed if path.stem not in words]
        queue += _sources(named)


def _sources(paths: list[Path]) -> Iterator[Path]:
    for path in itertools.islice(paths, _MOST_SOURCES):
        if path.is_dir():
            paths += _listing(path)
        elif path.suffix in {".py", *_NATIVE} and path.is_file():
            yield path


def _listing(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / each.name for each in entries if not each.name.startswith(".") and not each.is_symlink())
    return []


def _root(name: str) -> Path:
    (folder := home() / name).mkdir(mode=0o700, exist_ok=True)
    return folder
