"""What the pool and its workers say to each other."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from burnish import pipeline
from burnish.checker.options import Options
from burnish.report.scoring import Sample
from burnish.report.suite import Result
from burnish.search.places import Place

Outcome = TypeVar("Outcome", Result, Sample)


@dataclass(frozen=True)
class Task(Generic[Outcome]):
    problem: str
    path: Path
    digest: str
    _: KW_ONLY
    memory: float | None = None  # bytes; infinite to run alone. Without it, the worker answers with an estimate.
    is_last: bool = True  # of its problem, so the worker may let go of that
    was_lost: bool = False  # with its worker or its node. A second time, it is taken to be the cause.
    kept: ClassVar[float] = 1.0  # the share of its memory that it may keep while others have the device

    @property
    def group(self) -> object:
        """The jobs of one group go to one worker, one after another."""
        return self.problem

    def at(self, place: Place) -> Self:
        paths: dict[str, Any] = {
            name: place.path_of(each) for name, each in vars(self).items() if isinstance(each, Path)
        }
        return replace(self, **paths)

    def failed(self, reason: str) -> Outcome:
        raise NotImplementedError


@dataclass(frozen=True)
class Job(Task[Result]):
    """To optimise a problem."""

    options: pipeline.Options
    variant: str = ""
    kept: ClassVar[float] = 0.4  # the example, the runner's copy or the baselines' CUDA graphs, but no draw or truth

    @property
    def group(self) -> object:
        return self.problem, self.options.frozen, self.variant

    def failed(self, reason: str) -> Result:
        return Result(self.problem, self.digest, self.options.frozen, failure=reason, variant=self.variant)


@dataclass(frozen=True)
class Check(Task[Sample]):
    """To check one solution."""

    options: Options
    solution: str
    file: Path

    def failed(self, reason: str) -> Sample:
        return Sample(self.problem, self.solution, self.digest, "error", reason)


@dataclass(frozen=True)
class Answer(Generic[Outcome]):
    result: Outcome
    crowded: bool = False  # it may go better with the device to itself
    spent: bool = False  # the worker is not fit for another problem
    is_lost: bool = False  # the worker was killed from outside, or its node is gone
