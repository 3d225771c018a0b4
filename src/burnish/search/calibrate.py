"""Measures what a device can do at best."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from burnish.core.device import Device
from burnish.core.plan import digest
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.roofline import Ceilings, Work, work
from burnish.judge import hold
from burnish.search.store import Store

_LONG_ENOUGH = 2e-3  # seconds, beside which the clock and the launch do not count
_SPLIT_PRODUCTS = 3  # float16 matmuls that together are as exact as one in float32


def ceilings(device: Device, store: Store) -> Ceilings:
    """Measured once for each device, then read from the store."""
    key = digest(replace(device, index=0), str(torch.__version__), Precision.current())
    if (known := store.ceilings(key)) is None:
        with hold(device), torch.no_grad(), torch.autocast(device.kind, enabled=False):
            known = store.ceilings(key) or _measure(device)  # another process may have done it while we waited
            store.add_ceilings(key, known)
    return known


def least_work(problem: Problem) -> Work:
    """What sets a problem's floor. A CPU's cache is quicker than the memory that was measured."""
    least, device = work(problem.reference, problem.precision), problem.device
    return replace(least, bytes=0) if device.kind == "cpu" and least.bytes <= device.cache_bytes else least


def _measure(device: Device) -> Ceilings:
    single = _flops(device, torch.float32)
    if device.kind == "cuda":
        half = _flops(device, torch.float16)
        flops = {torch.float32: max(single, half / _SPLIT_PRODUCTS), torch.float16: half, torch.bfloat16: half}
    else:  # a narrow type can always be widened
        flops = {torch.float32: single, torch.float16: single}
        flops[torch.bfloat16] = max(single, _flops(device, torch.bfloat16))
    measured = Ceilings(_bandwidth(device), flops, _launch_seconds(device))
    if device.kind == "cuda":
        torch.cuda.empty_cache()
    return measured


def _bandwidth(device: Device) -> float:
    size = max(8 * device.cache_bytes, 256 << 20) if device.kind == "cuda" else min(2 * device.cache_bytes, 512 << 20)
    source = torch.ones(size // 4, dtype=torch.float32, device=str(device))
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device)


def _flops(device: Device, dtype: torch.dtype) -> float:
    """Doubles the matrices until they take a while, since devices and types differ by five orders of magnitude."""
    best = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        seconds = _matmul_seconds(device, dtype, size)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH * (2 if device.kind == "cpu" else 0.5):
            break
    return best


def _matmul_seconds(device: Device, dtype: torch.dtype, size: int) -> float:
    operand = torch.ones(size, size, dtype=dtype, device=str(device))
    product = torch.empty_like(operand)
    return _seconds(lambda: torch.mm(operand, operand, out=product), device)


def _launch_seconds(device: Device) -> float:
    cell = torch.empty(1, device=str(device))
    return _seconds(cell.zero_, device)


def _seconds(call: Callable[[], object], device: Device) -> float:
    """The best of a few batches, as noise only ever slows."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.kind == "cuda":
            torch.cuda.synchronize(device.index)
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = 1 + int(_LONG_ENOUGH / batch(1))
    return min(batch(calls) for _ in range(5))
