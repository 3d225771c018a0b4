"""What a function must give for the inputs that it has now."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.core.precision import Precision
from burnish.judge import operators, outcome, slices
from burnish.judge.budget import Budget, Excess
from burnish.judge.controls import Evidence
from burnish.judge.oracle import Oracle
from burnish.judge.outcome import Form
from burnish.judge.rounding import GAIN, Rounding
from burnish.judge.slices import Replay, Span
from burnish.judge.trace import Trace

_TRUTH, _PERMITTED = -1, -2  # runs of the oracle; the noisy ones count from 0
_NOISY_RUNS = 20
_HOPELESS_RUNS, _HOPELESS_SHARE = 4, 0.25  # no run of luck puts so many elements out of budget after so many runs
_GARBAGE = 0.1  # the relative error at which eager itself is no guide


@dataclass(frozen=True)
class Subject:
    """The reference. Its inputs are private tensors, which the draws fill and the candidates read."""

    call: Callable[[], Any]
    inputs: Sequence[Tensor]
    weights: frozenset[int] = frozenset()  # positions among the inputs
    precision: Precision = field(default_factory=Precision)
    isolated: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each call: puts Python's state back
    block: int = 1 << 25  # the most elements in a tensor whose truth is computed in one piece
    names: Sequence[str] = ()  # of the inputs, for messages

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"input {index}"

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        """For one call, which leaves nothing changed."""
        trace = Trace()
        try:
            with torch.no_grad(), self.isolated():
                yield trace
        finally:
            trace.undo()


@dataclass
class Grade:
    fault: str | None = None
    is_garbage: bool = False  # eager is as wrong as a guess where the fault lies
    evidence: Evidence = field(default_factory=dict)
    error: float = 0.0  # these three are sums of squares
    eager_error: float = 0.0
    truth: float = 0.0

    def measure(self, budget: Budget, result: Tensor) -> None:
        eager_error, truth = budget.squares()
        self.error += budget.squares(result)[0]
        self.eager_error += eager_error
        self.truth += truth


class Expectation:
    """Runs eager at once, and the oracle only as often as a candidate makes necessary."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        with subject.traced() as self.trace:
            with self.trace:
                returned = subject.call()
            self.form = outcome.form(returned, subject.inputs)
            self.written = self._written_state()  # what eager writes to, by its name among the results
            self.results = self.observe(returned)
        self._fingerprints = [outcome.fingerprint(tensor) for tensor in subject.inputs]
        self._has_products = any(
            step.name in operators.PRODUCTS or "attention" in step.name for step in self.trace.steps
        )
        self._pieces = slices.pieces(self.trace, subject.block)
        self._values = {name: self.trace.value(tensor) for name, tensor in self.results.items() if self._pieces > 1}
        self._whole_runs: dict[int, dict[str, Tensor]] = {}
        self._replays: dict[int, tuple[Oracle, Replay]] = {}

    def observe(self, returned: Any) -> dict[str, Tensor]:
        """The values of a call that has just returned: its results, and what eager writes to."""
        written = {name: tensor.clone() for name, tensor in self.written.items()}
        shared = {tensor.untyped_storage() for tensor in self.written.values()}
        return written | {
            name: tensor.clone() if shared and tensor.untyped_storage() in shared else tensor
            for name, tensor in outcome.values(returned).items()
        }

    def changed_input(self) -> int | None:
        """One that is no longer what it was, although what eager writes has been put back."""
        prints = zip(self._subject.inputs, self._fingerprints, strict=True)
        return next((index for index, (now, before) in enumerate(prints) if outcome.fingerprint(now) != before), None)

    def grade(self, form: Form, results: dict[str, Tensor], measure: bool = False) -> Grade:
        grade = Grade(outcome.difference(self.form, form))
        if grade.fault:
            return grade
        for index, (name, eager) in enumerate(self.results.items()):
            for span in self._spans(name) if eager.numel() else ():
                result = _cut(results[name], span).detach()
                budget = Budget(self._run(_TRUTH, name, span), _cut(eager, span).detach(), self._has_products)
                excess = self._excess(budget, result, name, span)
                if measure:
                    grade.measure(budget, result)
                if excess:
                    eager_error, truth = budget.squares()
                    grade.fault, grade.is_garbage = f"in {name} {excess.account}", eager_error > _GARBAGE**2 * truth
                    return grade
                if index not in grade.evidence:
                    grade.evidence[index] = budget.sample()
        return grade

    def _excess(self, budget: Budget, result: Tensor, name: str, span: Span | None) -> Excess | None:
        excess = budget.excess(result)
        if excess and self._has_products and self._subject.precision != Precision():
            budget.widen(self._run(_PERMITTED, name, span), 1.0)
            excess = budget.excess(result)
        for run in range(_NOISY_RUNS):
            if not excess or (run >= _HOPELESS_RUNS and excess.share > _HOPELESS_SHARE and result.numel() > 64):
                break
            budget.widen(self._run(run, name, span), GAIN)
            excess = budget.excess(result)
        return excess

    def _spans(self, name: str) -> Sequence[Span | None]:
        result, block = self.results[name], self._subject.block
        if result.numel() <= block:
            return [None]
        if self._pieces > 1:
            return slices.spans(self._values[name], self._pieces) or [None]
        dim = max(range(max(1, result.ndim - 1)), key=result.size)
        return list(slices.cuts_along(dim, result.size(dim), math.ceil(result.numel() / block)))

    def _run(self, run: int, name: str, span: Span | None) -> Tensor:
        if self._pieces > 1:
            if run not in self._replays:
                self._replays[run] = self._oracle(run), Replay(self._pieces, self._subject.block)
            oracle, replay = self._replays[run]
            with torch.no_grad(), oracle:
                part = replay.part(self._values[name], span)
            return oracle.truth(part)
        truths = self._whole_runs.get(run) or self._run_whole(self._oracle(run))
        if run < 2 or run * sum(truth.numel() for truth in truths.values()) <= 4 * self._subject.block:
            self._whole_runs[run] = truths
        truth = truths.get(name)
        if truth is None or truth.shape != self.results[name].shape:  # the shape hangs on a choice that fell otherwise
            truth = self.results[name].detach()
        return _cut(truth, span)

    def _run_whole(self, oracle: Oracle) -> dict[str, Tensor]:
        with self._subject.traced() as trace:
            with oracle, trace:
                returned = self._subject.call()
            truths = {name: oracle.truth(tensor) for name, tensor in (self.written | outcome.values(returned)).items()}
            return {name: truth.clone() for name, truth in truths.items()} if self.written else truths

    def _oracle(self, run: int) -> Oracle:
        return Oracle(None if run == _TRUTH else Rounding(self._subject.precision, None if run == _PERMITTED else run))

    def _written_state(self) -> dict[str, Tensor]:
        inputs = {
            tensor.untyped_storage(): (self._subject.name(index), tensor)
            for index, tensor in enumerate(self._subject.inputs)
            if operators.is_plain(tensor)
        }
        return dict(
            inputs.get(tensor.untyped_storage(), (f"the model's state {index}", operators.whole_storage(tensor)))
            for index, tensor in enumerate(self.trace.written)
        )


def _cut(tensor: Tensor, span: Span | None) -> Tensor:
    return span.of(tensor) if span else tensor
