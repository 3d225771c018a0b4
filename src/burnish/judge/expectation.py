"""What a function must give for the inputs that it has now."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators, outcome, screen
from burnish.judge.budget import RMS, WORST, Budget, Excess
from burnish.judge.controls import Evidence
from burnish.judge.outcome import Form
from burnish.judge.rounding import GAIN, permitted_bits
from burnish.judge.runs import NOISY_RUNS, PERMITTED, TRUTH, Runs
from burnish.judge.seal import Seal
from burnish.judge.spans import Span, cut
from burnish.judge.subject import Subject
from burnish.judge.symptoms import Symptoms

_HOPELESS_RUNS, _HOPELESS_SHARE = 4, 0.25  # no run of luck puts so many elements out of budget after so many runs
_GARBAGE = 0.1  # the relative error at which eager itself is no guide
_BROAD = 0.05  # of the elements
_GROSS = 1e6  # yardsticks
_FAINTER = 100  # in slices that have had no noisy runs, a fault is looked for down to this much below the one found


@dataclass
class Grade:
    fault: str | None = None
    symptoms: Symptoms | None = None  # of a fault in the values
    has_forgiven: bool = False  # a fault where eager is as wrong as a guess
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
        self._may_round = any(permitted_bits(subject.precision, op) for op in ops)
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
        self,
        form: Form,
        results: dict[str, Tensor],
        thoroughly: bool = True,
        for_controls: bool = True,
        forgives_garbage: bool = False,
    ) -> Grade:
        """What has eager's own values is right. Unless `thoroughly`, slices that pass vouch for others like them.

        The evidence and the errors are those of each result's first slice.
        """
        grade = Grade(outcome.difference(self.form, form))
        has_gradients = any(map(outcome.is_gradient, self.results))  # then it is on those that the controls must fail
        for index, (name, eager) in enumerate(() if grade.fault else self.results.items()):
            if not eager.numel():
                continue
            result, forgiven = results[name].detach(), set[Span | None]()
            first = self._runs.spans(name, finely=True)[:1] if for_controls else []  # the same slice in every draw
            for span in self._to_judge(name, result, first, thoroughly or not self.is_separable, forgiven):
                budget = self._budget(name, span)
                excess = self._excess(budget, cut(result, span), name, span)
                if span in first:
                    grade.measure(budget, cut(result, span))
                if excess and forgives_garbage and _is_garbage(budget):
                    grade.has_forgiven = True
                    forgiven.add(span)
                elif excess:
                    grade.symptoms = self._symptoms(name, result, span, budget, excess)
                    grade.fault = grade.symptoms.account(excess.account)
                    return grade
                elif span in first and outcome.is_gradient(name) == has_gradients:
                    grade.evidence[index] = budget.sample()
        return grade

    def _to_judge(
        self, name: str, result: Tensor, first: list[Span | None], thoroughly: bool, forgiven: set[Span | None]
    ) -> Iterator[Span | None]:
        """A slice that was handed out has passed when the next is asked for, unless it is `forgiven` by then."""
        eager, spans = self.results[name].detach(), self._runs.spans(name, finely=not thoroughly)
        if thoroughly:
            yield from first
            yield from (span for span in _differing(result, eager, spans) if span not in first)
            return
        waiting, envelope = dict(zip(spans, screen.gaps(result, eager, spans), strict=True)), screen.Envelope()
        due = [*first, *([spans[-1]] if waiting[spans[-1]].any() else [])]  # tails have code of their own
        while due or (due := _farthest(waiting, envelope)):
            yield (span := due.pop(0))
            gaps = waiting.pop(span)
            if span not in forgiven:
                envelope.learn(gaps, cut(eager, span))

    def _budget(self, name: str, span: Span | None) -> Budget:
        # Whether a gradient is infinite or NaN hangs on how the chain rule's terms are grouped.
        one_special_class = self.has_products or outcome.is_gradient(name)
        return Budget(self._runs.result(TRUTH, name, span), cut(self.results[name], span).detach(), one_special_class)

    def _excess(self, budget: Budget, result: Tensor, name: str, span: Span | None) -> Excess | None:
        excess = budget.excess(result)
        if excess and self._may_round:
            budget.widen(self._runs.result(PERMITTED, name, span), 1.0)
            excess = budget.excess(result)
        for run in range(NOISY_RUNS):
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
            for other in _differing(result, self.results[name].detach(), self._runs.spans(name, finely=True)):
                found = self._budget(name, other).ratios(cut(result, other))
                cut(wrong, other).copy_(_shaped(found, cut(result, other)) > least)
        cut(wrong, span).copy_(ratios > bound)
        return Symptoms.of(name, result, wrong, span, self._runs.result(TRUTH, name, span), ratios)

    def _written_state(self) -> dict[str, Tensor]:
        if not self.trace.written:
            return {}
        known = {
            held.untyped_storage(): (name, operators.whole_storage(held)) for name, held in self._subject.state.items()
        }
        known |= {
            tensor.untyped_storage(): (self._subject.name(index), tensor)
            for index, tensor in enumerate(self._subject.inputs)
            if operators.is_plain(tensor)
        }
        return dict(
            known.get(tensor.untyped_storage(), (f"the model's state {index}", operators.whole_storage(tensor)))
            for index, tensor in enumerate(self.trace.written)
        )


def _differing(result: Tensor, eager: Tensor, spans: list[Span | None]) -> list[Span | None]:
    return [span for span in spans if not screen.is_same_as(cut(result, span), cut(eager, span))]


def _farthest(waiting: dict[Span | None, Tensor], envelope: screen.Envelope) -> list[Span | None]:
    """The slice that is most in need of the truth, if any is."""
    excesses = {span: envelope.excess(gaps) for span, gaps in waiting.items()}
    return [span for span in sorted(excesses, key=excesses.__getitem__)[-1:] if excesses[span] > 1]


def _is_garbage(budget: Budget) -> bool:
    eager_error, truth = budget.squares()
    return eager_error > _GARBAGE**2 * truth


def _shaped(ratios: Tensor, like: Tensor) -> Tensor:
    return ratios.view(*like.shape, 2).amax(-1) if like.is_complex() else ratios.view(like.shape)
