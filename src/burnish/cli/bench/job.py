"""What the pool and its workers say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline import Options
from burnish.report.suite import Result


@dataclass(frozen=True)
class Job:
    problem: str
    path: Path
    digest: str
    options: Options
    memory: float | None = None  # bytes; infinite to run alone. Without it, the worker answers with an estimate.

    def failed(self, reason: str) -> Result:
        return Result(self.problem, self.digest, self.options.frozen, failure=reason)


@dataclass(frozen=True)
class Answer:
    result: Result
    crowded: bool = False  # it may go better with the device to itself
    spent: bool = False  # the worker is not fit for another problem
