"""Runs what a suite still lacks, or joins the results of shards."""

from __future__ import annotations

import math
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import torch

import burnish
from burnish.cli import output
from burnish.cli.bench import results, selection
from burnish.cli.bench.job import Job
from burnish.cli.bench.pool import Limits, Pool
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.pipeline import Options, versions
from burnish.report import bench_table, text
from burnish.report.bench import result_line
from burnish.report.suite import Result, Run, Settings, Suite
from burnish.runtime import missing_toolchain
from burnish.runtime.triton_pool import cores
from burnish.search import Store

_CORES_A_WORKER = 3
_CARD_BYTES_A_WORKER = 2 << 30  # three CUDA contexts with their libraries: its own and its judge's two


@dataclass(frozen=True)
class Request:
    folder: Path
    filter: str | None
    shard: str
    live_sample: int
    jobs: int | None
    timeout: float
    device: Device
    options: Options


def run(request: Request, out: Path | None, as_json: bool) -> None:
    paths = selection.problems(request.folder)
    chosen = selection.filtered(list(paths), request.filter)
    names = selection.shard(chosen, request.shard)
    limits, settings = _limits(request), _settings(request)
    _check_machine(request.device)
    path = out or _default_file(settings, request.folder)
    output.check_writable(path)
    suite = results.add(path, Suite(settings, tuple(names)))
    live = selection.sample(chosen, request.live_sample) if settings.frozen else set()
    jobs = _unfinished(suite, _jobs({name: paths[name] for name in names}, live, request.options))
    output.say(
        f"{text.counted(len(names), 'problem')} on {settings.device}, {text.mode(settings.frozen)}. "
        f"{text.counted(len(jobs), 'run')} to do, {limits.workers} at a time. Results go to {path}."
    )
    this_run, start = Run(_command(request, limits), datetime.now(UTC).isoformat(timespec="seconds")), time.monotonic()
    with Pool([sys.executable, "-P", "-m", "burnish.cli.bench.worker", str(request.device)], limits) as pool:
        for done, result in enumerate(pool.run(jobs), 1):
            this_run = replace(this_run, seconds=time.monotonic() - start)
            suite = results.add(path, Suite(settings, (), (this_run,), (_without_paths(result, request.folder),)))
            output.say(f"[{done}/{len(jobs)}, {this_run.seconds:.0f} s] {result_line(result, settings.frozen)}")
    _show(suite.of(names), as_json)


def merge(folder: Path, terms: str | None, parts: Sequence[Path], out: Path | None, as_json: bool) -> None:
    """A problem that no part holds counts as an error, so a lost shard cannot raise the mean."""
    names = selection.filtered(list(selection.problems(folder)), terms)
    suites = [results.read(part) for part in parts]
    suite = Suite(suites[0].settings)
    for part, news in zip(parts, suites, strict=True):
        suite = results.join(suite, news, part)
    if out:
        output.check_writable(out)
        suite = results.add(out, suite.of(names))
    _show(suite.of(names), as_json)


def _check_machine(device: Device) -> None:
    """What would fail every problem is said once."""
    with Store():
        if reason := missing_toolchain(device):
            raise BurnishError(reason)


def _show(suite: Suite, as_json: bool) -> None:
    output.show(results.document(suite), bench_table(suite), as_json)


def _jobs(paths: Mapping[str, Path], live: set[str], options: Options) -> list[Job]:
    jobs = [Job(name, path, _digest(path), options) for name, path in paths.items()]
    return jobs + [replace(job, options=replace(options, frozen=False)) for job in jobs if job.problem in live]


def _digest(path: Path) -> str:
    try:
        return digest(path.read_bytes())
    except OSError:
        return ""  # the worker says why, as this problem's error


def _unfinished(suite: Suite, jobs: Sequence[Job]) -> list[Job]:
    """New and changed problems, then those that failed: they may hang again, and must not hold up the rest."""
    failures = {(each.problem, each.digest, each.frozen): each.failure for each in suite.results}
    earlier = [(job, failures.get((job.problem, job.digest, job.options.frozen))) for job in jobs]
    return [job for job, failure in earlier if failure is None] + [job for job, failure in earlier if failure]


def _limits(request: Request) -> Limits:
    seconds = request.options.seconds + request.timeout
    if request.device.kind == "cpu":
        if (request.jobs or 1) > 1:
            raise BurnishError("On a CPU, problems side by side would spoil each other's times. Leave out --jobs.")
        return Limits(1, math.inf, seconds)
    card = torch.cuda.get_device_properties(request.device.index).total_memory
    workers = request.jobs or max(1, min(cores() // _CORES_A_WORKER, card // (6 * _CARD_BYTES_A_WORKER)))
    return Limits(workers, card - workers * _CARD_BYTES_A_WORKER, seconds)


def _settings(request: Request) -> Settings:
    options, device = request.options, request.device
    name = device.name if device.kind == "cuda" else f"{device.name}, {text.counted(device.cores, 'thread')}"
    suite = request.folder.resolve().name
    return Settings(suite, name, versions(), options.seconds, options.frozen, options.force, options.max_autotune)


def _default_file(settings: Settings, folder: Path) -> Path:
    """Nobody names this file, so nobody would think to remove it: it must not outlive a change to Burnish's code."""
    sources = sorted(path for path in Path(burnish.__file__).parent.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    return home() / "bench" / f"{digest(settings, folder.resolve(), list(map(_digest, sources)))}.json"


def _command(request: Request, limits: Limits) -> str:
    """As it would be typed beside the folder."""
    options = request.options
    words = ["burnish", "bench", request.folder.resolve().name, "--device", request.device.kind]
    words += ["--filter", request.filter] if request.filter else []
    words += ["--shard", request.shard] if request.shard != "1/1" else []
    words += ["--budget", f"{options.seconds:g}", "--jobs", str(limits.workers)]
    words += ["--live-sample", str(request.live_sample)] if options.frozen else ["--live"]
    return shlex.join(words + ["--force"] * options.force + ["--max-autotune"] * options.max_autotune)


def _without_paths(result: Result, folder: Path) -> Result:
    """Result files are published, and where the folder lies is nobody's business."""

    def short(message: str) -> str:
        return message.replace(f"{folder.absolute()}/", "")

    return replace(result, failure=short(result.failure), notes=tuple(map(short, result.notes)))
