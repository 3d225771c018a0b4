"""One solution against one instance: the hearing, the heats, and what ran."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

from burnish.checker.instance import Instance
from burnish.checker.options import Options
from burnish.checker.solution import LiveSolution, Solution, excused
from burnish.core.assessment import Activity, Assessment, Performance, Rival
from burnish.core.errors import is_out_of_memory
from burnish.core.verdict import Timing, Verdict
from burnish.judge import TOO_LITTLE_MEMORY
from burnish.judge.examination import EXAMPLE
from burnish.judge.fault import Fault
from burnish.judge.reference import weights_of
from burnish.judge.solutions import (
    Conditions,
    Decided,
    Hearing,
    Heats,
    Host,
    Resident,
    Stage,
    heats,
    rejection,
    weights,
)
from burnish.judge.solutions.step import TrainingStep
from burnish.pipeline.race import EAGER
from burnish.search import Store, ceilings

Quiet = Callable[[], AbstractContextManager[Any]]  # keeps the checker's other processes still

_BEYOND_BANDWIDTH = 2.0  # times the measured one, which a noisy machine may have put too low


class Sitting:
    def __init__(
        self, instance: Instance, solution: Solution, options: Options, conditions: Conditions, quiet: Quiet
    ) -> None:
        self._instance, self._solution, self._options = instance, solution, options
        self._conditions, self._quiet, self._device = conditions, quiet, instance.example.device
        self._found = Assessment("passed", mode="train" if instance.is_training else "eval")
        self._notes: list[str] = []

    def run(self, with_activity: bool) -> Assessment:
        with self._instance.example.borrowed():
            try:
                self._found = replace(self._found, operators=self._instance.operators)
                verdict = self._judge(with_activity)
            except Decided as decided:
                verdict = decided.verdict
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                verdict = Verdict("inconclusive", TOO_LITTLE_MEMORY)
        return with_verdict(replace(self._found, notes=tuple(self._notes)), excused(verdict, self._device))

    def _judge(self, with_activity: bool) -> Verdict:
        assert self._options.seed is not None
        instance = self._instance
        holdings = self._solution.built(instance.construction)
        match = weights.match(weights_of(instance.example.model), holdings)
        self._found = replace(self._found, weights=match.account)
        if match.account.unmatched:
            names = _listed(match.account.unmatched)
            self._notes.append(f"No weight of the solution matches {names}, so it was given no other values of them.")
        step = self._step(match, may_share=isinstance(self._solution, LiveSolution) and not holdings.weights)
        with self._staged(match, step) as stage:
            hearing = Hearing(stage, self._solution.entrant, self._options.seed)
            try:
                hearing.try_example()
                self._require_state(stage.unseen_state(), match)
                verdict = hearing.try_draws()
                self._measure(hearing, with_activity)
                return verdict
            except Decided as decided:
                return _in_view_of_weights(decided.verdict, match)
            finally:
                self._notes += hearing.notes
                self._add_compile_seconds(hearing.first_call_seconds)

    def _step(self, match: weights.Match, may_share: bool) -> TrainingStep | None:
        """With `may_share`, the solution holds no weights that can be seen, and may use the reference's own."""
        if not (rehearsal := self._instance.rehearsal):
            return None
        step = rehearsal.step_for(match.names)
        if (hidden := [name for name in match.account.unmatched if name in step.weights]) and not may_share:
            reason = f"It holds {_listed(hidden)} in no form that is known, so there are no gradients to compare."
            raise Decided(Verdict("inconclusive", f"{reason} Hold them under the reference's names."))
        sources = _listed([*step.inputs, *step.weights])
        self._notes.append(f"Each call is a forward and a backward pass, with the gradients of {sources}.")
        return step

    @contextmanager
    def _staged(self, match: weights.Match, step: TrainingStep | None) -> Iterator[Stage]:
        example, options = self._instance.example, self._options
        redrawn = () if options.fixed_weights else [*match.names, *match.dropped, *match.doubtful]
        reference = self._instance.reference(step, redrawn)
        conditions = replace(self._conditions, frozen=options.frozen, has_state=example.is_stateful, step=step)
        try:
            yield Stage(reference, match.names, conditions, self._device, options.limits)
        finally:
            reference.restore()

    def _require_state(self, unseen: Sequence[str], match: weights.Match) -> None:
        if dropped := [name for name in unseen if name in match.dropped]:
            raise Decided(rejection("values", f"Eager updates {_listed(dropped)}, and it keeps nothing of the kind."))
        if unseen:
            self._notes.append(f"Eager updates {_listed(unseen)}. Whether it does so too could not be seen.")

    def _measure(self, hearing: Hearing, with_activity: bool) -> None:
        stage, contest = hearing.stage, Heats(hearing)
        eager = Resident(self._instance.example.model, self._device)
        if obstacle := contest.enter(EAGER, eager, is_proven=True):
            raise Decided(Verdict("inconclusive", f"Eager PyTorch cannot be timed. {obstacle}"))
        if self._options.against == "best":
            self._enter_compiled(contest)
        with self._quiet():
            ours, theirs = contest.run()
        performance = self._performance(ours, theirs, contest.was_corrected)
        if with_activity:
            with suppress(Fault), stage.as_reference():
                performance = replace(performance, eager_peak_bytes=stage.ask(eager, Host.peak_bytes))
            self._found = replace(self._found, activity=self._activity(stage))
        self._found = replace(self._found, performance=performance)

    def _enter_compiled(self, contest: Heats) -> None:
        unfit, start = self._instance.unfit, time.perf_counter()
        for name, compiled in self._instance.compiled(self._options.frozen).items():
            if not unfit.get(name):
                unfit[name] = contest.enter(name, Resident(compiled, self._device), is_proven=name in unfit)
            if unfit[name]:
                self._notes.append(f"{name} is no rival. {unfit[name]}")
        self._add_compile_seconds(time.perf_counter() - start)

    def _performance(self, ours: Timing, theirs: dict[str, Timing], was_corrected: bool) -> Performance:
        with Store() as store:
            best = ceilings(self._device, store)
        work, cache = self._instance.work, self._device.cache_bytes
        least = (min(work.bytes, self._instance.result_bytes) - cache) / (_BEYOND_BANDWIDTH * best.bandwidth)
        if ours.seconds < least:
            reason = f"Its time, {ours.seconds:.3g} s, is too short to write its results to memory. Check it again."
            raise Decided(Verdict("inconclusive", reason))
        floor = best.floor(work)
        if ours.seconds * _BEYOND_BANDWIDTH < floor and work.bytes > cache and not was_corrected:
            self._notes.append(
                "It beats the roofline of the reference's work, and its timed calls were right: it must do less work."
            )
        kind = self._device.kind
        rivals = [Rival(name, each.seconds, heats.speedup(each, ours, kind)) for name, each in theirs.items()]
        return Performance(ours.seconds, tuple(rivals), floor, floor / ours.seconds)

    def _activity(self, stage: Stage) -> Activity | None:
        try:
            activity = stage.ask(self._solution.entrant, Host.watch, may_compile=True)
        except Fault as fault:
            self._notes.append(f"What it launches is not known: under the profiler, it {fault.account}.")
            return None
        if activity.kernels and not any(kernel.is_own for kernel in activity.kernels):
            self._notes.append("No kernel of its own ran: PyTorch does all the work.")
        return activity

    def _add_compile_seconds(self, seconds: float) -> None:
        self._found = replace(self._found, compile_seconds=self._found.compile_seconds + seconds)


def _in_view_of_weights(verdict: Verdict, match: weights.Match) -> Verdict:
    """A solution cannot be given values for weights that it holds in another form. That is no fault of its code."""
    finding = verdict.finding
    if finding and finding.draw == EXAMPLE and finding.check == "values" and match.account.unmatched:
        likely = f"other weights than the reference's: hold {_listed(match.account.unmatched)} under those names"
        return replace(verdict, finding=replace(finding, likely=likely))
    if not (match.doubtful and finding and finding.check == "weights"):
        return verdict
    return Verdict(
        "inconclusive",
        f"It is right while {_listed(match.doubtful)} have their default values, which hide most faults, and no others "
        "can be given to it. Hold them under the reference's names, or check it with fixed weights.",
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def with_verdict(assessment: Assessment, verdict: Verdict) -> Assessment:
    return replace(assessment, **{field.name: getattr(verdict, field.name) for field in fields(Verdict)})


def verdict_of(assessment: Assessment) -> Verdict:
    return Verdict(**{field.name: getattr(assessment, field.name) for field in fields(Verdict)})
