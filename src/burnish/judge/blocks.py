"""Memory that is named by a file descriptor, so that it reaches a process in any sandbox, and no other.

On a GPU that takes the driver's virtual memory calls. PyTorch's own sharing exports a whole segment of its allocator,
with whatever else lies there, and does not cross namespaces.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import psutil
import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.judge.channel import Descriptor
from burnish.judge.keeper import LENT


def allocate(size: int, device: torch.device) -> Block:
    """At least `size` bytes. Raises MemoryError."""
    return CardBlock.allocate(size, device) if device.type == "cuda" else Block(_memory_file(size), size)


class Block:
    """In RAM."""

    def __init__(self, descriptor: Descriptor, size: int) -> None:
        self._descriptor, self._size = descriptor, size

    def map(self) -> Tensor:
        """Its bytes at a new address, for as long as anything refers to their storage."""
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # or a timed call would pay for the page faults
        return torch.frombuffer(mmap.mmap(self._descriptor.number, self._size, flags), dtype=torch.uint8)


def _memory_file(size: int) -> Descriptor:
    """Its room is taken at once, and its size is sealed: either lack would later be a bus error."""
    lack = MemoryError(f"no room for {size} bytes of shared memory")
    if size > psutil.virtual_memory().available:  # the kernel would sooner kill a process than refuse
        raise lack
    try:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            file = Descriptor(os.memfd_create(LENT, os.MFD_ALLOW_SEALING))
            os.posix_fallocate(file.number, 0, size)
            fcntl.fcntl(file.number, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            return file
        with tempfile.TemporaryFile() as unlinked:
            unlinked.writelines(bytes(min(1 << 20, size - start)) for start in range(0, size, 1 << 20))
            return Descriptor(os.dup(unlinked.fileno()))
    except OSError:
        raise lack from None


class CardBlock(Block):
    def __init__(self, descriptor: Descriptor, size: int, device: torch.device, handle: Any = None) -> None:
        super().__init__(descriptor, size)
        self._device = device
        if handle is None:
            with _idle(device):
                handle = _call("cuMemImportFromShareableHandle", descriptor.number, _by_descriptor())
        self._handle = handle
        weakref.finalize(self, _undo, device, ("cuMemRelease", handle)).atexit = False  # mappings keep the memory

    def __reduce__(self) -> Any:
        return CardBlock, (self._descriptor, self._size, self._device)

    @staticmethod
    def allocate(size: int, device: torch.device) -> CardBlock:
        driver = _driver()
        wanted = driver.CUmemAllocationProp()
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = _by_descriptor()
        _locate(wanted.location, device)
        with _idle(device):
            coarsest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
            size += -size % _call("cuMemGetAllocationGranularity", wanted, coarsest)
            if size > torch.cuda.get_device_properties(device).total_memory:
                raise MemoryError(f"{device} has no room for {size} bytes")
            try:
                handle = _call("cuMemCreate", size, wanted, 0)
            except MemoryError:
                torch.cuda.empty_cache()
                handle = _call("cuMemCreate", size, wanted, 0)
            try:
                number = _call("cuMemExportToShareableHandle", handle, _by_descriptor(), 0)
            except BaseException:
                _call("cuMemRelease", handle)
                raise
        return CardBlock(Descriptor(int(number)), size, device, handle)

    def map(self) -> Tensor:
        driver, size = _driver(), self._size
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _locate(access.location, self._device)
        with _idle(self._device):
            address = int(_call("cuMemAddressReserve", size, 0, 0, 0))
            mapping = _Mapping(address, size, self._device)
            _call("cuMemMap", address, size, 0, self._handle, 0)
            _call("cuMemSetAccess", address, size, [access], 1)
            return torch.as_tensor(mapping, device=self._device)


class _Mapping:
    """A range of addresses. A tensor that is made of it keeps it alive."""

    def __init__(self, address: int, size: int, device: torch.device) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        calls = ("cuMemUnmap", address, size), ("cuMemAddressFree", address, size)
        weakref.finalize(self, _undo, device, *calls).atexit = False


def _undo(device: torch.device, *calls: tuple[Any, ...]) -> None:
    with suppress(RuntimeError), _idle(device):  # a broken context gives nothing back
        for name, *arguments in calls:
            getattr(_driver(), name)(*arguments)


@contextmanager
def _idle(device: torch.device) -> Iterator[None]:
    """Waiting for the card also makes its primary context current in this thread."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        yield


def _locate(location: Any, device: torch.device) -> None:
    location.type = _driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device.index


def _by_descriptor() -> Any:
    return _driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status == _driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise BurnishError(f"Cannot share GPU memory: {name} gave {status.name}. It takes a current driver on Linux.")
    return results[0] if results else None


@cache
def _driver() -> Any:
    try:
        return import_module("cuda.bindings.driver")
    except ImportError:
        raise BurnishError("The judge needs cuda-bindings on a GPU. Run `pip install cuda-bindings`.") from None
