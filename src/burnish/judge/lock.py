"""One process at a time on a GPU, so that what is timed has the card alone."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock

from burnish.core.device import Device
from burnish.judge import memory

_POLL_SECONDS = 0.005


class _Meter(threading.local):
    """The seconds that this thread has waited for cards, and has held them."""

    waited = 0.0
    _held = 0.0
    _since: float | None = None

    @property
    def held(self) -> float:
        return self._held + (0.0 if self._since is None else time.monotonic() - self._since)

    def take(self, lock: BaseFileLock) -> None:
        start = time.monotonic()
        lock.acquire(poll_interval=_POLL_SECONDS)
        if lock.lock_counter == 1:
            self._since = time.monotonic()
            self.waited += self._since - start

    def give(self, lock: BaseFileLock, force: bool = False) -> None:
        lock.release(force=force)
        if not lock.is_locked:
            self._held, self._since = self.held, None


meter = _Meter()


@contextmanager
def hold(device: Device | torch.device | str) -> Iterator[None]:
    """Waits for the card, and keeps other processes off it. Re-entrant; does nothing for a CPU."""
    lock = _lock(device)
    if lock is None:
        yield
        return
    meter.take(lock)
    try:
        yield
        if lock.lock_counter == 1:
            _drain(device)
    finally:
        meter.give(lock)


@contextmanager
def released(device: Device | torch.device | str) -> Iterator[None]:
    """Lends the card, and its cached memory, to others during long work on the CPU. Does nothing outside `hold`."""
    lock = _lock(device)
    if lock is None or not lock.is_locked:
        yield
        return
    depth = lock.lock_counter
    _drain(device)
    memory.release()
    meter.give(lock, force=True)
    try:
        yield
    finally:
        for _ in range(depth):
            meter.take(lock)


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
