"""Builds and launches C++ kernels."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.export.carried.checks import Unfit
from burnish.export.carried.operators import Kernel


class CppKernels:
    """All are built when the first is launched, into the folder where PyTorch keeps its extensions."""

    def __init__(self, arch: str, flags: Sequence[str], headers: dict[str, str]) -> None:
        self._arch, self._flags, self._headers = arch, flags, headers
        self._sources: list[tuple[str, str]] = []
        self._functions: list[Any] = []

    def add(self, name: str, source: str) -> Kernel:
        number = len(self._sources)
        self._sources.append((name, source))

        def launch(grid: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
            function = (self._functions or self._load_all())[number]
            addresses = array("Q", [tensor.data_ptr() for tensor in tensors])
            if function(addresses.tobytes(), array("q", sizes).tobytes(), torch.get_num_threads()):
                raise IndexError(f"index out of range in kernel {name}")

        return launch

    def _load_all(self) -> list[Any]:
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        arch = "neon" if is_arm else torch.backends.cpu.get_cpu_capability().lower()
        if self._arch and arch != self._arch:
            raise Unfit(f"The kernels are for {self._arch}, and this processor is {arch}.")
        command = [*cpp_compiler(), *self._flags, "-mcpu=native" if is_arm else "-march=native"]
        # The compiler's own macros name its version, and each feature of this processor that it may use.
        macros = run_compiler([*command, "-dM", "-E", "-x", "c++", os.devnull])
        toolchain = repr((command, sorted(macros.splitlines()), self._headers))

        def load(name: str, source: str) -> Any:
            library = extensions_folder() / f"{hashlib.sha256((toolchain + source).encode()).hexdigest()}.so"
            if not library.exists():
                self._build(command, source, library)
            return ctypes.CDLL(str(library))[name]

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            self._functions = list(threads.map(load, *zip(*self._sources, strict=True)))
        return self._functions

    def _build(self, command: Sequence[str], source: str, library: Path) -> None:
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in {**self._headers, "kernel.cpp": source}.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(text.encode())
            run_compiler([*command, f"-I{folder}", f"{folder}/kernel.cpp", "-o", f"{folder}/kernel.so"])
            Path(folder, "kernel.so").replace(library)


def cpp_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise Unfit("No C++ compiler was found. Install g++ or clang++, or set CXX to one.")


def run_compiler(command: Sequence[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done.stdout


def extensions_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(caches, "torch_extensions"), "burnish_export")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unfit(f"Cannot write {folder}: {error.strerror}. Set TORCH_EXTENSIONS_DIR to another folder.") from None
    return folder.absolute()
