"""One check from start to end: the user's inputs, then fresh draws, then a verdict for each candidate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from burnish.core.errors import is_out_of_memory
from burnish.core.verdict import Check, Finding, Verdict
from burnish.judge import controls, outcome, slices
from burnish.judge.controls import Evidence
from burnish.judge.draws import NANS, Draws, Recipe
from burnish.judge.expectation import Expectation, Subject
from burnish.judge.outcome import Form

_MOSTLY = 0.5
_LARGE = {"cpu": 1 << 23, "cuda": 1 << 28}  # elements, from which on a draw is too dear to spend on one hazard


@dataclass
class _Record:
    verdict: Verdict = field(default_factory=lambda: Verdict("passed"))
    evidence: list[Evidence] = field(default_factory=list)


@dataclass(frozen=True)
class _Draw:
    name: str  # completes "On ..."
    seed: int | None = None
    recipe: Recipe | None = None


_EXAMPLE = _Draw("the example inputs")


class Examination:
    """For each step of `draws`, run the candidates on the subject's inputs and `grade` them; then ask the `verdict`.

    It starts with the example in the subject's inputs, and overwrites them.
    """

    expectation: Expectation
    _draws: Draws

    def __init__(self, subject: Subject, seed: int) -> None:
        self._subject, self._first_seed = subject, seed
        self._records: dict[str, _Record] = {}
        self._draw = _EXAMPLE

    @property
    def is_own_draw(self) -> bool:
        return self._draw is _EXAMPLE

    def draws(self) -> Iterator[None]:
        """Leaves out the draws that lie outside the reference's domain."""
        subject = self._subject
        self.expectation = Expectation(subject)
        self._draws = draws = Draws(subject.inputs, subject.weights, self.expectation.trace)
        size = max([slices.largest(self.expectation.trace), *(tensor.numel() for tensor in subject.inputs)])
        is_large = size > _LARGE["cuda" if any(tensor.is_cuda for tensor in subject.inputs) else "cpu"]
        yield
        del self.expectation
        draws.find_bounds(self._damage)
        for seed, recipe in enumerate(draws.recipes(is_large), self._first_seed):
            self._draw = _Draw(recipe.name, seed, recipe)
            self.redraw()
            try:
                self.expectation = Expectation(subject)
            except Exception as error:
                _raise_if_fatal(error)
                continue
            if recipe is NANS or _nan_share(self.expectation.results) <= _MOSTLY:
                yield
            del self.expectation

    def redraw(self) -> None:
        if self._draw.recipe and self._draw.seed is not None:
            self._draws.fill(self._draw.recipe, self._draw.seed)

    def fill_like_example(self, examples: Sequence[Tensor], seed: int) -> None:
        """New arguments that are distributed much like the examples, and their weights. Once `draws` has started."""
        self._draws.fill_like(examples, seed)

    def expect(self, name: str, seed: int | None) -> None:
        """Makes what the inputs hold now the draw that `grade` and `reject` speak of."""
        self._draw = _Draw(name, seed)
        self._expect_again()

    def with_example_weights(self, examples: Sequence[Tensor]) -> None:
        """The same draw but for the weights: a candidate that is right now has kept old ones."""
        self._draws.copy_weights(examples)
        self._expect_again()

    def pardon(self, name: str) -> None:
        record = self._record(name)
        record.verdict = replace(record.verdict, status="passed", reason="", seed=None, finding=None)

    def grade(self, name: str, form: Form, results: dict[str, Tensor]) -> None:
        record = self._record(name)
        if (index := self.expectation.changed_input()) is not None:
            return self.reject(name, f"it changed {self._subject.name(index)}", "inputs")
        grade = self.expectation.grade(form, results, measure=self.is_own_draw)
        if grade.truth:
            error, eager_error = (math.sqrt(squares / grade.truth) for squares in (grade.error, grade.eager_error))
            record.verdict = replace(record.verdict, error=error, reference_error=eager_error)
        if not grade.fault:
            record.evidence += [grade.evidence] if self.is_own_draw or self._draw.recipe else []
        elif self.is_own_draw or not grade.is_garbage:
            self.reject(name, grade.fault, "form" if outcome.difference(self.expectation.form, form) else "values")

    def reject(self, name: str, fault: str, check: Check = "exception") -> None:
        record = self._record(name)
        inputs, seed = self._draw.name, self._draw.seed
        reason, finding = f"On {inputs}, {fault}.", Finding(check, inputs)
        record.verdict = replace(record.verdict, status="rejected", reason=reason, seed=seed, finding=finding)

    def give_up(self, name: str, reason: str) -> None:
        record = self._record(name)
        record.verdict = replace(record.verdict, status="inconclusive", reason=reason)

    def is_open(self, name: str) -> bool:
        return self._record(name).verdict.passed

    def verdict(self, name: str, needs_controls: bool = True) -> Verdict:
        record = self._record(name)
        if record.verdict.passed and needs_controls:
            if len(record.evidence) < 2 and self._subject.inputs:
                self.give_up(name, "The reference fails, or gives NaN or garbage, on every input but the example.")
            elif not controls.has_power(record.evidence):
                self.give_up(name, "Rounding moves the reference so far that zeros or a constant would pass too.")
        return record.verdict

    def varied(self, name: str) -> bool:
        """Whether the truth differed between the draws that a candidate has passed."""
        return not controls.is_constant(self._record(name).evidence)

    def _record(self, name: str) -> _Record:
        return self._records.setdefault(name, _Record())

    def _expect_again(self) -> None:
        vars(self).pop("expectation", None)  # first, for its memory
        self.expectation = Expectation(self._subject)

    def _damage(self) -> float:
        try:
            with self._subject.traced() as trace, trace:
                returned = self._subject.call()
        except Exception as error:
            _raise_if_fatal(error)
            return math.inf
        return _nan_share(outcome.values(returned))


def _raise_if_fatal(error: Exception) -> None:
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        raise error


def _nan_share(results: dict[str, Tensor]) -> float:
    floats = [tensor for tensor in results.values() if tensor.is_floating_point() and tensor.numel()]
    # In blocks, because summing a mask first widens all of it to int64.
    blocks = (block for tensor in floats for block in tensor.isnan().flatten().split(1 << 26))
    return sum(int(block.sum()) for block in blocks) / max(1, sum(tensor.numel() for tensor in floats))
