"""The candidates for one problem, before the judge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from burnish.core.problem import Candidate
from burnish.core.roofline import Ceilings
from burnish.core.verdict import Timing, Verdict
from burnish.judge import TOO_LITTLE_MEMORY, Trial, VaryingTrial
from burnish.search.calibrate import least_work
from burnish.search.history import History, Outcome
from burnish.search.policy import Policy

# At a first look, the least and the most. A card's own clock is steady enough for a few samples.
_SECONDS_A_PLAN = {"cpu": (0.03, 0.03), "cuda": (0.002, 0.01)}
_MAJOR = 0.25  # of the model's time: a problem with this share gets the most
_SECOND_LOOK = 3  # times as long
_CLOSE = 1.08  # of the best time in a round: these get a second look, and the rest are dropped
_TIE = 0.99  # of the leader's time: what a challenger must beat, lest noise pass for progress
_AT_THE_FLOOR = 1.03
_REJECTIONS_PAST_BUDGET = 2
_NOT_WORTH_THE_MEMORY = "Its kernels gain little, and would need more memory than eager does."


class Contest:
    def __init__(
        self, history: History, policy: Policy, count: int, open_trial: Callable[[], Trial | VaryingTrial]
    ) -> None:
        self.history, self.policy, self.count = history, policy, count
        self._open_trial = open_trial
        self._work = least_work(history.problem)
        self._fault = ""  # ends this run's work on the problem; it may pass, so it is not stored
        self._late_checks = 0
        self.needs_final = False

    @cached_property
    def _trial(self) -> Trial | VaryingTrial:
        return self._open_trial()

    @property
    def is_abandoned(self) -> bool:
        """The judge cannot decide on this problem, so no other candidate would fare better."""
        return bool(self._fault or self.history.verdicts("inconclusive"))

    @property
    def seconds(self) -> float:
        """What the problem costs the model at present."""
        return self.count * (self.history.seconds(self.history.leader) or 0.0)

    @property
    def flops(self) -> float:
        """Its arithmetic in the model, which is known before anything is timed."""
        return self.count * max(1, self._work.flops)

    def room(self, ceilings: Ceilings) -> float:
        """The most that the model could still gain here."""
        floor = self.count * ceilings.floor(self._work)
        is_unanswered = self.history.force and self.history.leader is self.history.reference
        if is_unanswered or self.seconds < 0.9 * floor:  # a floor that was broken through says nothing
            return self.seconds / 2
        return max(0.0, self.seconds - _AT_THE_FLOOR * floor)

    def race(self, challengers: Sequence[Candidate], share: float = 1.0) -> None:
        """Time them beside the leader: briefly, and then at length those that are too close to call.

        `share` is the problem's part of the model's time.
        """
        self.needs_final, seconds = True, self._seconds_a_plan(share)
        timed = self._time(self.history.leader, challengers, seconds, drops_losers=True)
        times = [self.history.seconds(candidate) or 0.0 for candidate in timed]
        close = [candidate for candidate, time in zip(timed, times, strict=True) if time <= _CLOSE * min(times)]
        if len(close) > 1:
            self._time(close[0], close[1:], _SECOND_LOOK * seconds)

    def final(self, share: float = 1.0) -> bool:
        """Time the best two beside the reference, if anything was tried since they last were. Returns whether it did.

        The best of many noisy rounds looks better than it is, and the reference may have had one unlucky round.
        """
        best = [attempt.candidate for attempt in sorted(self.history.standing(), key=self.history.rank)[:2]]
        is_due, self.needs_final = self.needs_final and not self.is_abandoned, False
        if not is_due or len(best) <= self.history.force:  # under `force`, one alone has no rival
            return False
        self._time(best[0], [*best[1:], self.history.reference], _SECOND_LOOK * self._seconds_a_plan(share))
        return True

    def _seconds_a_plan(self, share: float) -> float:
        least, most = _SECONDS_A_PLAN[self.history.problem.device.kind]
        return min(max(least, most * share / _MAJOR), most)

    def _time(
        self, anchor: Candidate, others: Sequence[Candidate], seconds: float, drops_losers: bool = False
    ) -> list[Candidate]:
        """One round. The anchor ties it to the earlier ones. Returns those that ran."""
        history, field = self.history, [anchor, *others]
        base, *results = self._trial.time([candidate.plan for candidate in field], seconds * len(field), drops_losers)
        if isinstance(base, Verdict):
            if anchor is history.reference or base.status == "inconclusive":
                self._fault = base.reason
                return []
            history.add_verdict(anchor, base)
            return self._time(history.leader, [other for other in others if other is not history.leader], seconds)
        if known := history.seconds(anchor):
            history.rescale(base.seconds / known)
        history.add_time(anchor, base.seconds)
        for candidate, result in zip(others, results, strict=True):
            if isinstance(result, Timing):
                is_tie = _TIE < result.seconds / base.seconds < 1
                history.add_time(candidate, base.seconds if is_tie else result.seconds)
            elif candidate is not history.reference:
                history.add_verdict(candidate, replace(result, status="rejected"))
        return [anchor, *(other for other, result in zip(others, results, strict=True) if isinstance(result, Timing))]

    def verify(self, is_late: bool) -> bool:
        """Give the full check to the candidate that would win, unless it has had it. Returns whether there was one.

        Past the budget, a fault that all candidates share must not have every one of them checked.
        """
        contenders = [] if self.is_abandoned else self.history.contenders()
        if self._late_checks > _REJECTIONS_PAST_BUDGET:
            defaults = {default.plan.key for default in self.policy.defaults()}
            contenders = [one for one in contenders if one.plan.key in defaults or self.history.verdict(one)]
        if not contenders or self.history.verdict(contenders[0]):
            return False
        self._check(contenders[0])
        self._late_checks += is_late
        return True

    def passes(self, candidate: Candidate) -> bool:
        """It gets the full check, unless it has had it."""
        if candidate is self.history.reference:
            return True
        return (self.history.verdict(candidate) or self._check(candidate)).passed

    def _check(self, candidate: Candidate) -> Verdict:
        verdict = self._trial.check(candidate.plan)
        if verdict.reason == TOO_LITTLE_MEMORY:
            self._fault = verdict.reason
        else:
            self.history.add_verdict(candidate, verdict)
        return verdict

    def outcome(self, leaner: Candidate | None = None) -> Outcome:
        """With that one in the winner's place, if it is given."""
        outcome = self.history.outcome()
        if leaner is self.history.reference:
            return replace(outcome, winner=None, seconds=outcome.reference_seconds, reason=_NOT_WORTH_THE_MEMORY)
        if leaner:
            return replace(outcome, winner=leaner, seconds=self.history.seconds(leaner))
        if self._fault and not outcome.winner:
            return replace(outcome, reason=self._fault)
        return outcome

    def default_seconds(self) -> float | None:
        """Of what a search with no budget would choose, if the check that a default has not had were to pass it."""
        history, keys = self.history, {default.plan.key for default in self.policy.defaults()}
        best = next((one for one in history.contenders() if one.plan.key in keys), history.reference)
        return history.seconds(best)

    @property
    def may_conclude(self) -> bool:
        return not self._fault
