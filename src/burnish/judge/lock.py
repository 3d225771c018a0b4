"""Several processes on one GPU. What is timed has the card alone, and small checks run side by side."""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import torch

from burnish.core.device import Device
from burnish.judge import memory

T = TypeVar("T")
Where = Device | torch.device | str

_SMALL = 1 / 20  # of a card's memory
_TURN_SECONDS, _POLL_SECONDS = 3.0, 0.01


class _Use(IntEnum):
    NONE = 0
    SHARED = 1
    ALONE = 2


class _Meter(threading.local):
    """The seconds that this thread has waited for cards, and has had one alone."""

    waited = 0.0
    _held = 0.0
    since: float | None = None

    @property
    def held(self) -> float:
        return self._held + (0.0 if self.since is None else time.monotonic() - self.since)

    def stop(self) -> None:
        self._held, self.since = self.held, None


meter = _Meter()


class _Claim:
    """One thread's use of one card. Whoever waits to have it alone keeps a gate shut, or sharers would never let it in.

    At every other turn of the clock they pass a gate that was shut of late, or they would never get in themselves.
    """

    def __init__(self, card: str, device: Where) -> None:
        self.device, self.use = device, _Use.NONE
        path = Path(tempfile.gettempdir()) / f"burnish-{os.getuid()}-{card}"
        self._gate, self._lock = f"{path}.gate", f"{path}.lock"
        self._locks = ExitStack()

    @property
    def must_make_way(self) -> bool:
        if not _is_shut(self._gate):
            return False
        return not _is_sharers_turn() or time.time() - Path(self._gate).stat().st_mtime > 2 * _TURN_SECONDS

    def become(self, use: _Use) -> None:
        self._locks.close()
        if self.use is _Use.ALONE:
            meter.stop()
        self.use = _Use.NONE
        if use is _Use.NONE:
            return
        start = time.monotonic()
        if use is _Use.ALONE:
            with _locked(self._gate, fcntl.LOCK_EX):
                os.utime(self._gate)
                self._locks.enter_context(_locked(self._lock, fcntl.LOCK_EX))
        else:
            while self.must_make_way:
                time.sleep(_POLL_SECONDS)
            self._locks.enter_context(_locked(self._lock, fcntl.LOCK_SH))
        self.use, now = use, time.monotonic()
        meter.waited += now - start
        if use is _Use.ALONE:
            meter.since = now


class _Claims(threading.local):
    def __init__(self) -> None:
        self.by_card: dict[str, _Claim] = {}

    def on(self, device: Where) -> _Claim | None:
        card = _card(device)
        return None if card is None else self.by_card.setdefault(card, _Claim(card, device))


_claims = _Claims()


@contextmanager
def hold(device: Where) -> Iterator[None]:
    """Waits for the card, and keeps other processes off it. Re-entrant; does nothing for a CPU."""
    with _at_least(_Use.ALONE, device):
        yield


def in_company(device: Where, most_bytes: int, work: Callable[[], T], lacked_memory: Callable[[T], bool]) -> T:
    """Does untimed work beside others' if it should need little memory. If not, or if it lacked some, it does it alone.

    Meanwhile any `hold` of the caller's is given up.
    """
    if _card(device) is not None and most_bytes <= _SMALL * _memory(device):
        with released(device), _at_least(_Use.SHARED, device):
            result = work()
        if not lacked_memory(result):
            return result
    with hold(device):
        return work()


def make_way() -> None:
    """Between the steps of work in company: lets in anyone who waits to have the card alone."""
    for claim in _claims.by_card.values():
        if claim.use is _Use.SHARED and claim.must_make_way:
            _drain(claim.device)
            claim.become(_Use.SHARED)


@contextmanager
def released(device: Where) -> Iterator[None]:
    """Lends the card, and its cached memory, to others during long work on the CPU. Does nothing outside a claim."""
    claim = _claims.on(device)
    if claim is None or (before := claim.use) is _Use.NONE:
        yield
        return
    _drain(device)
    memory.release()
    claim.become(_Use.NONE)
    try:
        yield
    finally:
        claim.become(before)


@contextmanager
def _at_least(use: _Use, device: Where) -> Iterator[None]:
    claim = _claims.on(device)
    if claim is None or (before := claim.use) >= use:
        yield
        return
    try:
        claim.become(use)
        yield
        _drain(device)
    finally:
        claim.become(before)


def _is_sharers_turn() -> bool:
    return time.monotonic() // _TURN_SECONDS % 2 == 0


def _is_shut(gate: str) -> bool:
    try:
        with _locked(gate, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


@contextmanager
def _locked(path: str, way: int) -> Iterator[None]:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
        fcntl.flock(file, way)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once a child has been forked


def _card(device: Where) -> str | None:
    """A name on which all processes agree, whatever their CUDA_VISIBLE_DEVICES."""
    where = torch.device(str(device))
    return str(torch.cuda.get_device_properties(where).uuid) if where.type == "cuda" else None


def _memory(device: Where) -> int:
    return torch.cuda.get_device_properties(str(device)).total_memory


def _drain(device: Where) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize(str(device))
