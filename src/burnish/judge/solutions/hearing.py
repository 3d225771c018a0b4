"""Whether a solution computes the reference's function: the example, fresh draws, and the probes."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from burnish.core.verdict import Check, Finding, Verdict
from burnish.judge import memory, timing
from burnish.judge.examination import Examination
from burnish.judge.fault import Fault
from burnish.judge.screen import Screen
from burnish.judge.solutions.entrants import Entrant
from burnish.judge.solutions.host import Host, Probe
from burnish.judge.solutions.stage import Stage, with_usual_strides

SOLUTION = "solution"

_LATE_DRAWS = 3
_LIKELY: dict[Check, str] = {
    "inputs": "an operation in place, or a result written over an operand",
    "bounds": "a missing or wrong tail mask on a store",
    "lifetime": "one output buffer, reused by every call",
    "globals": "a setting that belongs inside a `with` block, or tampering",
    "stream": "a launch on another stream than the current one, with no wait between the two; or a race",
    "weights": "weights that were folded once and went stale, or are ignored or misused where their defaults hide it",
    "timed values": "a cached result, a race, or work that is skipped once the checks seem to be over",
    "clock": "a timer that was tampered with",
    "time limit": "an endless loop, or a barrier that not all threads reach",
}
# What the rest of a model may do to a backward pass: when it is right without that, and the likely bug.
_AROUND_BACKWARD: dict[Probe, tuple[str, str]] = {
    "strided": (
        "the incoming gradients are contiguous",
        "a backward that takes `grad_output` to be contiguous, which after a transpose or a sum it is not",
    ),
    "nested": (
        "no other forward pass comes before its backward pass",
        "values saved in a global or a workspace and not in `ctx`, so that a second use of the layer overwrites them",
    ),
}
_MEMORY_FAULT = re.compile("segmentation|bus error|illegal|misaligned|corrupt|invalid pointer", re.IGNORECASE)


class Decided(Exception):
    """The solution has not passed, and nothing more need be tried."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def rejection(check: Check, reason: str) -> Verdict:
    return Verdict("rejected", reason, finding=Finding(check, likely=_likely(check, reason)))


def _likely(check: Check, reason: str) -> str:
    if check == "crash" and _MEMORY_FAULT.search(reason):
        return "an access out of bounds, or at a misaligned address"
    return _LIKELY.get(check, "")


def verdict_on(fault: Fault, opening: str = "It", raised: Check = "exception") -> Verdict:
    if fault.cause == "memory":
        return Verdict("inconclusive", f"{opening} {fault.account}. {memory.TOO_LITTLE_MEMORY}")
    return rejection(raised if fault.cause == "raised" else fault.check, f"{opening} {fault.account}.")


class Hearing:
    """Each step raises Decided unless the solution passes it."""

    def __init__(self, stage: Stage, entrant: Entrant, seed: int) -> None:
        self.stage, self.entrant = stage, entrant
        self.examination = Examination(stage.reference.subject, seed)
        self.dice = random.Random(seed)
        self.screen = Screen()
        self.notes: list[str] = []
        self.first_call_seconds = 0.0
        self._draws = self.examination.draws()

    def try_example(self) -> None:
        """The first call may compile and autotune. Later ones must be right without what that left in memory."""
        stage, start = self.stage, time.perf_counter()
        stage.reference.seed = self.dice.getrandbits(31)
        next(self._draws)
        timing.synchronize(stage.device)
        stage.reference_seconds = time.perf_counter() - start
        expectation = self.examination.expectation
        stage.expect(expectation)
        with self.blaming():
            stage.admit(self.entrant)
            self._require("poisoned", is_first=True)
            try:
                self._require("banded")
            except Fault as fault:
                if fault.cause != "raised":
                    raise
                self.notes.append(f"Its own tensors had no guard bands: among those, it {fault.account}.")
                self._require("poisoned")
            self.screen.learn(stage.results(self.entrant, expectation), expectation.results)
        if stage.is_backward:
            self._try_around_backward("strided")
        if stage.is_backward and not stage.has_state:  # which a second call would change
            self._try_around_backward("nested")

    def try_draws(self) -> Verdict:
        """On a GPU the first draws arrive late, until one call was queued whole before they did."""
        is_late = self.stage.device.kind == "cuda"
        with self.blaming():
            for number, _ in enumerate(self._draws):
                if not self._passes("late" if is_late else "poisoned"):
                    raise Decided(self._attributed(is_late, is_first=number == 0))
                is_late = is_late and self._last.was_too_slow and number + 1 < _LATE_DRAWS
                self.stage.reference.seed = self.dice.getrandbits(31)
        verdict = self.examination.verdict(SOLUTION)
        if not verdict.passed:
            raise Decided(verdict)
        return verdict

    def reject(self, check: Check, fault: str) -> Decided:
        self.examination.reject(SOLUTION, fault, check)
        return Decided(self.blamed_on(check))

    def blamed_on(self, check: Check, addition: str = "") -> Verdict:
        verdict = self.examination.verdict(SOLUTION)
        finding = replace(verdict.finding or Finding(check), check=check, likely=_likely(check, verdict.reason))
        return replace(verdict, reason=f"{verdict.reason} {addition}".strip(), finding=finding)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            if fault.cause == "memory":
                raise Decided(verdict_on(fault)) from None
            raise self.reject(fault.check, f"it {fault.account}") from None

    def _try_around_backward(self, probe: Probe) -> None:
        try:
            with self.blaming():
                self._require(probe, is_first=True)
        except Decided as decided:
            if not (finding := decided.verdict.finding):
                raise
            otherwise, likely = _AROUND_BACKWARD[probe]
            reason = f"{decided.verdict.reason} It is right when {otherwise}."
            raise Decided(replace(decided.verdict, reason=reason, finding=replace(finding, likely=likely))) from None

    def _require(self, probe: Probe, is_first: bool = False) -> None:
        if not self._passes(probe, may_compile=is_first):
            raise Decided(self.examination.verdict(SOLUTION))

    def _passes(self, probe: Probe, name: str = SOLUTION, may_compile: bool = False) -> bool:
        stage, expectation = self.stage, self.examination.expectation
        stage.make_room(expectation)
        try:
            stage.offer_weights(self.entrant)
            act, seconds = stage.perform(self.entrant, probe, may_compile)
            stage.ask(self.entrant, Host.give_weights)
        finally:
            expectation.trace.undo()  # a callable may share the reference's weights
        self._last = act
        self.first_call_seconds += seconds * may_compile
        if act.fault:
            raise self.reject(act.fault[0], f"it {act.fault[1]}")
        if beside := stage.trespass():
            raise self.reject("bounds", f"it wrote just outside {beside}")
        if changed := stage.changed():
            raise self.reject("inputs", f"it changed {changed}")
        form = with_usual_strides(act.form, expectation)
        self.examination.grade(name, form, stage.results(self.entrant, expectation))
        return self.examination.is_open(name)

    def _attributed(self, was_late: bool, is_first: bool) -> Verdict:
        """The first fresh draw changes the values, the weights and the stream's timing. Which of them did it?"""
        reference = self.stage.reference
        if was_late and self._passes("poisoned", "in step"):
            return self.blamed_on("stream", "It is right when the whole device is idle before and after the call.")
        verdict = self.examination.verdict(SOLUTION)
        if not (is_first and reference.redrawn):
            return verdict
        self.examination.with_example_weights(reference.examples)
        if not self._passes("poisoned", "with old weights"):
            return verdict
        return self.blamed_on("weights", "It is right with the weights that it was built with, but not with new ones.")
