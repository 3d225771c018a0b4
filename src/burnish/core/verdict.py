"""What the judge says of a candidate: whether it is right, and how long it takes."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "rejected", "inconclusive"]
    reason: str = ""  # one sentence, unless passed
    error: float | None = None  # relative RMS error against float64 on the user's own inputs
    reference_error: float | None = None  # the same for eager PyTorch
    seed: int | None = None  # of the draw that failed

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
