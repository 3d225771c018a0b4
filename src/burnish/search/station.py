"""A place in a cluster from the inside: the body of its actor, which is a local place of that node."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.runtime import cores, toolchain
from burnish.search import keys
from burnish.search.places import Death, Local, Process, stop_all
from burnish.search.store import Store

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Make:
    """Times belong together only where all of this is equal."""

    device: Device
    source: str
    pytorch: str
    toolchain: str

    @staticmethod
    def of(device: Device) -> Make:
        return Make(replace(device, index=0), keys.source(), keys.pytorch(), toolchain(device))

    def difference(self, wanted: Make) -> str:
        for each in fields(Device):
            if (own := getattr(self.device, each.name)) != (other := getattr(wanted.device, each.name)):
                return f"its device is of another kind ({each.name} {own}, not {other})"
        if self.pytorch != wanted.pytorch:
            return f"it has PyTorch {self.pytorch}, not {wanted.pytorch}"
        return "it has another compiler" if self != wanted else ""


class Station:
    def open(self, kind: str, threads: int, seat: int, seats: int) -> tuple[Make, int, Path]:
        """What it is, its cores, and the folder in which it keeps the files that it is sent."""
        if kind == "cpu":
            if cores() < threads:
                raise BurnishError(f"it has {cores()} cores for {threads} threads. OMP_NUM_THREADS sets those")
            torch.set_num_threads(threads)
        Store().close()
        self._place = Local(Device.of(kind), seat=seat, seats=seats)
        # Ray's own setting follows what the actor has reserved.
        self._place.environment = {"OMP_NUM_THREADS": str(threads if kind == "cpu" else self._place.cores)}
        self._processes: dict[str, Process] = {}
        make, self._files = Make.of(self._place.device), tempfile.TemporaryDirectory(prefix="burnish-")
        return make, self._place.cores, Path(self._files.name)

    def close(self) -> None:
        stop_all(dict.fromkeys(self._processes.values(), True))
        self._files.cleanup()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        (copy := inside(Path(self._files.name), path)).parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab" if offset else "wb") as file:
            file.write(data)

    def start(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        self._processes[name] = self._place.start([sys.executable, *command[1:]], environment)

    def send(self, name: str, data: bytes) -> None:
        with suppress(OSError, KeyError):  # if it has died, `receive` says so
            self._processes[name].pipe.send_bytes(data)

    def receive(self, name: str) -> bytes | Death | None:
        process = self._processes[name]
        with suppress(EOFError, OSError):
            if process.pipe.poll(POLL_SECONDS):
                return process.pipe.recv_bytes()
            if process.is_alive:
                return None
        return process.death()

    def hang_up(self, name: str) -> None:
        self._processes[name].pipe.close()

    def stop(self, name: str, patience: float) -> None:
        self._processes.pop(name).stop(patience)


def inside(root: Path, path: Path) -> Path:
    """Below the root, a file has the whole path that it has on the machine that sent it."""
    return root / os.path.normpath(path.absolute()).lstrip("/")
