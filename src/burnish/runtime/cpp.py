"""Builds and loads C++ kernels."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from burnish.core.errors import BuildError
from burnish.core.plan import Kernel, digest
from burnish.runtime.cache import check_room, entry, read, replacing
from burnish.runtime.diagnostics import failure
from burnish.runtime.environment import without_secrets
from burnish.runtime.processor import NATIVE

_INCLUDE = Path(__file__).with_name("include")
FLAGS = (
    *("-std=c++17", "-O2", "-fopenmp", "-shared", "-fPIC", "-pipe", "-Wno-psabi"),
    *("-fno-math-errno", "-ffp-contract=fast", "-fwrapv"),  # integers wrap as in PyTorch; NaN and order are respected
    "-fno-strict-aliasing",  # GCC drops stores that only an `asm` operand of another type reads
)
_SECONDS_TO_BUILD = 300
_SEAL_BYTES = hashlib.sha256().digest_size

_carried: dict[str, ctypes.CDLL] = {}  # the libraries that came in bundles, by their source


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # of all that decides the machine code, beside the source


def compiler(target: str = NATIVE) -> Compiler:
    """`target` is a value of `-march`."""
    return _find(os.environ.get("CXX", ""), os.environ.get("PATH", os.defpath), target)


@cache
def _find(chosen: str, path: str, target: str) -> Compiler:
    offers = [shlex.split(chosen)] if chosen.strip() else [["g++"], ["clang++"], ["c++"]]
    for program, *options in offers:
        if (found := shutil.which(program, path=path)) and (version := _version(found)):
            native = "-mcpu=native" if platform.machine().lower() in ("aarch64", "arm64") else "-march=native"
            flags = (*options, *FLAGS, native)
            if target != NATIVE:  # an option such as -mavx512f would outweigh the target
                flags = (*(flag for flag in flags if not flag.startswith("-m")), f"-march={target}", "-mtune=native")
            texts = [text.encode() for text in headers().values()]
            return Compiler((found, *flags, f"-I{_INCLUDE}"), digest(version, flags, texts, _cpu_features()))
    if chosen.strip():
        raise BuildError(f"CXX is {chosen!r}, which is not a working C++ compiler. Correct it, or unset it.")
    raise BuildError("No C++ compiler was found. Install g++ or clang++, or set CXX to one.")


def headers() -> dict[str, str]:
    """Their texts, by the names that a kernel includes."""
    return {path.relative_to(_INCLUDE).as_posix(): path.read_bytes().decode() for path in sorted(_INCLUDE.rglob("*.h"))}


def _version(program: str) -> bytes:
    try:
        done = _run([program, "--version"])
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return b"" if done.returncode else done.stdout


def _cpu_features() -> str:
    lines = read(Path("/proc/cpuinfo")).decode().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())


def build(kernel: Kernel, target: str = NATIVE) -> Path:
    """The kernel's library. It ends with a checksum of itself, because loading a damaged one would crash."""
    tool = compiler(target)
    library = entry(f"{digest(tool.identity, kernel.source)}.so")
    contents = read(library)
    if hashlib.sha256(contents[:-_SEAL_BYTES]).digest() != contents[-_SEAL_BYTES:]:
        with replacing(library) as scratch:
            _compile(tool, kernel, scratch)
            contents = scratch.read_bytes()
            scratch.write_bytes(contents + hashlib.sha256(contents).digest())
    return library


def _compile(tool: Compiler, kernel: Kernel, output: Path) -> None:
    """From a file, since a compiler quotes no line of what came through a pipe."""
    try:
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            Path(folder, "kernel.cpp").write_bytes(kernel.source.encode())
            done = _run([*tool.command, str(Path(folder, "kernel.cpp")), "-o", str(output)])
    except subprocess.TimeoutExpired:
        raise BuildError(f"Kernel {kernel.name} did not compile in {_SECONDS_TO_BUILD} seconds.") from None
    if done.returncode < 0:
        raise BuildError(f"The compiler of kernel {kernel.name} was ended by signal {-done.returncode}.")
    if done.returncode:
        check_room(complaint := done.stderr.decode(errors="replace"))
        raise failure(kernel, complaint.replace(folder + os.sep, ""))


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    environment = without_secrets(os.environ) | {"LC_ALL": "C"}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_SECONDS_TO_BUILD
    )


def carry(libraries: Mapping[Kernel, Path]) -> None:
    """From now on these kernels need no compiler. Raises OSError, and then takes up none."""
    _carried.update({kernel.source: ctypes.CDLL(str(file)) for kernel, file in libraries.items()})


def drop(kernels: Iterable[Kernel]) -> None:
    for kernel in kernels:
        _carried.pop(kernel.source, None)


def is_carried(kernel: Kernel) -> bool:
    return kernel.source in _carried


def load(kernel: Kernel) -> Any:
    """The kernel as a ctypes function. Its library asks for OpenMP by name, and so gets PyTorch's pool."""
    try:
        return (_carried.get(kernel.source) or ctypes.CDLL(str(build(kernel))))[kernel.name]
    except (OSError, AttributeError) as error:
        raise BuildError(f"Kernel {kernel.name} did not load: {error}") from None


def address(kernel: Kernel) -> int:
    """It stays valid: ctypes never unloads a library."""
    return ctypes.cast(load(kernel), ctypes.c_void_p).value or 0


def driver() -> Kernel:
    return Kernel("drive", "cpp", Path(__file__).with_name("driver.cpp").read_text())
