"""How much memory a call needs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch

from burnish.core.device import Device
from burnish.core.garbage import not_collecting
from burnish.judge import internals
from burnish.runtime.arena import drop_idle_blocks


@not_collecting()  # older garbage that went meanwhile would be taken off
def peak_bytes(work: Callable[[], object], device: Device) -> int | None:
    """The most that it holds of PyTorch's allocator at once, results included. None while a profiler is running.

    An arena that is kept between calls counts. The memory of CUDA graphs does not: it belongs to their pools.
    """
    drop_idle_blocks()
    if device.kind == "cuda":
        torch.cuda.reset_peak_memory_stats(device.index)
        before = torch.cuda.memory_allocated(device.index)
        work()
        return torch.cuda.max_memory_allocated(device.index) - before
    changes = internals.cpu_allocations(work)
    return None if changes is None else max(accumulate(changes), default=0)
