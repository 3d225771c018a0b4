"""`burnish bench` without solutions: optimises the problems that a suite still lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from burnish.cli import output
from burnish.cli.bench import command, results, selection
from burnish.cli.bench.command import Request
from burnish.cli.bench.job import Job
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.pipeline import Options, versions
from burnish.report import text
from burnish.report.bench import mode, result_line
from burnish.report.suite import MAX_AUTOTUNE, ODD, Settings, Suite
from burnish.runtime import missing_toolchain
from burnish.search import Store


@dataclass(frozen=True)
class Samples:
    """Which problems run a second time, in another way."""

    live: int = 0
    odd: int = 0
    max_autotune_every: int = 0


def run(request: Request, options: Options, samples: Samples, out: Path | None) -> Suite:
    paths = selection.problems(request.folder)
    chosen = selection.filtered(list(paths), request.filter)
    names = selection.shard(chosen, request.shard)
    limits, settings = command.limits(request, lambda _: options.seconds + request.timeout), _settings(request, options)
    if not request.is_cluster:  # whose nodes were checked as they joined
        _check_machine(request.device)
    path = command.result_file(out, settings, request.folder)
    suite = results.add(path, Suite(settings, tuple(names)))
    jobs = _unfinished(suite, _jobs({name: paths[name] for name in names}, chosen, samples, options))
    output.say(
        f"{text.counted(len(names), 'problem')} on {settings.device}, {mode(settings)}. "
        f"{text.counted(len(jobs), 'run')} to do, {command.at_a_time(request, limits)}. Results go to {path}."
    )
    words = [
        "--budget",
        f"{options.seconds:g}",
        *(["--live-sample", str(samples.live)] if options.frozen else ["--train" if options.train else "--live"]),
    ]
    words += ["--force"] * options.force + ["--max-autotune"] * options.max_autotune
    words += ["--precision", options.precision] * (options.precision != "match")
    words += ["--no-ablation"] * (not options.ablates) if options.rewrites else ["--no-rewrites"]
    words += ["--odd-sample", str(samples.odd)] * bool(samples.odd)
    words += ["--max-autotune-every", str(samples.max_autotune_every)] * bool(samples.max_autotune_every)
    for this_run, result, progress in command.outcomes(request, jobs, limits, words):
        suite = results.add(path, Suite(settings, (), (this_run,), (result,)))
        output.say(f"{progress} {result_line(result, settings.frozen)}")
    return suite.of(names)


def _check_machine(device: Device) -> None:
    """What would fail every problem is said once."""
    with Store():
        if reason := missing_toolchain(device):
            raise BurnishError(reason)


def _jobs(paths: Mapping[str, Path], chosen: Sequence[str], samples: Samples, options: Options) -> list[Job]:
    """The samples are of all that were chosen, whatever the shard, and come last."""
    jobs = [Job(name, paths[name], selection.digest_of(paths[name]), options) for name in selection.scattered([*paths])]
    again, every = replace(options, ablates=False), samples.max_autotune_every
    reruns = [
        (selection.sample(chosen, samples.odd), again, ODD),
        (selection.sample(chosen, samples.live * options.frozen), replace(again, frozen=False), ""),
        ({*chosen[every - 1 :: every]} if every else set(), replace(again, max_autotune=True), MAX_AUTOTUNE),
    ]
    return jobs + [
        replace(job, options=terms, variant=variant)
        for names, terms, variant in reruns
        for job in jobs
        if job.problem in names
    ]


def _unfinished(suite: Suite, jobs: Sequence[Job]) -> list[Job]:
    """New and changed problems, then those that failed: they may hang again, and must not hold up the rest."""
    failures = {(each.key, each.digest): each.failure for each in suite.results}
    earlier = [(job, failures.get((job.failed("").key, job.digest))) for job in jobs]
    return [job for job, failure in earlier if failure is None] + [job for job, failure in earlier if failure]


def _settings(request: Request, options: Options) -> Settings:
    suite, device = request.folder.resolve().name, command.device_name(request.device)
    terms = options.seconds, options.frozen, options.force, options.max_autotune, options.precision, options.rewrites
    return Settings(suite, device, request.places[0].call(versions), *terms, options.train)
