"""Device memory: how much there is, and how tensors lie in it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.device import Device
from burnish.judge import operators
from burnish.runtime.memory import KERNEL_ALIGNMENT

TOO_LITTLE_MEMORY = "There is too little memory to judge it. Free some, or use smaller inputs."

_BYTES_TO_JUDGE = 320  # for each element of a slice: float64 shadows, noise, and the comparison's temporaries
_COPIES_TO_JUDGE = 10  # of what the reference holds: the example, the draw, the candidate's values, and float64 shadows
_M_PERTURB = -6  # from glibc's malloc.h


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    offset: int = 0  # elements past an aligned start

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, str(tensor.device))

    @property
    def extent(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    @property
    def nbytes(self) -> int:
        """Of its storage."""
        return (self.offset + self.extent) * self.dtype.itemsize if self.extent else 0

    def allocate(self) -> Tensor:
        if not (self.offset and self.extent):
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        whole = torch.empty(self.offset + self.extent, dtype=self.dtype, device=self.device)
        return whole.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Parcel:
    """Unpickles as a tensor with the same layout and values. The rest of its storage stays behind."""

    tensor: Tensor

    def __reduce__(self) -> tuple[object, ...]:
        values = operators.distinct(self.tensor.detach()).to("cpu", copy=True)
        return _unpacked, (Layout.of(self.tensor), values)


def _unpacked(layout: Layout, values: Tensor) -> Tensor:
    fill(tensor := layout.allocate(), values)
    return tensor


def skew(device: Device) -> int:
    """Bytes by which a plan's check shifts its tensors. A CPU has loads that need more than the runtime promises."""
    return KERNEL_ALIGNMENT if device.kind == "cpu" else 0


def blank(like: Tensor) -> Tensor:
    return Layout.of(like).allocate()


def copy(tensor: Tensor) -> Tensor:
    """With the same strides."""
    fill(twin := blank(tensor), tensor)
    return twin


def on_host(tensor: Tensor) -> Tensor:
    """All cores touch the new pages first. A copy from a GPU would fault them in one by one, several times slower."""
    return torch.zeros_like(tensor, device="cpu").copy_(tensor)


def strided(tensor: Tensor) -> Tensor:
    """The same values: transposed in memory, or for a vector, in every other place."""
    if sum(size > 1 for size in tensor.shape) > 1:
        order = list(reversed(range(tensor.ndim)))
        return tensor.detach().permute(order).contiguous().permute(order)
    return torch.stack([tensor.detach()] * 2, -1)[..., 0]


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


def bytes_to_judge(held: int, results: int) -> int:
    """Roughly, for a reference that holds so many bytes, and returns so many elements."""
    return _COPIES_TO_JUDGE * held + _BYTES_TO_JUDGE * results


def release() -> None:
    """Hands cached GPU memory back, for other processes to use."""
    if torch.cuda.is_initialized():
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
