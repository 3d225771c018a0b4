"""Every solution gets a fresh process, and starting one takes seconds. So some are started ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from burnish.core.assessment import Limits
from burnish.core.device import Device
from burnish.judge.solutions import Guest


class Spares:
    def __init__(self, device: Device, count: int) -> None:
        self._device, self._count = device, count
        self._guests: deque[Guest] = deque()

    def take(self, limits: Limits) -> Guest:
        if self._guests and self._guests[0].limits != limits:
            self.close()
        while len(self._guests) <= self._count:
            self._guests.append(Guest(self._device, limits))
        return self._guests.popleft()

    def wait_until_ready(self) -> None:
        if self._guests:
            self._guests[0].worker.wait_until_ready()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While something is timed."""
        for guest in self._guests:
            guest.worker.pause()
        try:
            yield
        finally:
            for guest in self._guests:
                guest.worker.resume()

    def close(self) -> None:
        while self._guests:
            self._guests.pop().close()
