"""What a function must give for the inputs that it has now."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators, outcome, screen
from burnish.judge.budget import RMS, WORST, Budget, Excess
from burnish.judge.controls import Evidence
from burnish.judge.outcome import Form
from burnish.judge.rounding import GAIN, permits_tf32
from burnish.judge.runs import PERMITTED, TRUTH, Runs
from burnish.judge.seal import Seal
from burnish.judge.spans import Span, cut
from burnish.judge.subject import Subject as Subject
from burnish.judge.symptoms import Symptoms

_NOISY_RUNS = 20
_HOPELESS_RUNS, _HOPELESS_SHARE = 4, 0.25  # no run of luck puts so many elements out of budget after so many runs
_GARBAGE = 0.1  # the relative error at which eager itself is no guide
_BROAD = 0.05  # of the elements
_GROSS = 1e6  # yardsticks
_FAINTER = 100  # in slices that have had no noisy runs, a fault is looked for down to this much below the one found


@dataclass
class Grade:
    fault: str | None = None
    symptoms: Symptoms | None = None  # of a fault in the values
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
        self._seal = Seal(subject.inputs)
        ops = {step.op for step in self.trace.steps}
        self.has_products = any(map(operators.has_products, ops))
        self._has_tf32 = any(permits_tf32(subject.precision, op) for op in ops)
        self._runs = Runs(subject, self.trace, self.results, self.written)
        self.is_separable = self._runs.is_separable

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
        return self._seal.broken()

    def grade(
        self, form: Form, results: dict[str, Tensor], thoroughly: bool = True, for_controls: bool = True
    ) -> Grade:
        """What has eager's own values is right. Unless `thoroughly`, only the slices farthest from those are judged.

        The evidence and the errors are those of each result's first slice.
        """
        grade = Grade(outcome.difference(self.form, form))
        for index, (name, eager) in enumerate(() if grade.fault else self.results.items()):
            result = results[name].detach()
            for span, is_evidence in self._parts(name, result, thoroughly, for_controls) if eager.numel() else ():
                budget = self._budget(name, span)
                excess = self._excess(budget, cut(result, span), name, span)
                if is_evidence:
                    grade.measure(budget, cut(result, span))
                if excess:
                    eager_error, truth = budget.squares()
                    grade.is_garbage = eager_error > _GARBAGE**2 * truth
                    grade.symptoms = self._symptoms(name, result, span, budget, excess)
                    grade.fault = f"in {name} {excess.account or grade.symptoms.account}"
                    return grade
                if is_evidence:
                    grade.evidence[index] = budget.sample()
        return grade

    def _parts(self, name: str, result: Tensor, thoroughly: bool, for_controls: bool) -> list[tuple[Span | None, bool]]:
        """The slices to judge, and whether each is evidence. That must be the same slice in every draw."""
        thoroughly = thoroughly or not self.is_separable
        spans = self._runs.spans(name, finely=not thoroughly)
        distances = screen.distances(result, self.results[name].detach(), spans)
        first = self._runs.spans(name, finely=True)[:1] if for_controls else []
        others = [spans[at] for at in screen.suspects(distances, thoroughly) if spans[at] not in first]
        return [(span, True) for span in first] + [(span, False) for span in others]

    def _budget(self, name: str, span: Span | None) -> Budget:
        return Budget(self._runs.result(TRUTH, name, span), cut(self.results[name], span).detach(), self.has_products)

    def _excess(self, budget: Budget, result: Tensor, name: str, span: Span | None) -> Excess | None:
        excess = budget.excess(result)
        if excess and self._has_tf32:
            budget.widen(self._runs.result(PERMITTED, name, span), 1.0)
            excess = budget.excess(result)
        for run in range(_NOISY_RUNS):
            if not excess or (run >= _HOPELESS_RUNS and excess.share > _HOPELESS_SHARE and result.numel() > 64):
                break
            budget.widen(self._runs.result(run, name, span), GAIN)
            excess = budget.excess(result)
        return excess

    def _symptoms(self, name: str, result: Tensor, span: Span | None, budget: Budget, excess: Excess) -> Symptoms:
        """Marks the wrong elements of all slices, since where they lie says much."""
        part = cut(result, span)
        ratios = _shaped(budget.ratios(part), part)
        is_faint = excess.share > _BROAD and excess.share * part.numel() > 2 * int((ratios > WORST).sum())
        bound = RMS if excess.account or is_faint else WORST  # a faint fault's few worst would make a false pattern
        wrong = torch.zeros_like(result, dtype=torch.bool, memory_format=torch.contiguous_format)
        if span:
            least = max(bound, min(float(ratios[ratios > bound].median()), _GROSS) / _FAINTER)
            spans = self._runs.spans(name, finely=True)
            for at in screen.suspects(screen.distances(result, self.results[name].detach(), spans), True):
                other = cut(result, spans[at])
                cut(wrong, spans[at]).copy_(_shaped(self._budget(name, spans[at]).ratios(other), other) > least)
        cut(wrong, span).copy_(ratios > bound)
        return Symptoms.of(name, result, wrong, span, self._runs.result(TRUTH, name, span), ratios)

    def _written_state(self) -> dict[str, Tensor]:
        if not self.trace.written:
            return {}
        inputs = {
            tensor.untyped_storage(): (self._subject.name(index), tensor)
            for index, tensor in enumerate(self._subject.inputs)
            if operators.is_plain(tensor)
        }
        return dict(
            inputs.get(tensor.untyped_storage(), (f"the model's state {index}", operators.whole_storage(tensor)))
            for index, tensor in enumerate(self.trace.written)
        )


def _shaped(ratios: Tensor, like: Tensor) -> Tensor:
    return ratios.view(*like.shape, 2).amax(-1) if like.is_complex() else ratios.view(like.shape)
