"""What a card refuses to launch. It is found out here, where no GPU is needed and the message can say why."""

from __future__ import annotations

import math
from typing import Any

from burnish.core.device import H100, Device
from burnish.core.errors import BuildError
from burnish.core.plan import Kernel, Launch, Size

MOST_ARGUMENTS = 512  # of eight bytes each

_GRID = (2**31 - 1, 65535, 65535)
_THREADS, _DEEPEST_BLOCK = 1024, 64
_REGISTERS, _WARP = 65536, 32
_TENSOR_COLUMNS = 512


def card(device: Device) -> Device:
    """A kernel that will only be interpreted, or only compiled, is still held to a real card."""
    return device if device.kind == "cuda" else H100


def extents(shape: Size | tuple[Size, ...]) -> tuple[Any, ...]:
    """A grid or a block in all three dimensions."""
    return (*(shape if isinstance(shape, tuple) else (shape,)), 1, 1, 1)[:3]


def check_launch(launch: Launch) -> None:
    kernel = launch.kernel
    if kernel.language != "cpp":
        check_grid(kernel.name, extents(launch.grid))
    if kernel.language == "cuda" and (count := len(launch.tensors + launch.sizes)) > MOST_ARGUMENTS:
        raise BuildError(f"Kernel {kernel.name} takes {count} arguments, and CUDA allows {MOST_ARGUMENTS}.")


def check_grid(name: str, grid: tuple[Size, ...]) -> None:
    if any(isinstance(extent, int) and not 0 <= extent <= most for extent, most in zip(grid, _GRID, strict=True)):
        raise BuildError(
            f"Kernel {name} has the grid {grid}, and CUDA allows {_GRID}. Put the long dimension first, "
            "or give each block more work."
        )


def check_block(kernel: Kernel) -> None:
    block = kernel.block
    if not 1 <= len(block) <= 3 or min(block) < 1 or math.prod(block) > _THREADS or extents(block)[2] > _DEEPEST_BLOCK:
        raise BuildError(
            f"Kernel {kernel.name} has the block {block}. CUDA allows 1 to {_THREADS} threads in up to three "
            f"dimensions, and {_DEEPEST_BLOCK} in the third."
        )


def check_warps(kernel: Kernel, device: Device) -> None:
    if kernel.warps > device.most_warps:
        raise BuildError(
            f"Kernel {kernel.name} has {kernel.warps} warps of {device.warp} threads, and a block has {_THREADS}."
        )


def check_shared(name: str, size: int, device: Device) -> None:
    if size > (most := card(device).local_bytes):
        raise BuildError(f"Kernel {name} needs {size} bytes of shared memory, and the card has {most}.")


def check_tensor_memory(name: str, columns: int) -> None:
    """That is where the matrix unit of sm_100 keeps its sums."""
    if columns > _TENSOR_COLUMNS:
        raise BuildError(f"Kernel {name} needs {columns} columns of tensor memory, and the card has {_TENSOR_COLUMNS}.")


def check_registers(kernel: Kernel, registers: int) -> None:
    threads = math.prod(kernel.block)
    if (registers + -registers % 8) * (threads + -threads % _WARP) > _REGISTERS:
        raise BuildError(
            f"Kernel {kernel.name} needs {registers} registers for each of {threads} threads, and a block has "
            f"{_REGISTERS}. Use fewer threads, or declare `__launch_bounds__({threads})`."
        )
