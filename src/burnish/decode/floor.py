"""The least time for a token: that of reading the weights that it needs, and the cache that it sees."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.capture import export
from burnish.core.device import Device
from burnish.core.roofline import bytes_read
from burnish.core.tree import Flat
from burnish.decode import cache
from burnish.decode.step import Stepper
from burnish.judge import hold
from burnish.judge.timing import synchronize

_LEAST_PROBE = 512 << 20  # bytes
_TRIES = 7


def token_bytes(lm: Any, context: float, rows: int = 1, kv_cache: str | None = None) -> float:
    """Of a table or of experts, only what one row looks up. A sliding window sees no more than its length."""
    like = cache.one_token(lm)
    seen = (min(context, window or context) for window in cache.windows(lm))
    sizes = (sum(part.nbytes for part in cache.coded([each], kv_cache)) for each in like)
    return _weight_bytes(lm, like) + rows * sum(size * length for size, length in zip(sizes, seen, strict=True))


def read_bandwidth(device: Device) -> float:
    """In bytes a second: the best of PyTorch's ways to read far more than the cache holds, at its median."""
    with hold(device), torch.no_grad():
        probe = torch.ones(max(8 * device.cache_bytes, _LEAST_PROBE) // 4096, 1024, device=str(device))
        ways: list[Callable[[], Tensor]] = [probe.sum, probe.amax, lambda: probe @ probe[0], lambda: probe.sum(1)]
        rounds = [[_seconds(way, device) for way in ways] for _ in range(_TRIES)]
    return probe.nbytes / min(map(statistics.median, zip(*rounds, strict=True)))


def _weight_bytes(lm: Any, like: list[Tensor]) -> int:
    zero = torch.zeros((1, 1), dtype=torch.int64, device=lm.device)
    step, arguments = Stepper(lm), (zero, zero[0, 0].clone(), zero.clone(), cache.allocate(like, 1, 1))
    with torch.no_grad():
        plan = export(step, arguments, {}, Flat(step(*arguments)).tree).plan
    return sum(count for name, count in bytes_read(plan).items() if name in plan.weight_set)


def _seconds(work: Callable[[], Tensor], device: Device) -> float:
    """Of several calls in a row on a GPU, beside which its launch does not count."""
    calls = 8 if device.kind == "cuda" else 1
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls
