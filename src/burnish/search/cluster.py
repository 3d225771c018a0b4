"""The devices of a Ray cluster, as places. An actor holds each, and runs there what would have run here."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch

from burnish.core.device import Device
from burnish.core.errors import BurnishError, first_line
from burnish.search import keys
from burnish.search.places import Death, Place, Process, warn
from burnish.search.station import POLL_SECONDS, Make, Station, inside

T = TypeVar("T")

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_THE_FIRST = 180  # of the devices to become free and start
_SECONDS_FOR_THE_REST = 60
_THREADS = 32  # of an actor: two for each of its processes
_PIECE_BYTES = 32 << 20


class Lost(BurnishError):
    """A place's actor or its node is gone."""


@contextmanager
def places(address: str, wanted: Device | str | None = None) -> Iterator[list[Place]]:
    """Those like a device of this machine; or else the most that are like each other, of a kind or of any."""
    with _connected(address) as ray, ExitStack() as closing:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        kind = wanted.kind if isinstance(wanted, Device) else wanted
        kind = kind or ("cuda" if any(node["Resources"].get("GPU") for node in nodes) else "cpu")
        every = [closing.enter_context(place) for node in nodes for place in _places_on(node, kind)]
        ready = _ready(every)
        counts = Counter(place.make for place in ready)
        make = Make.of(wanted) if isinstance(wanted, Device) else max(counts, key=counts.__getitem__, default=None)
        for place in ready:
            if make and (difference := place.make.difference(make)):
                place.leave_out(difference)
        if not (found := [place for place in ready if not place.is_lost]):
            raise BurnishError(
                f"The Ray cluster at {address} has no {kind} device that can be used. "
                "Its nodes need this very Burnish; for `optimize`, this machine's device and PyTorch too."
            )
        yield [*found]


class Remote:
    make: Make
    device: Device
    cores: int

    def __init__(self, name: str, actor: Any, arrival: Any) -> None:
        self.name, self.is_lost, self.arrival, self._actor = name, False, arrival, actor
        self._losing = threading.Lock()

    def __enter__(self) -> Remote:
        return self

    def __exit__(self, *failure: object) -> None:
        import ray

        if not self.is_lost and hasattr(self, "make"):
            ray.wait([self._actor.close.remote()], timeout=_SECONDS_TO_CONNECT)
        ray.kill(self._actor)

    def arrive(self) -> None:
        import ray

        try:
            self.make, self.cores, self._root = ray.get(self.arrival)
        except ray.exceptions.RayError as error:
            return self.leave_out(_cause(error))
        self.device = self.make.device
        if self.make.source != keys.source():
            self.leave_out("it has another version of Burnish")

    def leave_out(self, reason: str) -> None:
        warn(f"{self.name} is left out: {reason.rstrip('.')}.")
        self.__exit__()
        self.is_lost = True

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        return _Relay(self, [*map(str, command)], dict(environment))

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.ask("call", function, *args)

    def receive(self, folders: Sequence[Path]) -> None:
        with suppress(Lost):
            for path, offset, data in _pieces(folders):
                self.ask("write", path, offset, data)

    def path_of(self, path: Path) -> Path:
        return inside(self._root, path)

    def ask(self, method: str, *args: Any) -> Any:
        import ray

        try:
            if not self.is_lost:
                return ray.get(getattr(self._actor, method).remote(*args))
        except ray.exceptions.RayError as error:
            reason = _cause(error) if isinstance(error, ray.exceptions.RayTaskError) else "it no longer answers"
            with self._losing:
                if not self.is_lost:
                    warn(f"{self.name} is lost: {reason.rstrip('.')}. Its work goes to the others.")
                self.is_lost = True
        raise Lost(f"{self.name} was lost.")


class _Relay:
    """A process on another node. A thread for each direction makes its pipe end here."""

    def __init__(self, place: Remote, command: list[str], environment: dict[str, str]) -> None:
        self._place, self._name = place, os.urandom(8).hex()
        self.pipe, self._far = Pipe()
        self._death: Death | None = None
        self._hung_up = threading.Event()
        with suppress(Lost):  # which the first read will find
            place.ask("start", self._name, command, environment)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._death is None

    def death(self) -> Death:
        assert self._death
        return self._death

    def stop(self, patience: float = 0) -> None:
        self.pipe.close()
        self._hung_up.set()
        self._reader.join()
        with suppress(Lost):
            self._place.ask("stop", self._name, patience)

    def _write(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                data = self._far.recv_bytes()
                with suppress(Lost):  # it reads on, so that the sender never waits for ever
                    self._place.ask("send", self._name, data)
        self._hung_up.set()

    def _read(self) -> None:
        try:
            while not self._hung_up.is_set():
                if isinstance(news := self._place.ask("receive", self._name), Death):
                    self._death = news
                    return
                if news:
                    with suppress(OSError):
                        self._far.send_bytes(news)
            self._place.ask("hang_up", self._name)
        except Lost:
            self._death = Death("Its node was lost.", is_loss=True)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise BurnishError("--ray needs Ray, which is not installed. Run `pip install 'burnish[ray]'`.") from None
    if ray.is_initialized():  # by the user's own program, which goes on with it
        yield ray
        return
    if address != "auto":
        _knock(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise BurnishError(f"Cannot join the Ray cluster at {address} ({first_line(error)}).") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray tries a closed port for minutes, and for some other texts it starts a cluster of its own."""
    parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
    try:
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()
    except ValueError:
        raise BurnishError(f"--ray is {address!r}. Give HOST:PORT, ray://HOST:PORT or auto.") from None
    except OSError as error:
        raise BurnishError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None


def _places_on(node: Mapping[str, Any], kind: str) -> Iterator[Remote]:
    """A card is one place. A processor is one too, with all its cores: two on it would spoil each other's times."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    resources, name = node["Resources"], f"{node['NodeManagerHostname']} (node {node['NodeID'][:6]})"
    seats = int(resources.get("GPU", 0)) if kind == "cuda" else int(bool(resources.get("CPU")))
    needs = {"num_gpus": 1, "num_cpus": 0} if kind == "cuda" else {"num_cpus": resources.get("CPU")}
    pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    stations = ray.remote(Station).options(scheduling_strategy=pinned, max_concurrency=_THREADS, **needs)
    for seat in range(seats):
        actor: Any = stations.remote()
        arrival = actor.open.remote(kind, torch.get_num_threads(), seat, seats)
        yield Remote(f"A card of {name}" if kind == "cuda" else name, actor, arrival)


def _ready(every: Sequence[Remote]) -> list[Remote]:
    import ray

    waiting, deadline = {place.arrival: place for place in every}, time.monotonic() + _SECONDS_FOR_THE_FIRST
    while waiting and time.monotonic() < deadline:
        for arrival in ray.wait(list(waiting), timeout=POLL_SECONDS)[0]:
            (place := waiting.pop(arrival)).arrive()
            deadline = deadline if place.is_lost else min(deadline, time.monotonic() + _SECONDS_FOR_THE_REST)
    for place in waiting.values():
        place.leave_out("other work holds it")
    return [place for place in every if not place.is_lost]


def _cause(error: Exception) -> str:
    """Ray's messages end with the traceback of what was raised."""
    cause = getattr(error, "cause", None)
    return str(cause) if isinstance(cause, BurnishError) else str(error).strip().rpartition("\n")[2][:300]


def _pieces(folders: Sequence[Path]) -> Iterator[tuple[Path, int, bytes]]:
    """Of every file but the hidden ones, where secrets and version control lie. One that cannot be read is left."""
    files = {
        path.absolute()
        for folder in folders
        for path in folder.rglob("*")
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
    }
    for path in sorted(filter(os.path.isfile, files)):
        with suppress(OSError), path.open("rb") as file:
            for offset in range(0, path.stat().st_size or 1, _PIECE_BYTES):
                yield path, offset, file.read(_PIECE_BYTES)
