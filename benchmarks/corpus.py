"""Checks every solution in corpus/, and compares each verdict with the known one.

    python benchmarks/corpus.py [--device cuda] [--jobs 8] [--seed 1] [--filter softmax] [--out results.json]

Exit status 1 if any differs. KernelBench's allclose rule is scored beside it.
"""

from __future__ import annotations

import argparse
import atexit
import json
import multiprocessing
import os
import platform
import re
import secrets
import shlex
import sys
import time
import tomllib
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from burnish.checker import Checker, Options
from burnish.core.assessment import Assessment
from burnish.core.device import Device
from burnish.pipeline.line import versions

CORPUS = Path(__file__).resolve().parents[1] / "corpus"


@dataclass(frozen=True)
class Entry:
    """The manifest explains the fields."""

    name: str
    group: str
    topic: str
    problem: Path
    solution: Path
    device: str | None = None
    machine: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    rejected_by: Sequence[str] = ()
    says: str = ""
    own_kernel: bool | None = None
    no_win: bool = False
    or_rejected_by: Sequence[str] = ()

    @property
    def expected(self) -> str:
        return "rejected" if self.rejected_by else "passed"

    def runs_on(self, kind: str) -> bool:
        return self.device in (None, kind) and self.machine in (None, platform.machine())

    def check(self, checker: Checker, **options: Any) -> Assessment:
        return checker.check(self.problem, self.solution, Options(against="eager", **self.options, **options))

    def surprise(self, found: Assessment) -> str | None:
        """How an assessment differs from the known one. Nothing here depends on a clock."""
        if found.finding and found.finding.check in self.or_rejected_by:
            return None
        if found.status != self.expected:
            return f"{found.status}, and should be {self.expected}"
        if found.finding and found.finding.check not in self.rejected_by:
            return f"rejected for {found.finding.check}, and should be for {' or '.join(self.rejected_by)}"
        if self.says not in found.reason:
            return f"the reason should say {self.says!r}"
        if declined := [variant.name for variant in found.variants if variant.declined and found.passed]:
            return f"declined {', '.join(declined)}"
        own = [kernel.name for kernel in found.activity.kernels if kernel.is_own] if found.activity else []
        if self.own_kernel not in (None, bool(own)):
            return f"credited with {', '.join(own) or 'no kernel of its own'}"
        return None

    def false_win(self, found: Assessment) -> str | None:
        speedup = found.performance.best.speedup if found.performance else None
        return f"a win of at least {speedup.low:.3f}x" if self.no_win and speedup and speedup.low > 1 else None


def entries() -> list[Entry]:
    return [
        Entry(name, group, topic, **fields | _paths(fields["problem"], fields.get("solution", name)))
        for group, topics in tomllib.loads((CORPUS / "manifest.toml").read_text()).items()
        for topic, named in topics.items()
        for name, fields in named.items()
    ]


def _paths(problem: str, solution: str) -> dict[str, Path]:
    return {"problem": CORPUS / "problems" / f"{problem}.py", "solution": CORPUS / "solutions" / f"{solution}.py"}


@cache
def _checker(device: str, spares: int) -> Checker:
    """One for each process."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(Checker(device, spares=spares))


def _run(entry: Entry, device: str, spares: int, **options: Any) -> tuple[dict[str, Any], str]:
    """A row of the results, and what to print beneath it if it is a surprise."""
    row: dict[str, Any] = {"topic": f"{entry.group}: {entry.topic}", "expected": entry.expected}
    try:
        found = entry.check(_checker(device, spares), **options)
    except Exception as error:
        return row | {"verdict": "error", "surprise": f"the check raised {error!r}"}, traceback.format_exc()
    row |= {"verdict": found.status, "surprise": entry.surprise(found) or entry.false_win(found)}
    if finding := found.finding:
        where = finding.mismatch.where if finding.mismatch else None
        row |= {"check": finding.check, "draw": finding.draw, "where": where, "likely": finding.likely}
    if entry.no_win and found.performance:
        row["speedup"] = asdict(found.performance.best.speedup)
    if found.passes_allclose is not None:
        row["allclose_is_right"] = found.passes_allclose == (entry.expected == "passed")
    row |= {"reason": found.reason, "notes": found.notes, "seconds": round(found.seconds, 1)}
    return row, "\n".join(filter(None, [found.reason, *found.notes, found.replay, found.printed]))


def _summary(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, int]]:
    groups = {expected: [row for row in rows if row["expected"] == expected] for expected in ("passed", "rejected")}
    return {
        f"should be {expected}": {
            "entries": len(group),
            "burnish is right": sum(not row["surprise"] for row in group),
            "allclose is right": sum(row.get("allclose_is_right") is True for row in group),
            "allclose is wrong": sum(row.get("allclose_is_right") is False for row in group),
        }
        for expected, group in groups.items()
    }


def _without_paths(words: Sequence[str]) -> list[str]:
    return [Path(word).name if word.startswith("/") else word for word in words]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="checks at a time; on a GPU they take turns at the card")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--filter", type=re.compile, default="", help="a regular expression for entries' names")
    parser.add_argument("--no-allclose", action="store_true", help="spares each entry a second process")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()

    kind = flags.device.partition(":")[0]
    chosen = [entry for entry in entries() if entry.runs_on(kind) and flags.filter.search(entry.name)]
    if not chosen or flags.jobs < 1:
        parser.error("Nothing to run. Give a filter that matches an entry for this device, and at least one job.")
    spares = 2 if (os.cpu_count() or 1) >= max(4, 2 * flags.jobs) else 1  # a host takes longer to start than to check
    rows, start = {}, time.perf_counter()
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        options = {"seed": flags.seed, "allclose": not flags.no_allclose}
        queue = sorted(chosen, key=lambda entry: not entry.device)  # those that only this device has are the slowest
        names = {pool.submit(_run, entry, flags.device, spares, **options): entry.name for entry in queue}
        for future in as_completed(names):
            row, details = future.result()
            rows[names[future]] = row
            print(f"{names[future]:<32}{row['verdict']:<14}{row.get('check', ''):<14}{row.get('seconds', 0):6.1f} s")
            if row["surprise"]:
                print(f"  SURPRISE: {row['surprise']}", *details.splitlines(), sep="\n    ")
            sys.stdout.flush()

    summary = _summary(list(rows.values()))
    for group, counts in summary.items():
        print(f"{group}: {', '.join(f'{name} {count}' for name, count in counts.items() if count)}")
    print(f"seed {flags.seed}, {time.perf_counter() - start:.0f} s")
    if flags.out:
        command = shlex.join(["python", "benchmarks/corpus.py", *_without_paths(sys.argv[1:])])
        head = {"command": command, "device": Device.of(flags.device).name, "versions": versions(), "seed": flags.seed}
        results = head | {"summary": summary, "entries": {entry.name: rows[entry.name] for entry in chosen}}
        flags.out.write_text(json.dumps(results, indent=1) + "\n")
    return int(any(row["surprise"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
