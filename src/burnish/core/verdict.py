"""What the judge says of a candidate: whether it is right, and how long it takes."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Literal

Check = Literal[
    "build",  # it did not load or compile
    "exception",
    "crash",
    "time limit",
    "memory limit",
    "output limit",
    "form",  # type, dtype, shape, strides, aliasing
    "values",
    "inputs",  # it changed an input or a weight
    "weights",  # it did not follow new weights
    "globals",  # it changed a flag, or replaced a function
    "bounds",  # it touched memory outside its tensors
    "lifetime",  # a result did not outlive the next call
    "stream",
    "timed values",
    "clock",
    "sanitizer",
]


@dataclass(frozen=True)
class Mismatch:
    """The elements of one result that are out of budget."""

    result: str  # such as "output[1]"
    where: str  # completes "They lie ...": "in the last 5 columns", "in row 3", "everywhere"
    wrong: int
    total: int  # of the part that was compared, which for a very large result is a slice
    index: tuple[int, ...]  # of the worst
    got: float
    true: float


@dataclass(frozen=True)
class Finding:
    """Why a candidate was rejected, for a program to read."""

    check: Check
    draw: str = ""  # the inputs on which it failed
    likely: str = ""  # the kind of bug, as a phrase: a guess from the pattern, and no part of the verdict
    mismatch: Mismatch | None = None


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "rejected", "inconclusive"]
    reason: str = ""  # one sentence, unless passed
    error: float | None = None  # relative RMS error against float64 on the user's own inputs
    reference_error: float | None = None  # the same for eager PyTorch
    seed: int | None = None  # of the draw that failed
    finding: Finding | None = None
    # Whether it passed by matching a truth that was the same for every draw.
    is_constant: bool = field(default=False, compare=False, kw_only=True, metadata={"sparse": True})

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True)
class Timing:
    """Seconds a call. Timings that were taken together have one sample for each round, in the same order."""

    samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Speedup:
    """A ratio of times, with its 95% interval."""

    value: float
    low: float
    high: float
