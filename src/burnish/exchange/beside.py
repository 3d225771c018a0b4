"""The text of a solution, with the files beside it that it needs."""

from __future__ import annotations

import importlib.util
import re
from contextlib import suppress
from pathlib import Path

from burnish.core import files
from burnish.core.bounds import SOURCE_FILES, SOURCE_MIB
from burnish.core.errors import BurnishError
from burnish.core.solution import Solution

_QUOTED = re.compile(r"""(?<=["'/<])[\w.-]+(?=["'/>])""")  # a part of a path, in a string or an #include
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+\S+[ \t]+)?import\s+(?:\([^)]*\)|[^#\n]*)", re.MULTILINE)


def gathered(file: Path, hint: str) -> Solution:
    """Takes what is imported or quoted, by it or by what it took. A word in a comment brings no file along."""
    texts: dict[Path, str] = {}
    quoted: set[str] = set()
    imported: set[str] = set()
    unnamed, queue, size = set(_entries(file.parent)) - {file}, [file], 0
    for path in queue:
        if path != file and path.is_dir():
            unnamed.update(_entries(path))
        elif path == file or _is_text(path):
            size += path.stat().st_size if path.exists() else 0
            if size > SOURCE_MIB << 20 or len(texts) >= SOURCE_FILES:
                raise BurnishError(
                    f"With {path}, the solution exceeds {SOURCE_MIB} MiB or {SOURCE_FILES} files. "
                    "Give it a folder that holds only its sources."
                )
            text = texts[path] = text_of(path, hint)
            quoted.update(_QUOTED.findall(text))
            imported.update(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
        modules = {name + suffix for name in imported for suffix in ("", ".py")}
        named = {each for each in unnamed if each.name in quoted or each.name in modules or _starts_package(each, file)}
        unnamed -= named
        queue += sorted(named)
    source = texts.pop(file)
    return Solution(source, {path.relative_to(file.parent).as_posix(): text for path, text in texts.items()})


def text_of(file: Path, hint: str = "") -> str:
    """Whatever its line ends and byte-order mark."""
    source = files.read(file, hint)
    try:
        return importlib.util.decode_source(source) if isinstance(source, bytes) else source.replace("\r\n", "\n")
    except (SyntaxError, UnicodeDecodeError):
        raise BurnishError(f"{file} is not text in UTF-8. Save it as UTF-8.") from None


def _starts_package(path: Path, solution: Path) -> bool:
    return path.name == "__init__.py" and path.parent != solution.parent


def _is_text(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4096)
            return b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return False


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_symlink()]
    return []
