"""The search: waves of candidates, built on all cores and timed one at a time, and then the winners' checks."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch

from burnish import runtime
from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.problem import Candidate, Problem, Proposer
from burnish.core.report import Listener, Progress
from burnish.core.verdict import Verdict
from burnish.judge import Elsewhere, Judge, Trial, VaryingTrial, hold, meter, released
from burnish.runtime.occupancy import Room
from burnish.search import account
from burnish.search.calibrate import ceilings
from burnish.search.contest import Contest
from burnish.search.history import History, Outcome
from burnish.search.keys import search_key
from burnish.search.policy import LARGEST_ROUND, HillClimb, Policy
from burnish.search.store import Store
from burnish.search.thrift import leaner

_LEAST_WAVE = 4
_NEGLIGIBLE = 0.005  # of the time of all problems together
_HEAVY = 0.05  # of the arithmetic of all problems together

Wave = dict[Contest, list[Candidate]]
Builds = dict[Contest, list[Future[Verdict | None]]]


@dataclass(frozen=True)
class Task:
    problem: Problem
    inputs: tuple[torch.Tensor, ...]  # real values for all of the reference's inputs
    count: int = 1  # how often the problem occurs in the model
    scope: str = ""  # searches in different scopes know nothing of each other's candidates
    # Where sizes vary, `inputs` are for the typical ones.
    bucket: str = ""
    share: float = 1.0  # of the budget, in proportion, for all the tasks of its bucket
    elsewhere: Elsewhere = ()
    rooms: frozenset[Room] = frozenset()  # the memory that its answer should keep within, at each of its places


def search(
    tasks: Sequence[Task],
    proposers: Sequence[Proposer],
    judge: Judge,
    store: Store,
    budget: float,
    force: bool = False,
    listener: Listener | None = None,
    policy: type[Policy] = HillClimb,
    rates_defaults: bool = False,
) -> dict[str, Outcome]:
    """The best checked answer to each problem, by its key. All of them must be for the judge's device.

    The defaults are tried, and the winners checked, even when the budget's seconds have run out. Waiting for a card
    that another process holds does not count against those.
    """
    if not tasks:
        return {}
    device = tasks[0].problem.device
    if fault := runtime.missing_toolchain(device):
        return {task.problem.key: Outcome(None, reason=fault) for task in tasks}

    with hold(device), ExitStack() as trials, _builders() as builders:

        def open_trial(task: Task) -> Trial | VaryingTrial:
            if task.problem.reference.symbols:
                return trials.enter_context(VaryingTrial(judge, task.problem, task.inputs, task.elsewhere))
            return trials.enter_context(judge.trial(task.problem, task.inputs))

        contests: dict[str, Contest] = {}
        for task in tasks:
            if task.problem.key not in contests:
                history = History(task.problem, store, force, task.scope)
                contests[task.problem.key] = Contest(history, policy(history, proposers), 0, partial(open_trial, task))
            contests[task.problem.key].count += task.count

        keys = {contest: search_key(contest.history.key, force, policy, proposers) for contest in contests.values()}
        pending = [contest for contest, key in keys.items() if not store.has_concluded(key, budget)]
        first_tasks = {contests[task.problem.key]: task for task in reversed(tasks)}
        _Search(first_tasks, pending, device, judge, store, builders, budget, listener).run()
        for contest in pending:
            if contest.may_conclude:
                store.conclude(keys[contest], budget)
        lean = {} if force else leaner({contest: task.rooms for contest, task in first_tasks.items()})
    outcomes = {key: contest.outcome(lean.get(contest)) for key, contest in contests.items()}
    for key, contest in contests.items():
        tried = account.of_history(contest.history, contest.count, first_tasks[contest].bucket, outcomes[key].winner)
        outcomes[key] = replace(outcomes[key], search=tried)
    if not rates_defaults:  # which a search that had concluded would have to compile again
        return outcomes
    return {key: replace(outcomes[key], default_seconds=each.default_seconds()) for key, each in contests.items()}


@contextmanager
def _builders() -> Iterator[ThreadPoolExecutor]:
    """Each thread waits on a compiler's process. Ctrl-C does not wait for them."""
    threads = ThreadPoolExecutor(runtime.cores(), "burnish-build")
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


@dataclass
class _Search:
    contests: dict[Contest, Task]
    pending: list[Contest]  # those that no earlier run concluded
    device: Device
    judge: Judge
    store: Store
    builders: ThreadPoolExecutor
    budget: float
    listener: Listener | None

    def __post_init__(self) -> None:
        # A store may come without its kernels, which would then be built one by one as they first run.
        leaders = [one for contest in self.contests for one in contest.history.contenders()[:1]]
        self._await(list(map(self._build, leaders)), is_optional=False)
        self._deadline = time.monotonic() - meter.waited + self.budget

    def run(self) -> None:
        self._open(self.pending)
        while self._explore() or self._final() or self._verify() or self._reopen():
            pass

    def _final(self) -> bool:
        due = [contest for contest in self.pending if contest.needs_final]
        shares = self._shares(lambda contest: contest.seconds) if due else {}
        return sum(contest.final(shares[contest]) for contest in due) > 0

    def _reopen(self) -> bool:
        """The offer that has taken a rejected default's place. It may be far quicker than whatever else has passed."""
        upset = [contest for contest in self.pending if contest.history.verdicts("rejected")]
        before = sum(len(contest.history.attempts) for contest in upset)
        if upset:
            self._open(upset)
        return sum(len(contest.history.attempts) for contest in upset) > before

    def _open(self, contests: list[Contest]) -> None:
        with released(self.device):
            builds = self._start(wave := self._opening(contests))
        self._try(wave, builds, is_optional=False)

    @property
    def _seconds_left(self) -> float:
        return max(0.0, self._deadline + meter.waited - time.monotonic())

    def _opening(self, contests: list[Contest]) -> Wave:
        """The defaults. Other starting points come along on the cores that those leave idle.

        The budget may end with this wave, so a heavy problem also gets a start that leaves some of its work to
        PyTorch's libraries. It compiles quickly, and is often the one to beat.
        """
        wave = {contest: list(contest.policy.defaults()) for contest in contests if not contest.is_abandoned}
        wave = {contest: [one for one in wave[contest] if one not in contest.history] for contest in wave}
        wave = {contest: candidates for contest, candidates in wave.items() if candidates}
        if wave and self._seconds_left:
            spare = (runtime.cores() - sum(map(len, wave.values()))) // len(wave)
            shares = self._shares(lambda contest: contest.flops)
            for contest, candidates in wave.items():
                size = min(len(candidates) + spare, LARGEST_ROUND)
                candidates += _distinct([*candidates, *contest.policy.suggest()])[len(candidates) : max(size, 0)]
                if shares[contest] >= _HEAVY and not contest.history.force:
                    aided = filter(contest.history.calls_pytorch, [*candidates, *contest.policy.suggest()])
                    wave[contest] = _distinct([*candidates, *islice(aided, 1)])
        return wave

    def _explore(self) -> bool:
        """Try one more wave, if there is time and something to gain. Returns whether it did."""
        open_contests = [contest for contest in self.pending if not contest.is_abandoned]
        if not open_contests or not self._seconds_left:
            return False
        limits = ceilings(self.device, self.store)
        weights = self._weights()
        least = _NEGLIGIBLE * sum(weights[contest] * contest.seconds for contest in self.contests)
        rooms = {contest: weights[contest] * contest.room(limits) for contest in open_contests}
        # One whose defaults did not even build has no time yet, and may have any room.
        rooms = {
            contest: room or least or 1.0 for contest, room in rooms.items() if room > least or not contest.seconds
        }
        with released(self.device):
            offers = {contest: _distinct(contest.policy.suggest())[:LARGEST_ROUND] for contest in rooms}
            builds = self._start(wave := _apportion(offers, rooms, max(_LEAST_WAVE, runtime.cores())))
        self._try(wave, builds, is_optional=True)
        return bool(wave)

    def _weights(self) -> dict[Contest, float]:
        """What a second saved is worth in each. A bucket of small sizes has few seconds, and counts no less."""
        totals = self._by_bucket({contest: contest.seconds for contest in self.contests})
        return {contest: task.share / (totals[task.bucket] or 1.0) for contest, task in self.contests.items()}

    def _shares(self, cost: Callable[[Contest], float]) -> dict[Contest, float]:
        """Of each in its bucket's cost. Equal ones while that is nothing."""
        costs = {contest: cost(contest) or sys.float_info.min for contest in self.contests}
        totals = self._by_bucket(costs)
        return {contest: costs[contest] / totals[task.bucket] for contest, task in self.contests.items()}

    def _by_bucket(self, costs: dict[Contest, float]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for contest, task in self.contests.items():
            totals[task.bucket] += costs[contest]
        return totals

    def _verify(self) -> bool:
        """One check for each that needs it. A check claims as much of the card as it needs."""
        has_checked = False
        with released(self.device):
            for number, contest in enumerate(self.pending, 1):
                if contest.verify(is_late=not self._seconds_left):
                    self._tell(f"checked the best of region {number} of {len(self.pending)}")
                    has_checked = True
        return has_checked

    def _start(self, wave: Wave) -> Builds:
        """Before the card is asked for again, so that the compilers work while others hold it."""
        return {contest: [self._build(candidate) for candidate in wave[contest]] for contest in wave}

    def _try(self, wave: Wave, builds: Builds, is_optional: bool) -> None:
        every = [build for futures in builds.values() for build in futures]
        if every:
            self._tell(f"compiling {len(every)} candidates")
        shares = self._shares(lambda contest: contest.seconds)
        for contest, futures in builds.items():
            # On a CPU the compilers would compete with what is being timed.
            self._await(every if self.device.kind == "cpu" else futures, is_optional)
            built = []
            for candidate, build in zip(wave[contest], futures, strict=True):
                if build.cancelled():
                    continue
                if failure := build.result():
                    contest.history.add_verdict(candidate, failure)
                else:
                    built.append(candidate)
            if built:
                contest.race(built, shares[contest])
            self._tell(f"tried {sum(len(one.history.attempts) for one in self.contests)} candidates")

    def _build(self, candidate: Candidate) -> Future[Verdict | None]:
        def build() -> Verdict | None:
            try:
                self.judge.build(candidate.plan)
            except BuildError as error:
                return Verdict("rejected", str(error))
            return None

        return self.builders.submit(build)

    def _await(self, builds: Sequence[Future[Verdict | None]], is_optional: bool) -> None:
        if all(build.done() for build in builds):
            return
        with released(self.device):
            if is_optional:
                wait(builds, min(self._seconds_left, 3600))
                builds = [build for build in builds if not build.cancel()]
            wait(builds)

    def _tell(self, detail: str) -> None:
        if self.listener:
            spent = 1 - self._seconds_left / self.budget if 0 < self.budget < float("inf") else None
            # A listener may keep its news, which must not keep the tasks' tensors.
            known = [(contest.history, contest.count, task.bucket) for contest, task in self.contests.items()]
            self.listener(Progress("search", detail, spent, partial(account.so_far, known)))


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    found: dict[str, Candidate] = {}
    for candidate in candidates:
        found.setdefault(candidate.plan.key, candidate)
    return list(found.values())


def _apportion(offers: Wave, rooms: dict[Contest, float], seats: int) -> Wave:
    """Each seat goes to the most room for each candidate tried, so that in time tries are in proportion to room."""
    claims = [
        (rooms[contest] / (len(contest.history.attempts) + place), contest)
        for contest, candidates in offers.items()
        for place in range(1, len(candidates) + 1)
    ]
    won = Counter(contest for _, contest in sorted(claims, key=lambda claim: -claim[0])[:seats])
    return {contest: offers[contest][:count] for contest, count in won.items()}
