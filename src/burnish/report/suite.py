"""The results of a benchmark suite, and the figures that follow from them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from burnish.core.report import Floor
from burnish.core.verdict import Speedup

CAP = 10.0
THRESHOLDS = (1.0, 1.5, 2.0, 4.0)
CLEARLY_FASTER = 1.05
ODD, MAX_AUTOTUNE = "odd sizes", "max-autotune"
_NOT_RUN = "It has not been run."


@dataclass(frozen=True)
class Settings:
    """Results belong together only when all of this is equal."""

    suite: str  # the folder's name
    device: str  # the card's or processor's name
    versions: dict[str, str]
    budget: float
    frozen: bool
    force: bool
    max_autotune: bool
    precision: str = "match"
    rewrites: bool = True
    train: bool = False  # each call is a forward and a backward pass


@dataclass(frozen=True)
class Result:
    problem: str  # the file's path inside the folder, without ".py"
    digest: str  # of the file
    frozen: bool
    failure: str = ""
    depends_on_input: bool = True
    times: dict[str, float] = field(default_factory=dict)  # seconds a call, by contender
    best_pytorch: str = ""
    winner: str = ""
    speedup: Speedup | None = None  # of Burnish's own plan over best PyTorch, whoever won
    tf32_seconds: float | None = None  # eager PyTorch with TF32 on
    error: float | None = None  # against float64
    reference_error: float | None = None
    kernels: int = 0
    kernel_share: float = 0.0
    search_seconds: float = 0.0
    wall_seconds: float = 0.0  # waiting for the device included
    notes: tuple[str, ...] = ()
    variant: str = ""  # ODD or MAX_AUTOTUNE, for a second run of a problem in a sample
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # those that ODD changed: before and after
    without_rewrites: float | None = None  # speed-ups, counted as `figure` is
    with_defaults: float | None = None
    floor: Floor | None = None
    card_seconds: dict[str, float] = field(default_factory=dict)  # for which each stage kept other problems waiting
    peak_bytes: dict[str, int] = field(default_factory=dict)  # of a call, for eager and for Burnish's own plan

    @property
    def key(self) -> tuple[str, bool, str]:
        return self.problem, self.frozen, self.variant

    @property
    def over_floor(self) -> float | None:
        return self.seconds / self.floor.seconds if self.floor and self.floor.seconds and not self.failure else None

    @property
    def copy_share(self) -> float | None:
        """Of a copy's bandwidth, were it to move no more than it must."""
        return self.floor.bytes / self.seconds / self.floor.bandwidth if self.floor and not self.failure else None

    @property
    def seconds(self) -> float:
        """A call of what the user got. When PyTorch won, that is its best time."""
        return self.times["burnish" if self.winner == "burnish" else self.best_pytorch]

    def over(self, baseline: str) -> float:
        return 1.0 if self.failure else self.times[baseline] / self.seconds

    @property
    def figure(self) -> float:
        return self.over(self.best_pytorch)


@dataclass(frozen=True)
class Run:
    command: str
    started: str  # ISO 8601
    seconds: float = 0.0


def joined_runs(older: Sequence[Run], newer: Sequence[Run]) -> tuple[Run, ...]:
    return tuple({(run.started, run.command): run for run in (*older, *newer)}.values())


@dataclass(frozen=True)
class Suite:
    settings: Settings
    problems: tuple[str, ...] = ()  # all that were asked for, with a result or not
    runs: tuple[Run, ...] = ()
    results: tuple[Result, ...] = ()

    def joined(self, newer: Suite) -> Suite:
        results = {result.key: result for result in self.results + newer.results}
        problems = dict.fromkeys(self.problems + newer.problems)
        return Suite(self.settings, tuple(problems), joined_runs(self.runs, newer.runs), tuple(results.values()))

    def of(self, problems: Sequence[str]) -> Suite:
        results = tuple(result for result in self.results if result.problem in problems)
        return replace(self, problems=tuple(problems), results=results)

    def rows(self) -> list[Result]:
        """One result for each problem, in the suite's own mode."""
        frozen = self.settings.frozen
        found = {result.problem: result for result in self.results if result.frozen == frozen and not result.variant}
        return [found.get(name) or Result(name, "", frozen, failure=_NOT_RUN) for name in self.problems]


@dataclass(frozen=True)
class Rerun:
    """A sample of the problems, run a second time in another way."""

    count: int
    mean: float
    usual: float  # of the same problems

    @property
    def gain_kept(self) -> float | None:
        return (self.mean - 1) / (self.usual - 1) if self.usual > 1 else None


@dataclass(frozen=True)
class Scores:
    """Means are geometric, and None when they are over no problem."""

    counted: int
    mean: float | None  # over best PyTorch
    capped: float | None
    over_eager: float | None
    lowest: float | None
    fast_p: dict[str, float]  # the share of problems that are right and more than p times as fast as best PyTorch
    tf32_count: int
    over_tf32: float | None
    live_count: int
    live: float | None
    live_sample_frozen: float | None  # the same problems, frozen
    failed: tuple[str, ...]
    independent: tuple[str, ...]  # of their input, and so outside every mean
    clearly_faster: int = 0
    without_rewrites: float | None = None  # these two are None unless they are known for every problem
    with_defaults: float | None = None
    odd_sizes: Rerun | None = None
    max_autotune: Rerun | None = None
    not_run: int = 0
    so_far: float | None = None  # the mean without those
    over_floor: dict[str, float] = field(default_factory=dict)  # the furthest first


def score(suite: Suite) -> Scores:
    rows = suite.rows()
    counted = {row.problem: row for row in rows if row.depends_on_input}
    figures = [row.figure for row in counted.values()]
    tf32 = [row.tf32_seconds / row.seconds for row in counted.values() if row.tf32_seconds and not row.failure]
    live = [each for each in suite.results if suite.settings.frozen and not each.frozen and each.problem in counted]
    run = [row for row in counted.values() if row.failure != _NOT_RUN]
    over_floor = {row.problem: row.over_floor for row in run if row.over_floor}
    return Scores(
        counted=len(figures),
        mean=_mean(figures),
        capped=_mean(min(figure, CAP) for figure in figures),
        over_eager=_mean(row.over("eager") for row in counted.values()),
        lowest=min(figures, default=None),
        fast_p={f"{p:g}": statistics.fmean(figure > p for figure in figures) for p in THRESHOLDS if figures},
        tf32_count=len(tf32),
        over_tf32=_mean(tf32),
        live_count=len(live),
        live=_mean(each.figure for each in live),
        live_sample_frozen=_mean(counted[each.problem].figure for each in live),
        failed=tuple(row.problem for row in rows if row.failure),
        independent=tuple(row.problem for row in rows if not row.depends_on_input),
        clearly_faster=sum(figure > CLEARLY_FASTER for figure in figures),
        without_rewrites=_mean_of_all([1.0 if row.failure else row.without_rewrites for row in run]),
        with_defaults=_mean_of_all([1.0 if row.failure else row.with_defaults for row in run]),
        odd_sizes=_rerun(suite, ODD, run),
        max_autotune=_rerun(suite, MAX_AUTOTUNE, run),
        not_run=len(counted) - len(run),
        so_far=_mean(row.figure for row in run),
        over_floor=dict(sorted(over_floor.items(), key=lambda entry: -entry[1])),
    )


def _rerun(suite: Suite, variant: str, rows: Sequence[Result]) -> Rerun | None:
    usual = {row.problem: row.figure for row in rows}
    sample = [each for each in suite.results if each.variant == variant and each.problem in usual]
    means = _mean(each.figure for each in sample), _mean(usual[each.problem] for each in sample)
    return Rerun(len(sample), means[0], means[1]) if means[0] and means[1] else None


def _mean_of_all(ratios: Sequence[float | None]) -> float | None:
    return None if None in ratios else _mean(filter(None, ratios))


def _mean(ratios: Iterable[float]) -> float | None:
    values = list(ratios)
    return statistics.geometric_mean(values) if values else None
