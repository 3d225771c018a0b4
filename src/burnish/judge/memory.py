"""Device memory: how much there is, and tensors that several processes can see.

A worker allocates what is shared, and the others open it. So the user's tensors are never moved or exported, whatever
allocator holds them, and what a crashed worker shared goes with it.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from burnish.judge import operators

TOO_LITTLE_MEMORY = "There is too little memory to judge it. Free some, or use smaller inputs."

_BYTES_TO_JUDGE = 320  # for each element of a slice: float64 shadows, noise, and the comparison's temporaries
_RAM_FOLDER = Path("/dev/shm")
_M_PERTURB = -6  # from glibc's malloc.h


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, str(tensor.device))

    @property
    def extent(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    def allocate(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Handle:
    """Lets one other process open a tensor, once."""

    layout: Layout
    path: str | None = None
    ipc: tuple[Any, ...] | None = None

    def open(self) -> Tensor:
        if self.ipc:
            rebuild, arguments = self.ipc
            return rebuild(*arguments)
        if self.path is None:
            return self.layout.allocate()
        flat = torch.from_file(self.path, shared=True, size=self.layout.extent, dtype=self.layout.dtype, device="cpu")
        return flat.as_strided(self.layout.shape, self.layout.strides)


class Shared:
    """A tensor that other processes can open. On a CPU it is a mapped file, whose name goes with `unlink`."""

    def __init__(self, layout: Layout) -> None:
        is_mapped = layout.device == "cpu" and layout.extent > 0
        self._handle = Handle(layout, _reserve(layout.extent * layout.dtype.itemsize) if is_mapped else None)
        self.tensor = self._handle.open()

    def handle(self) -> Handle:
        if self.tensor.is_cuda and self.tensor.numel():
            return Handle(self._handle.layout, ipc=reduce_tensor(self.tensor))
        return self._handle


def unlink(process: int) -> None:
    """Removes the names of the files that a process has shared. Those who have them open keep the memory."""
    for folder in _folders():
        for path in folder.glob(f"{_prefix(process)}*"):
            path.unlink(missing_ok=True)


def blank(like: Tensor) -> Tensor:
    return Layout.of(like).allocate()


def fill(target: Tensor, source: Tensor) -> None:
    """For two tensors with the same strides, some of which may be 0."""
    view = operators.distinct(target)
    view.copy_(source.detach()[tuple(map(slice, view.shape))])


def available(device: torch.device) -> int:
    """Bytes that this process can still get."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2  # the free pages leave out the file cache


def block_size(device: torch.device) -> int:
    """The most elements whose truth is computed in one piece. A CPU is quicker with small ones."""
    most = 1 << 26 if device.type == "cuda" else 1 << 22
    return max(1 << 20, min(most, available(device) // _BYTES_TO_JUDGE))


def release() -> None:
    """Hands cached GPU memory back, for other processes to use."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


@contextmanager
def poisoned(layouts: Iterable[Layout]) -> Iterator[None]:
    """Tensors like these that are allocated inside start out as NaN, so that an element left unwritten shows."""
    # A caching allocator hands the same blocks out again; glibc can be told to fill all that it hands out.
    blocks = [operators.whole_storage(layout.allocate()).view(torch.uint8) for layout in layouts if layout.extent]
    while blocks:
        blocks.pop().fill_(0xFF)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_PERTURB, 0x100)  # it fills with the complement of the lowest byte
    try:
        yield
    finally:
        if mallopt:
            mallopt(_M_PERTURB, 0)


def _reserve(size: int) -> str:
    """A file whose room is taken at once: running out of it later would be a bus error."""
    for folder in _folders():
        if shutil.disk_usage(folder).free > 2 * size:
            descriptor, path = tempfile.mkstemp(prefix=_prefix(os.getpid()), dir=folder)
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(descriptor, 0, size)
                return path
            except OSError:
                Path(path).unlink()
            finally:
                os.close(descriptor)
    raise MemoryError(f"no room for {size} bytes of shared memory")


def _folders() -> list[Path]:
    return [folder for folder in (_RAM_FOLDER, Path(tempfile.gettempdir())) if os.access(folder, os.W_OK)]


def _prefix(process: int) -> str:
    return f"burnish-{os.getuid()}-shared-{process}-"
