"""One process at a time on a GPU, so that what is timed has the card alone."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock

from burnish.core.device import Device

_POLL_SECONDS = 0.005


@contextmanager
def hold(device: Device | torch.device | str) -> Iterator[None]:
    """Waits for the card, and keeps other processes off it. Re-entrant; does nothing for a CPU."""
    lock = _lock(device)
    if lock is None:
        yield
        return
    with lock.acquire(poll_interval=_POLL_SECONDS):
        yield
        if lock.lock_counter == 1:
            _drain(device)


@contextmanager
def released(device: Device | torch.device | str) -> Iterator[None]:
    """Lends the card to others during long work on the CPU. Does nothing outside `hold`."""
    lock = _lock(device)
    if lock is None or not lock.is_locked:
        yield
        return
    depth = lock.lock_counter
    _drain(device)
    lock.release(force=True)
    try:
        yield
    finally:
        for _ in range(depth):
            lock.acquire(poll_interval=_POLL_SECONDS)


def _lock(device: Device | torch.device | str) -> BaseFileLock | None:
    card = _card(device)
    if card is None:
        return None
    return FileLock(Path(tempfile.gettempdir()) / f"burnish-{os.getuid()}-{card}.lock", is_singleton=True)


def _card(device: Device | torch.device | str) -> str | None:
    """A name on which all processes agree, whatever their CUDA_VISIBLE_DEVICES."""
    where = torch.device(str(device))
    return str(torch.cuda.get_device_properties(where).uuid) if where.type == "cuda" else None


def _drain(device: Device | torch.device | str) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize(str(device))
