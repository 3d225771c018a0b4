"""`burnish bench` without solutions: optimises the problems that a suite still lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from burnish.cli import output
from burnish.cli.bench import command, results, selection
from burnish.cli.bench.command import Request
from burnish.cli.bench.job import Job
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.pipeline import Options, versions
from burnish.report import text
from burnish.report.bench import result_line
from burnish.report.suite import Settings, Suite
from burnish.runtime import missing_toolchain
from burnish.search import Store


def run(request: Request, options: Options, live_sample: int, out: Path | None, as_json: bool) -> None:
    paths = selection.problems(request.folder)
    chosen = selection.filtered(list(paths), request.filter)
    names = selection.shard(chosen, request.shard)
    limits, settings = command.limits(request, lambda _: options.seconds + request.timeout), _settings(request, options)
    _check_machine(request.device)
    path = command.result_file(out, settings, request.folder)
    suite = results.add(path, Suite(settings, tuple(names)))
    live = selection.sample(chosen, live_sample) if settings.frozen else set()
    jobs = _unfinished(suite, _jobs({name: paths[name] for name in names}, live, options))
    output.say(
        f"{text.counted(len(names), 'problem')} on {settings.device}, {text.mode(settings.frozen)}. "
        f"{text.counted(len(jobs), 'run')} to do, {limits.workers} at a time. Results go to {path}."
    )
    words = [
        "--budget",
        f"{options.seconds:g}",
        *(["--live-sample", str(live_sample)] if options.frozen else ["--live"]),
    ]
    words += ["--force"] * options.force + ["--max-autotune"] * options.max_autotune
    for this_run, result, progress in command.outcomes(request, jobs, limits, words):
        suite = results.add(path, Suite(settings, (), (this_run,), (result,)))
        output.say(f"{progress} {result_line(result, settings.frozen)}")
    results.show(suite.of(names), as_json)


def _check_machine(device: Device) -> None:
    """What would fail every problem is said once."""
    with Store():
        if reason := missing_toolchain(device):
            raise BurnishError(reason)


def _jobs(paths: Mapping[str, Path], live: set[str], options: Options) -> list[Job]:
    jobs = [Job(name, path, selection.digest_of(path), options) for name, path in paths.items()]
    return jobs + [replace(job, options=replace(options, frozen=False)) for job in jobs if job.problem in live]


def _unfinished(suite: Suite, jobs: Sequence[Job]) -> list[Job]:
    """New and changed problems, then those that failed: they may hang again, and must not hold up the rest."""
    failures = {(each.problem, each.digest, each.frozen): each.failure for each in suite.results}
    earlier = [(job, failures.get((job.problem, job.digest, job.options.frozen))) for job in jobs]
    return [job for job, failure in earlier if failure is None] + [job for job, failure in earlier if failure]


def _settings(request: Request, options: Options) -> Settings:
    suite, device = request.folder.resolve().name, command.device_name(request.device)
    return Settings(suite, device, versions(), options.seconds, options.frozen, options.force, options.max_autotune)
