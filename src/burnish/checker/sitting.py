"""One solution against one instance: the hearing, the heats, and what ran."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from typing import Any

from burnish.checker.instance import Instance
from burnish.checker.options import Options
from burnish.checker.solution import Solution, excused
from burnish.core.assessment import Activity, Assessment, Performance, Rival
from burnish.core.errors import is_out_of_memory
from burnish.core.verdict import Timing, Verdict
from burnish.judge import TOO_LITTLE_MEMORY
from burnish.judge.fault import Fault
from burnish.judge.reference import Reference, weights_of
from burnish.judge.solutions import Conditions, Decided, Hearing, Heats, Host, Resident, Stage, heats, weights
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
                verdict = excused(decided.verdict, self._device)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                verdict = Verdict("inconclusive", TOO_LITTLE_MEMORY)
        return with_verdict(replace(self._found, notes=tuple(self._notes)), verdict)

    def _judge(self, with_activity: bool) -> Verdict:
        with self._staged() as stage:
            assert self._options.seed is not None
            hearing = Hearing(stage, self._solution.entrant, self._options.seed)
            try:
                hearing.try_example()
                verdict = hearing.try_draws()
                self._measure(hearing, with_activity)
                return verdict
            finally:
                self._notes += hearing.notes
                self._add_compile_seconds(hearing.first_call_seconds)

    @contextmanager
    def _staged(self) -> Iterator[Stage]:
        example, options = self._instance.example, self._options
        match = weights.match(weights_of(example.model), self._solution.built(self._instance.construction))
        self._found = replace(self._found, weights=match.account)
        if match.account.unmatched:
            self._notes.append(
                f"It holds no weight like {', '.join(match.account.unmatched[:4])}. Such weights stay as they were "
                "built, so it must make them in the reference's order, and no other values of them are tried."
            )
        redrawn = () if options.fixed_weights else [*match.names, *match.dropped]
        reference = Reference(example.reference, example.args, example.kwargs, redrawn)
        conditions = replace(self._conditions, frozen=options.frozen, has_state=example.is_stateful)
        try:
            yield Stage(reference, match.names, conditions, self._device, options.limits)
        finally:
            reference.restore()

    def _measure(self, hearing: Hearing, with_activity: bool) -> None:
        stage, contest = hearing.stage, Heats(hearing)
        eager = Resident(self._instance.example.model, self._device)
        contest.enter(EAGER, eager, is_proven=True)
        if self._options.against == "best":
            self._enter_compiled(contest)
        with self._quiet():
            ours, theirs = contest.run()
        performance = self._performance(ours, theirs)
        if with_activity:
            with stage.as_reference():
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

    def _performance(self, ours: Timing, theirs: dict[str, Timing]) -> Performance:
        with Store() as store:
            best = ceilings(self._device, store)
        work, cache = self._instance.work, self._device.cache_bytes
        least = (min(work.bytes, self._instance.result_bytes) - cache) / (_BEYOND_BANDWIDTH * best.bandwidth)
        if ours.seconds < least:
            reason = f"Its time, {ours.seconds:.3g} s, is too short to write its results to memory. Check it again."
            raise Decided(Verdict("inconclusive", reason))
        floor = best.floor(work)
        if ours.seconds * _BEYOND_BANDWIDTH < floor and work.bytes > cache:
            self._notes.append(
                "It beats the roofline of the reference's work, so it does less work. "
                "The results of all its timed calls were right, and both clocks agree."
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


def with_verdict(assessment: Assessment, verdict: Verdict) -> Assessment:
    return replace(assessment, **{field.name: getattr(verdict, field.name) for field in fields(Verdict)})


def verdict_of(assessment: Assessment) -> Verdict:
    return Verdict(**{field.name: getattr(assessment, field.name) for field in fields(Verdict)})
