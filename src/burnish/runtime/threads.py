"""The threads that C++ kernels share with PyTorch: how many may run, and what becomes of them at a fork."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from burnish.runtime import internals

P = ParamSpec("P")
T = TypeVar("T")

_PAUSE_SOFTLY = 1


def allowed() -> int:
    """By this thread's affinity, and by the quota of its control group."""
    # OpenMP knows the affinity from before it bound each of its threads, this one too, to one core.
    cores = _native("omp_get_num_procs")() or os.cpu_count() or 1
    return min(cores, quota() or cores)


@cache
def quota(root: Path = Path("/")) -> int | None:
    """In whole cores. A group is held to the quota of each group above it too."""
    shares = []
    for group in _groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError, ZeroDivisionError):  # no quota reads "max", or -1
                time, period = map(int, " ".join((group / name).read_text() for name in names).split())
                shares += [max(1, time // period)] * (time > 0)
    return min(shares, default=None)


def limited(function: Callable[P, T]) -> Callable[P, T]:
    """For the length of a call, and for the calling thread alone, kernels and operators get no more than is allowed.

    Both get the same number, since OpenMP ends and starts threads whenever a team changes its size.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        wanted = torch.get_num_threads()
        if wanted == 1 or wanted <= (most := allowed()):
            return function(*args, **kwargs)
        _native("omp_set_num_threads")(most)
        mkl = _native("MKL_Set_Num_Threads_Local")(most)
        try:
            return function(*args, **kwargs)
        finally:
            _native("MKL_Set_Num_Threads_Local")(mkl)
            _native("omp_set_num_threads")(wanted)

    return call


def _groups(root: Path) -> Iterator[Path]:
    """In a container the mount may start at the process's own group, or at one above it."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / ("cpu" * bool(controllers)) / each for each in (own, *own.parents))


@cache
def _native(name: str) -> Callable[..., Any]:
    """A function of the libraries that PyTorch has loaded. Where they lack it, it does nothing and gives 0."""
    return getattr(ctypes.CDLL(internals.library()), name, lambda *_: 0)


def _dismiss() -> None:
    """A child has none of its parent's threads, and GNU OpenMP would wait for them for ever. Both start new ones."""
    _native("omp_pause_resource_all")(_PAUSE_SOFTLY)


os.register_at_fork(before=_dismiss, after_in_child=quota.cache_clear)
