"""What the compiler and the store need to know about a device."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch

from burnish.core.errors import BurnishError


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    name: str
    arch: str  # "sm_90", "gfx942", "avx2", "avx512", "neon"
    cores: int  # multiprocessors, or the threads that PyTorch may use
    local_bytes: int  # the fast memory that one tile may fill: shared memory, or a core's L2 cache
    cache_bytes: int  # the last cache before memory
    index: int = 0

    def __str__(self) -> str:
        """As `str(tensor.device)`."""
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def lanes(self) -> int:
        """The float32 values in one vector register of a CPU."""
        return {"avx512": 16, "avx2": 8}.get(self.arch, 4)

    @property
    def is_amd(self) -> bool:
        """Whether it is a GPU of AMD's, which PyTorch calls "cuda" too."""
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """Of a GPU of NVIDIA's, such as 90; or else 0."""
        return int(self.arch.removeprefix("sm_")) if self.arch.startswith("sm_") else 0

    @property
    def warp(self) -> int:
        """The threads of a GPU that run in step."""
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def most_warps(self) -> int:
        """In one block."""
        return 1024 // self.warp

    @staticmethod
    def of(device: torch.device | str) -> Device:
        try:
            device = torch.device(device)
        except RuntimeError:
            raise BurnishError(f"{device!r} is not a device. Use cpu, cuda or cuda:N.") from None
        if device.type == "cpu":
            return _cpu(torch.get_num_threads())
        if device.type != "cuda":
            raise BurnishError(f"Burnish has no compiler for {device.type} devices. Use cpu or cuda.")
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise BurnishError(
                f"{device} is absent: PyTorch sees {count} CUDA devices. Use cpu, or see `burnish doctor`."
            )
        return _cuda(torch.cuda.current_device() if device.index is None else device.index)


# Lets kernels be scheduled and compiled for this card on a machine that has none.
H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132, 232_448, 50 << 20)


@cache
def _cuda(index: int) -> Device:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch, shared = card.gcnArchName.partition(":")[0], card.shared_memory_per_block
    else:
        arch, shared = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin
    return Device("cuda", card.name, arch, card.multi_processor_count, shared, card.L2_cache_size, index)


@cache
def _cpu(threads: int) -> Device:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    arch = "neon" if platform.machine().lower() in ("aarch64", "arm64") else capability
    return Device("cpu", _cpu_name(), arch, threads, _cpu_cache(2, 512 << 10), _cpu_cache(3, 32 << 20))


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _cpu_cache(level: int, otherwise: int) -> int:
    try:
        return int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text().strip("K\n")) << 10
    except (OSError, ValueError):
        return otherwise
