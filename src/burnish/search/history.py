"""All that was ever tried for one problem, and what follows from it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from burnish.core.plan import Call, Plan, digest, op_names
from burnish.core.problem import Candidate, Problem
from burnish.core.report import SearchReport
from burnish.core.verdict import Verdict
from burnish.runtime import hoist, toolchain
from burnish.search.keys import versions
from burnish.search.store import Attempt, Store


@dataclass(frozen=True)
class Outcome:
    winner: Candidate | None  # None: the reference stays
    seconds: float | None = None  # of the winner, or of the reference when that stays
    reference_seconds: float | None = None
    tried: int = 0  # candidates, in this run or an earlier one
    rejections: tuple[str, ...] = ()
    reason: str = ""  # why the reference stays
    default_seconds: float | None = None  # of the default schedule, or of the reference if that is quicker
    search: SearchReport | None = field(default=None, compare=False)

    @property
    def verdict(self) -> Verdict | None:
        """On the winner."""
        search = self.search
        return search.candidates[search.winner].verdict if search and search.winner is not None else None


class History:
    """Read from the store when made, and written through to it.

    Times are on one scale, that of the latest round. Each round times one known plan again, and all earlier times are
    scaled as that one's was, so that a machine's changing speed cannot decide between two candidates.
    """

    def __init__(self, problem: Problem, store: Store, force: bool, scope: str = "") -> None:
        self.problem, self.force, self._store = problem, force or _builds_at_each_size(problem.reference), store
        names = problem.reference.inputs + problem.reference.outputs
        self.key = digest(problem.key, names, toolchain(problem.device), versions(), scope)
        store.add_problem(self.key, problem)
        self._attempts = {attempt.candidate.plan.key: attempt for attempt in store.attempts(self.key)}
        self.reference = Candidate(problem.reference, "pytorch")

    @property
    def moments(self) -> dict[str, float]:
        """By key, when each was first tried, if that was in this run."""
        return self._store.moments(self.key)

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate.plan.key in self._attempts

    def seconds(self, candidate: Candidate) -> float | None:
        return self._attempt(candidate).seconds

    def verdict(self, candidate: Candidate) -> Verdict | None:
        return self._attempt(candidate).verdict

    def add_time(self, candidate: Candidate, seconds: float) -> None:
        self._add(replace(self._attempt(candidate), seconds=seconds))

    def rescale(self, factor: float) -> None:
        times = {key: attempt.seconds * factor for key, attempt in self._attempts.items() if attempt.seconds}
        self._store.set_times(self.key, times)
        self._attempts |= {key: replace(self._attempts[key], seconds=seconds) for key, seconds in times.items()}

    def add_verdict(self, candidate: Candidate, verdict: Verdict) -> None:
        self._add(replace(self._attempt(candidate), verdict=verdict))

    @property
    def attempts(self) -> list[Attempt]:
        """Oldest first, without the reference."""
        return [attempt for key, attempt in self._attempts.items() if key != self.problem.reference.key]

    def admits(self, candidate: Candidate) -> bool:
        return bool(candidate.plan.kernels) or not self.force

    def rank(self, attempt: Attempt) -> tuple[bool, float]:
        """Lower is better. Under `force`, kernels alone come before any plan that leaves some work to PyTorch."""
        return self.force and self.calls_pytorch(attempt.candidate), attempt.seconds or 0.0

    def calls_pytorch(self, candidate: Candidate) -> bool:
        """At each call: work on frozen weights does not count."""
        plan = candidate.plan
        return calls_pytorch(plan) and (not self.problem.frozen or calls_pytorch(hoist(plan)[1]))

    def standing(self) -> list[Attempt]:
        """The candidates that ran and that nothing speaks against, oldest first."""
        ran = [attempt for attempt in self.attempts if attempt.seconds is not None and self.admits(attempt.candidate)]
        return [attempt for attempt in ran if attempt.verdict is None or attempt.verdict.passed]

    def contenders(self) -> list[Candidate]:
        """Those that would take the reference's place, best first."""
        bar = self.seconds(self.reference) or 0.0
        ranked = sorted(self.standing(), key=self.rank)
        return [attempt.candidate for attempt in ranked if self.force or (attempt.seconds or 0.0) < bar]

    @property
    def leader(self) -> Candidate:
        return next(iter(self.contenders()), self.reference)

    def verdicts(self, status: str) -> list[Verdict]:
        return [attempt.verdict for attempt in self.attempts if attempt.verdict and attempt.verdict.status == status]

    def outcome(self) -> Outcome:
        winner = next((candidate for candidate in self.contenders() if self.verdict(candidate)), None)
        rejections = tuple(dict.fromkeys(verdict.reason for verdict in self.verdicts("rejected")))
        seconds, reference_seconds = self.seconds(winner or self.reference), self.seconds(self.reference)
        return Outcome(
            winner, seconds, reference_seconds, len(self.attempts), rejections, "" if winner else self._why()
        )

    def _why(self) -> str:
        if doubts := self.verdicts("inconclusive"):
            return f"The check was inconclusive: {doubts[0].reason}"
        if not self.attempts:
            return "No kernel was proposed."
        if self.standing() and not self.contenders():
            return "PyTorch is faster." if not self.verdicts("rejected") else "PyTorch is faster than what passed."
        return "No candidate passed."

    def _attempt(self, candidate: Candidate) -> Attempt:
        return self._attempts.get(candidate.plan.key) or Attempt(candidate)

    def _add(self, attempt: Attempt) -> None:
        self._store.add_attempt(self.key, attempt)
        self._attempts[attempt.candidate.plan.key] = attempt


def _builds_at_each_size(plan: Plan) -> bool:
    """cuDNN's attention takes some 50 ms to build a kernel at each new size, which no warm timing shows."""
    return bool(plan.symbols) and "_scaled_dot_product_cudnn_attention" in op_names(plan)


def calls_pytorch(plan: Plan) -> bool:
    return any(isinstance(step, Call) and not step.is_view for step in plan.steps)
