"""What optimising a suite and scoring solutions to it have in common, and the joining of shards."""

from __future__ import annotations

import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import torch

import burnish
from burnish.checker.flashinfer_files import root_of
from burnish.cli import flags, output
from burnish.cli.bench import results, selection
from burnish.cli.bench.job import Outcome, Task
from burnish.cli.bench.pool import Limits, Pool
from burnish.cli.targets import choose_device
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.report import text
from burnish.report.suite import Run
from burnish.search import cluster
from burnish.search.places import Local, Place, at_most, local

WORKER = [sys.executable, "-P", "-m", "burnish.cli.bench.worker"]

_CORES_A_WORKER = 3
_CARD_BYTES_A_WORKER = 2 << 30  # three CUDA contexts with their libraries: its own and its judge's two


@dataclass(frozen=True)
class Request:
    folder: Path
    filter: str | None
    shard: str
    jobs: int | None
    timeout: float
    places: Sequence[Place]  # all alike
    is_cluster: bool = False

    @property
    def device(self) -> Device:
        return self.places[0].device


@contextmanager
def requested(
    folder: Path, terms: str | None, shard: str, jobs: int | None, timeout: float, device: str | None, ray: str | None
) -> Iterator[Request]:
    """With its devices."""
    on = partial(Request, folder, terms, shard, jobs, timeout)
    if ray is None:
        first = choose_device(device)
        yield on([Local(first)] if flags.names_one(device) else local(first))
        return
    if device not in (None, "cpu", "cuda"):
        raise BurnishError(f"--device is {device!r}. With --ray, give cpu or cuda.")
    with output.prints_aside(), cluster.places(ray, device) as places:  # Ray prints its news
        yield on(places, is_cluster=True)


def refuse(typed: Mapping[str, object], reason: str) -> None:
    if given := [name for name, value in typed.items() if value is not None and value is not False]:
        raise BurnishError(f"--{given[0]} {reason}")


def outcomes(
    request: Request, jobs: Sequence[Task[Outcome]], limits: Limits, words: Sequence[str], *folders: Path
) -> Iterator[tuple[Run, Outcome, str]]:
    """As the jobs end: the run so far, a job's outcome, and the start of a line of progress."""
    started, start = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    if not jobs:
        return
    places, folders = at_most(len(jobs), request.places), (request.folder, *folders)
    needed: list[Path] = [*folders, *{root_of(job.path) for job in jobs if job.path.suffix != ".py"}]  # whole data sets
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda place: place.receive(needed), places))
    folders += tuple(place.path_of(folder) for place in places for folder in folders)
    with Pool([*WORKER, str(request.device)], limits, places) as pool:
        for done, outcome in enumerate(pool.run(jobs), 1):
            run = Run(_command(request, limits, words), started, time.monotonic() - start)
            yield run, _without_paths(outcome, folders), f"[{done}/{len(jobs)}, {run.seconds:.0f} s]"


def merge(
    folder: Path, solutions: Path | None, terms: str | None, parts: Sequence[Path], out: Path | None, as_json: bool
) -> None:
    """A problem that no part holds counts as an error, so a lost shard cannot raise a figure."""
    names = selection.filtered(list(selection.problems(folder, without=solutions)), terms)
    whole = results.read(parts[0])
    for part in parts[1:]:
        whole = results.join(whole, results.read(part), part)
    if out:
        output.check_writable(out)
        whole = results.add(out, whole.of(names))
    results.show(whole.of(names), as_json)


def limits(request: Request, seconds: Callable[[int], float]) -> Limits:
    """`seconds` gives the time for one job from the number of workers."""
    if request.device.kind == "cpu":
        if (request.jobs or 1) > 1:
            raise BurnishError("On a CPU, problems side by side would spoil each other's times. Leave out --jobs.")
        return Limits(1, math.inf, seconds(1))
    card = min(place.call(_card_bytes, place.device) for place in request.places)
    cores = min(place.cores for place in request.places)
    workers = request.jobs or max(1, min(cores // _CORES_A_WORKER, card // (6 * _CARD_BYTES_A_WORKER)))
    return Limits(workers, card - workers * _CARD_BYTES_A_WORKER, seconds(workers))


def at_a_time(request: Request, limits: Limits) -> str:
    return f"{limits.workers} at a time" + f" on each of {len(request.places)} devices" * (len(request.places) > 1)


def device_name(device: Device) -> str:
    return device.name if device.kind == "cuda" else f"{device.name}, {text.counted(device.cores, 'thread')}"


def result_file(out: Path | None, settings: object, *folders: Path) -> Path:
    path = out or _default_file(settings, folders)
    output.check_writable(path)
    return path


def _card_bytes(device: Device) -> int:
    return torch.cuda.get_device_properties(device.index).total_memory


def _default_file(settings: object, folders: Sequence[Path]) -> Path:
    """Nobody names this file, so nobody would think to remove it: it must not outlive a change to Burnish's code."""
    sources = sorted(path for path in Path(burnish.__file__).parent.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    name = digest(settings, *(folder.resolve() for folder in folders), list(map(selection.digest_of, sources)))
    return home() / "bench" / f"{name}.json"


def _command(request: Request, limits: Limits, own_words: Sequence[str]) -> str:
    """As it would be typed beside the folder."""
    words = ["burnish", "bench", request.folder.resolve().name, "--device", request.device.kind]
    words += ["--filter", request.filter] if request.filter else []
    words += ["--shard", request.shard] if request.shard != "1/1" else []
    words += ["--ray", "ADDRESS"] * request.is_cluster
    return shlex.join([*words, "--jobs", str(limits.workers), *own_words])


def _without_paths(outcome: Outcome, folders: Sequence[Path]) -> Outcome:
    """Result files are published, and where the folders lie is nobody's business."""
    places = {f"{place}/" for folder in folders for place in (folder.absolute(), folder.resolve())}

    def short(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(short, value))
        for place in sorted(places, key=len, reverse=True):
            value = value.replace(place, "") if isinstance(value, str) else value
        return value

    messages = {name: short(value) for name, value in vars(outcome).items() if name in ("failure", "reason", "notes")}
    return replace(outcome, **messages)  # type: ignore[arg-type]
