"""Where work runs. A place is one device, here or in a cluster, and starts processes that have it as theirs."""

from __future__ import annotations

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from burnish.core.device import Device
from burnish.runtime import cores

T = TypeVar("T")

_SECONDS_TO_LEAVE = 5
_BYTES_OF_AN_IDLE_CARD = 2 << 30  # a desktop's, or a few contexts'
warn = logging.getLogger("burnish").warning


class Death(NamedTuple):
    account: str
    is_loss: bool  # it was killed from outside, or its machine is gone: its work may be blameless


class Process(Protocol):
    pipe: Connection

    @property
    def is_alive(self) -> bool: ...

    def death(self) -> Death:
        """Once it is not alive, or its pipe has ended."""

    def stop(self, patience: float = 0) -> None:
        """It has so many seconds to leave by itself."""


class Place(Protocol):
    name: str
    device: Device  # as its processes see it
    cores: int
    is_lost: bool

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        """The command starts with Python, and is given its end of the pipe as its last argument: see `attach`."""

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """On its machine."""

    def receive(self, folders: Sequence[Path]) -> None:
        """Makes them readable there."""

    def path_of(self, path: Path) -> Path:
        """For a path in one of those."""


@dataclass(eq=False)
class Local:
    """A device of this machine. Several divide its cores, so that one's compilers do not slow another's launches."""

    device: Device
    name: str = "this machine"
    environment: Mapping[str, str] = field(default_factory=dict)
    seat: int = 0
    seats: int = 1
    cores: int = field(init=False)
    is_lost: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.cores = max(1, cores() // self.seats)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        paths = os.pathsep.join(filter(None, sys.path))
        child = Child(command, {**os.environ, "PYTHONPATH": paths, **self.environment, **environment})
        if self.seats > 1:
            every = sorted(os.sched_getaffinity(0))
            first = self.seat * self.cores % len(every)
            with suppress(ProcessLookupError):
                os.sched_setaffinity(child.pid, every[first : first + self.cores])
        return child

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def receive(self, folders: Sequence[Path]) -> None:
        pass

    def path_of(self, path: Path) -> Path:
        return path


def local(device: Device) -> list[Place]:
    """The first card, and every idle one like it. Each one's processes see it alone, so one plan serves all."""
    if device.kind != "cuda" or device.index or (count := torch.cuda.device_count()) < 2:
        return [Local(device)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(count)))
    alike, used = [device], _bytes_in_use()
    for card in (Device.of(f"cuda:{index}") for index in range(1, count)):
        if replace(card, index=0) != device:
            warn(f"{card} is left out: it has {card.name}, and {device} has {device.name}.")
        elif used.get(f"GPU-{torch.cuda.get_device_properties(card.index).uuid}", 0) > _BYTES_OF_AN_IDLE_CARD:
            warn(f"{card} is left out: its memory is in use, and other work would spoil its times.")
        else:
            alike.append(card)
    if len(alike) == 1:
        return [Local(device)]
    return [
        Local(device, str(card), {"CUDA_VISIBLE_DEVICES": names[card.index]}, seat, len(alike))
        for seat, card in enumerate(alike)
    ]


def _bytes_in_use() -> dict[str, int]:
    """By UUID, where the driver tells. Asking PyTorch would make a context on each card."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError):
        table = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
        return {uuid: int(mebibytes) << 20 for uuid, mebibytes in re.findall(r"(GPU-\S+), (\d+)", table)}
    return {}


def at_most(count: int, places: Sequence[Place]) -> list[Place]:
    """Of those that are not lost. Local ones then have the cores of the rest too."""
    kept = [place for place in places if not place.is_lost][:count]
    return [replace(each, seats=len(kept)) if isinstance(each, Local) and each.seats > count else each for each in kept]


class Child:
    """It leads a process group, so that its own helpers end with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def death(self) -> Death:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_LEAVE)
        status = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Death(f"Its process died ({cause}). {last}".strip(), -status in (signal.SIGKILL, signal.SIGTERM))

    def stop(self, patience: float = 0) -> None:
        self.pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()


def stop_all(are_busy: Mapping[Process, bool]) -> None:
    for process in are_busy:
        process.pipe.close()  # so that they leave side by side
    with ExitStack() as stops:
        for process, is_busy in are_busy.items():
            stops.callback(process.stop, 0 if is_busy else _SECONDS_TO_LEAVE)


def attach(descriptor: str) -> Connection:
    """In a place's process, its end of the pipe."""
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    return Connection(int(descriptor))


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, and they would keep the device."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)
