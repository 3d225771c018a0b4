"""Hosts, as the trusted side sees them: one in a sandbox, or one in this very process."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from burnish.core import files
from burnish.core.assessment import Isolation, Limits
from burnish.core.device import Device
from burnish.core.plan import digest
from burnish.judge.fault import attempt
from burnish.judge.lock import released
from burnish.judge.reference import Function
from burnish.judge.sandbox import Sandbox
from burnish.judge.solutions import surroundings
from burnish.judge.solutions.host import Host, WarmHost
from burnish.judge.worker import Worker

T = TypeVar("T")


class Entrant(Protocol):
    """`ask` calls a method of its host, and raises Fault."""

    answered: float  # when the last answer came, by `time.perf_counter`

    def ask(self, method: Callable[..., T], *args: Any, seconds: float) -> T: ...


class Resident:
    """A callable of this process. Nothing can stop it, and it could reach the truth: it has to be honest."""

    isolation = Isolation("none", remark="A callable runs in the caller's process. Give a file to isolate it.")
    printed = ""
    answered = 0.0

    def __init__(self, model: Function, device: Device) -> None:
        self._device, self._host = device, Host(device)
        self._host.adopt(model)

    def ask(self, method: Callable[..., T], *args: Any, seconds: float) -> T:
        answer = attempt(self._device, method, self._host, *args)
        self.answered = time.perf_counter()
        return answer


class Guest:
    """A fresh process for one solution file. It starts before the solution is known."""

    def __init__(
        self, device: Device, limits: Limits, environment: Mapping[str, str] | None = None, prefix: Sequence[str] = ()
    ) -> None:
        self.limits, self._device = limits, device
        interpreted = {"TRITON_INTERPRET": "1"} if device.kind == "cpu" else {}
        self._sandbox = Sandbox(limits, interpreted | dict(environment or {}), prefix)
        self.isolation = self._sandbox.isolation
        self.worker = Worker(Host if prefix else WarmHost, device, self._sandbox)  # a sanitizer allows no profiler
        self.answered, self._has_loaded = 0.0, False

    @property
    def printed(self) -> str:
        return self.worker.printed

    def load(self, solution: Path, problem: bytes | str) -> str | None:
        """Returns the name of a package that the solution needs and that is not installed."""
        admitted = self._sandbox.admit(solution, digest(solution.absolute(), files.read(solution), self._device.arch))
        with released(self._device):
            request = admitted.path, admitted.environment, surroundings.flags(), problem
            missing = self.ask(Host.load, *request, seconds=self.limits.build_seconds)
        self._has_loaded = True
        return missing

    def ask(self, method: Callable[..., T], *args: Any, seconds: float) -> T:
        """Between requests it is stopped, so that it can neither finish work late nor slow its rivals down."""
        try:
            return self.worker.ask(method, *args, seconds=seconds)
        finally:
            self.answered = time.perf_counter()
            self.worker.pause()

    def close(self) -> None:
        self.worker.stop()
        self._sandbox.close(keep_builds=self._has_loaded)
