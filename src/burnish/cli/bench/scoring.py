"""`burnish bench --solutions`: checks the solutions that a scoresheet still lacks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from burnish.checker.options import Options
from burnish.cli import output
from burnish.cli.bench import command, results, selection, solutions
from burnish.cli.bench.command import Request
from burnish.cli.bench.job import Check
from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.pipeline import versions
from burnish.report import text
from burnish.report.scoring import MISSING, Scoresheet, Terms
from burnish.report.scoring_tables import sample_line

_SOURCES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_SECONDS_FOR_THE_REST = 600.0  # of a check: the truth and the baselines
_STRAYS_SHOWN = 10


def run(request: Request, folder: Path, options: Options, out: Path | None) -> Scoresheet:
    if folder.resolve() == request.folder.resolve():
        raise BurnishError(f"{folder} is the folder of problems. Keep the solutions in another.")
    paths = selection.problems(request.folder, without=folder)
    names = selection.shard(selection.filtered(list(paths), request.filter), request.shard)
    # A solution may take its time to load and for its first call, and then wait while each other worker's does.
    limits = command.limits(request, lambda workers: _SECONDS_FOR_THE_REST + 2 * workers * request.timeout)
    matches = solutions.match(folder, paths)
    checks = _checks({name: paths[name] for name in names}, matches, options)
    entries = {name: dict.fromkeys(matches.solutions[name], MISSING) for name in names}
    for check in checks:
        entries[check.problem][check.solution] = check.digest
    settings = _terms(request, folder, options)
    path = command.result_file(out, settings, request.folder, folder)
    sheet = results.add(path, Scoresheet(settings, tuple(names), entries=entries, strays=tuple(matches.strays)))
    jobs = _unfinished(sheet, checks)
    if strays := matches.strays:
        more = f", and {len(strays) - _STRAYS_SHOWN} more (see --json)" if len(strays) > _STRAYS_SHOWN else ""
        output.say(f"These match no problem, or several, and are left out: {', '.join(strays[:_STRAYS_SHOWN])}{more}.")
    output.say(
        f"{text.counted(len(checks), 'solution')} to {text.counted(len(names), 'problem')} on {settings.device}. "
        f"{text.counted(len(jobs), 'check')} to do, {command.at_a_time(request, limits)}. Results go to {path}."
    )
    words = ["--solutions", settings.solutions, "--against", options.against, "--timeout", f"{request.timeout:g}"]
    words += ["--live"] * (not options.frozen) + ["--fixed-weights"] * options.fixed_weights
    for this_run, sample, progress in command.outcomes(request, jobs, limits, words, folder):
        sheet = results.add(path, Scoresheet(settings, (), (this_run,), (sample,)))
        output.say(f"{progress} {sample_line(sample)}")
    return sheet.of(names)


def _checks(problems: Mapping[str, Path], matches: solutions.Matches, options: Options) -> list[Check]:
    samples = {path for each in matches.solutions.values() for path in each.values()}

    @cache
    def helpers(folder: Path) -> list[str]:
        """The sources beside a solution, which it may import or compile."""
        return [
            selection.digest_of(each) for each in sorted(set(folder.iterdir()) - samples) if each.suffix in _SOURCES
        ]

    digests = {problem: selection.digest_of(path) for problem, path in problems.items() if matches.solutions[problem]}
    return [
        Check(
            problem,
            path,
            digest(digests[problem], selection.digest_of(file), helpers(file.parent)),
            options,
            name,
            file,
        )
        for problem, path in problems.items()
        for name, file in matches.solutions[problem].items()
        if file
    ]


def _unfinished(sheet: Scoresheet, checks: list[Check]) -> list[Check]:
    """New and changed solutions, then those that got no verdict. A rejection stands: a second try could be lucky."""
    statuses = {(each.problem, each.solution): each.status for each in sheet.results}
    earlier = [(check, statuses.get((check.problem, check.solution))) for check in checks]
    return [check for wanted in (None, "inconclusive", "error") for check, status in earlier if status == wanted]


def _terms(request: Request, folder: Path, options: Options) -> Terms:
    return Terms(
        suite=request.folder.resolve().name,
        solutions=folder.resolve().name,
        device=command.device_name(request.device),
        versions=request.places[0].call(versions),
        against=options.against,
        frozen=options.frozen,
        fixed_weights=options.fixed_weights,
        timeout=request.timeout,
    )
