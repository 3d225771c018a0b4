"""The verdicts on someone's solutions to a suite, and the figures that follow from them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from burnish.core.assessment import Assessment
from burnish.core.verdict import Speedup
from burnish.report.suite import Run, joined_runs

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
MISSING = ""  # in place of the digest of a sample that the numbering of a run calls for, and that is not there
UNKNOWN = "unknown"

_TRIES = (1, 2, 5, 10, 20, 50, 100)
# A problem is of the first kind for which it has an ATen operator. With none of them, it is elementwise.
_KINDS = {
    "attention": r".*attention.*|transformer_encoder_layer_fwd",
    "recurrent": r".*(lstm|gru|rnn).*",
    "convolution": r".*convolution.*|conv(_transpose)?\dd",
    "matmul": r"(add|badd|addb|int_|scaled_|grouped_)?b?m[mv]|matmul|linear|einsum|v?dot|trilinear",
    "loss": r".*_loss(_forward|2d_forward)?|kl_div|.*cross_entropy.*",
    "normalisation": r".*(batch|layer|group|instance|rms)_norm.*|(log_|safe_)?softmax",
    "pooling": r".*pool.*",
    "scan or sort": r"(log)?cum.*|sort|topk|kthvalue|median",
    "reduction": r"(nan)?(sum|mean)|prod|(a|arg)?m(ax|in)|aminmax|(var|std)(_mean)?|logsumexp|.*norm|any|all",
    "indexing": r"index.*|gather|scatter.*|embedding.*|take",
}


@dataclass(frozen=True)
class Terms:
    """Samples belong together only when all of this is equal."""

    suite: str  # the folders' names
    solutions: str
    device: str
    versions: dict[str, str]
    against: str
    frozen: bool
    fixed_weights: bool
    timeout: float


@dataclass(frozen=True)
class Sample:
    """One solution to one problem."""

    problem: str
    solution: str  # the file's path inside its folder
    digest: str  # of both
    status: Literal["passed", "rejected", "inconclusive", "error", "missing"]
    reason: str = ""
    check: str = ""  # that rejected it
    seed: int | None = None
    speedups: dict[str, Speedup] = field(default_factory=dict)  # over each baseline
    best_pytorch: str = ""
    seconds: float | None = None
    has_own_kernels: bool = False
    own_share: float | None = None
    passes_allclose: bool | None = None
    operators: tuple[str, ...] = ()  # of the problem
    isolation: str = ""
    notes: tuple[str, ...] = ()
    wall_seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def beats(self, factor: float, *, eager: bool = False, own: bool = False) -> bool:
        """Whether it is right, and more than so many times as fast as best PyTorch."""
        speedup = self.speedups.get("eager" if eager else self.best_pytorch)
        return self.passed and (self.has_own_kernels or not own) and (speedup.value > factor if speedup else not factor)

    def assessed(self, assessment: Assessment) -> Sample:
        performance, activity = assessment.performance, assessment.activity
        return replace(
            self,
            status=assessment.status,
            reason=assessment.reason,
            check=assessment.finding.check if assessment.finding else "",
            seed=assessment.seed,
            speedups={rival.name: rival.speedup for rival in performance.rivals} if performance else {},
            best_pytorch=performance.best.name if performance and performance.rivals else "",
            seconds=performance.seconds if performance else None,
            has_own_kernels=activity is not None and any(kernel.is_own for kernel in activity.kernels),
            own_share=activity.own_share if activity else None,
            passes_allclose=assessment.passes_allclose,
            operators=assessment.operators,
            isolation=assessment.isolation.kind,
            notes=assessment.notes,
        )


@dataclass(frozen=True)
class Scoresheet:
    settings: Terms
    problems: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()
    results: tuple[Sample, ...] = ()
    entries: dict[str, dict[str, str]] = field(default_factory=dict)  # for each problem, its solutions' digests
    strays: tuple[str, ...] = ()  # files that match no problem

    def joined(self, newer: Scoresheet) -> Scoresheet:
        entries = self.entries | newer.entries
        results = {
            (each.problem, each.solution): each
            for each in self.results + newer.results
            if entries.get(each.problem, {}).get(each.solution) == each.digest
        }
        problems = tuple(dict.fromkeys(self.problems + newer.problems))
        runs, strays = joined_runs(self.runs, newer.runs), newer.strays if newer.entries else self.strays
        return Scoresheet(self.settings, problems, runs, tuple(results.values()), entries, strays)

    def of(self, problems: Sequence[str]) -> Scoresheet:
        results = tuple(result for result in self.results if result.problem in problems)
        entries = {name: each for name, each in self.entries.items() if name in problems}
        return replace(self, problems=tuple(problems), results=results, entries=entries)

    def rows(self) -> dict[str, list[Sample]]:
        """At least one sample for each problem. What is absent or has not been checked is there, as a failure."""
        found = {(each.problem, each.solution): each for each in self.results}

        def sample(problem: str, solution: str, digest: str) -> Sample:
            if digest == MISSING and problem in self.entries:
                return Sample(problem, solution, digest, "missing")
            return found.get((problem, solution)) or Sample(problem, solution, digest, "error", "It has not been run.")

        return {
            name: [sample(name, *entry) for entry in (self.entries.get(name) or {"": MISSING}).items()]
            for name in self.problems
        }


@dataclass(frozen=True)
class Fast:
    """Shares of the problems. A problem's part is the share of its samples that are right and fast enough."""

    over_best: float | None  # None when only eager was timed
    over_best_own: float | None  # counting only solutions that ran a kernel of their own
    over_eager: float
    over_eager_own: float


@dataclass(frozen=True)
class Tries:
    """The chance that one of k samples of a problem succeeds."""

    passes: float
    passes_allclose: float
    is_faster: float


@dataclass(frozen=True)
class Kind:
    problems: int
    passes: float
    passes_allclose: float
    is_faster: float


@dataclass(frozen=True)
class Marks:
    problems: int
    samples: dict[str, int]  # by status
    fast_p: dict[str, Fast]
    pass_at: dict[str, Tries]
    kinds: dict[str, Kind]
    rejections: dict[str, int]  # by check
    only_allclose_passes: tuple[tuple[str, str], ...]  # problems and solutions
    only_burnish_passes: tuple[tuple[str, str], ...]


def marks(sheet: Scoresheet) -> Marks:
    rows = list(sheet.rows().values())
    samples = [sample for row in rows for sample in row]
    most = max(map(len, rows), default=0)
    by_kind = {kind: [row for row in rows if kind_of(row) == kind] for kind in (*_KINDS, "elementwise", UNKNOWN)}
    return Marks(
        problems=len(rows),
        samples=dict(Counter(sample.status for sample in samples)),
        fast_p={f"{p:g}": _fast(rows, p, sheet.settings.against == "best") for p in THRESHOLDS if rows},
        pass_at={str(k): Tries(*_chances(rows, k)) for k in sorted({*_TRIES, most}) if 0 < k <= most},
        kinds={kind: Kind(len(members), *_chances(members, 1)) for kind, members in by_kind.items() if members},
        rejections=dict(Counter(each.check or UNKNOWN for each in samples if each.status == "rejected").most_common()),
        only_allclose_passes=_names(samples, lambda each: each.status == "rejected" and each.passes_allclose is True),
        only_burnish_passes=_names(samples, lambda each: each.passed and each.passes_allclose is False),
    )


def pass_at(k: int, samples: int, successes: int) -> float:
    """Unbiased: the chance that k of the samples, drawn without replacement, hold a success. Too few are all drawn."""
    k = min(k, samples)
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def kind_of(samples: Sequence[Sample]) -> str:
    names = {re.sub(r"^aten(\.|::)|\..*", "", name).strip("_") for each in samples for name in each.operators}
    kinds = (kind for kind, pattern in _KINDS.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(kinds, "elementwise" if names else UNKNOWN)


def _chance(rows: Sequence[Sequence[Sample]], k: int, succeeds: Callable[[Sample], object]) -> float:
    return fmean(pass_at(k, len(row), sum(bool(succeeds(sample)) for sample in row)) for row in rows)


def _chances(rows: Sequence[Sequence[Sample]], k: int) -> tuple[float, float, float]:
    return (
        _chance(rows, k, lambda each: each.passed),
        _chance(rows, k, lambda each: each.passes_allclose),
        _chance(rows, k, lambda each: each.beats(1)),
    )


def _fast(rows: Sequence[Sequence[Sample]], factor: float, has_best: bool) -> Fast:
    def share(eager: bool, own: bool) -> float:
        return _chance(rows, 1, lambda each: each.beats(factor, eager=eager, own=own))

    best, best_own = (share(False, False), share(False, True)) if has_best else (None, None)
    return Fast(best, best_own, share(True, False), share(True, True))


def _names(samples: Sequence[Sample], is_chosen: Callable[[Sample], bool]) -> tuple[tuple[str, str], ...]:
    return tuple((each.problem, each.solution) for each in samples if is_chosen(each))
