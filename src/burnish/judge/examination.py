"""One check from start to end: the user's inputs, then fresh draws, then a verdict for each candidate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from burnish.core.errors import is_out_of_memory
from burnish.core.verdict import Check, Finding, Mismatch, Verdict
from burnish.judge import controls, diagnosis, hazards, location, operators, outcome, screen
from burnish.judge.controls import Evidence
from burnish.judge.draws import BANDED, ONE_BAND, SIGNED, Draws, Recipe
from burnish.judge.expectation import Expectation
from burnish.judge.internals import Mode
from burnish.judge.outcome import Form
from burnish.judge.subject import Subject
from burnish.judge.symptoms import Symptoms

EXAMPLE = "the example inputs"

_MOSTLY = 0.5
_DEAR = {"cpu": 1 << 25, "cuda": 1 << 29}  # elements computed, from which on a draw is too dear for one hazard
_LEAST_STEP = {"cpu": 1 << 14, "cuda": 1 << 21}  # elements that could be computed while Python sees to one step


@dataclass
class _Record:
    verdict: Verdict = field(default_factory=lambda: Verdict("passed"))
    evidence: list[Evidence] = field(default_factory=list)
    has_power: bool = False
    glimpses: list[dict[str, Tensor]] = field(default_factory=list)  # of the results with which it passed


@dataclass(frozen=True)
class _Draw:
    name: str  # completes "On ..."
    seed: int | None = None
    recipe: Recipe | None = None


_EXAMPLE = _Draw(EXAMPLE)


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
        self._in_full = [_EXAMPLE]  # the draws on which every slice of a large result is judged

    @property
    def is_own_draw(self) -> bool:
        return self._draw is _EXAMPLE

    def draws(self) -> Iterator[None]:
        """Leaves out the draws that lie outside the reference's domain."""
        subject = self._subject
        self.expectation = Expectation(subject)
        self._draws = draws = Draws(subject, self.expectation.trace)
        is_dear = self._is_dear()
        yield
        del self.expectation
        draws.find_bounds(self._damage)
        draws.balance(self._damage)
        for seed, recipe in enumerate(draws.recipes(few=is_dear and self._keeps_bands_apart()), self._first_seed):
            self._draw = _Draw(recipe.name, seed, recipe)
            self.redraw()
            try:
                self.expectation = Expectation(subject)
            except Exception as error:
                _raise_if_fatal(error)
                continue
            if recipe.hazard in hazards.WITH_NAN or _nan_share(self.expectation.results) <= _MOSTLY:
                self._in_full = [*self._in_full, self._draw][:2]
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

    def grade(self, name: str, form: Form, results: dict[str, Tensor]) -> None:
        record, expectation = self._record(name), self.expectation
        if (index := expectation.changed_input()) is not None:
            return self.reject(name, f"it changed {self._subject.name(index)}", "inputs", diagnosis.CHANGED_INPUT)
        for_controls = not record.has_power and (self.is_own_draw or self._draw.recipe is not None)
        thoroughly = self._draw in self._in_full or not self._draw.recipe
        grade = expectation.grade(form, results, thoroughly, for_controls, forgives_garbage=not self.is_own_draw)
        if grade.truth and self.is_own_draw:
            error, eager_error = (math.sqrt(squares / grade.truth) for squares in (grade.error, grade.eager_error))
            record.verdict = replace(record.verdict, error=error, reference_error=eager_error)
        if not grade.fault:
            record.glimpses = [*record.glimpses[:1], *record.glimpses[1:][-1:], _glimpse(results)]
            if for_controls and not grade.has_forgiven:
                record.evidence.append(grade.evidence)
                record.has_power = controls.have_failed(record.evidence)
        elif grade.symptoms is None:
            self.reject(name, grade.fault, "form", diagnosis.likely_for_form(expectation.form, form))
        else:
            likely = diagnosis.likely(self._case(record, grade.symptoms, results))
            self.reject(name, grade.fault, "values", likely, grade.symptoms.mismatch)

    def reject(
        self, name: str, fault: str, check: Check = "exception", likely: str = "", mismatch: Mismatch | None = None
    ) -> None:
        record, draw = self._record(name), self._draw
        reason, finding = f"On {draw.name}, {fault}.", Finding(check, draw.name, likely, mismatch)
        record.verdict = replace(record.verdict, status="rejected", reason=reason, seed=draw.seed, finding=finding)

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
            else:
                record.verdict = replace(record.verdict, is_constant=not self.varied(name))
        return record.verdict

    def varied(self, name: str) -> bool:
        """Whether the truth differed between the draws that a candidate has passed."""
        return not controls.is_constant(self._record(name).evidence)

    def _record(self, name: str) -> _Record:
        return self._records.setdefault(name, _Record())

    def _expect_again(self) -> None:
        vars(self).pop("expectation", None)  # first, for its memory
        self.expectation = Expectation(self._subject)

    def _is_dear(self) -> bool:
        """Whether a draw's truth costs much, and cannot be had for a few rows."""
        kind = "cuda" if any(tensor.is_cuda for tensor in self._subject.inputs) else "cpu"
        steps = [step for step in self.expectation.trace.steps if not operators.is_view(step.op)]
        work = sum(max([_LEAST_STEP[kind], *map(math.prod, step.shapes)]) for step in steps)
        return work > _DEAR[kind] and not self.expectation.is_separable

    def _keeps_bands_apart(self) -> bool:
        """Whether a hazard in one band of the arguments changes that band of eager's results, and no other."""
        count, found = len(hazards.BANDS), []
        for recipe in (SIGNED, ONE_BAND):
            self._draws.fill(recipe, self._first_seed)
            try:
                found.append(Expectation(self._subject).results)
            except Exception as error:
                _raise_if_fatal(error)
                return False
        plain, disturbed = found
        if plain.keys() != disturbed.keys() or any(not result.ndim or len(result) < count for result in plain.values()):
            return False
        bands = [
            zip(plain[name].tensor_split(count), disturbed[name].tensor_split(count), strict=True) for name in plain
        ]
        changed = {at for pairs in bands for at, pair in enumerate(pairs) if not screen.is_same_as(*pair)}
        return changed == {hazards.BANDS.index(hazards.huge)}

    def _case(self, record: _Record, symptoms: Symptoms, results: dict[str, Tensor]) -> diagnosis.Case:
        recipe, name = self._draw.recipe, symptoms.mismatch.result
        hazard = diagnosis.band(symptoms.wrong) if recipe is BANDED else recipe.hazard if recipe else None
        now = _glimpse(results)[name]
        is_repeat = any(name in seen and torch.equal(seen[name], now) for seen in record.glimpses)
        is_strided = any(operators.is_plain(tensor) and not tensor.is_contiguous() for tensor in self._subject.inputs)
        is_repeat = is_repeat and symptoms.pattern.kind == "all" and not self.is_own_draw
        return diagnosis.Case(
            symptoms, self.expectation.trace, hazard, bool(recipe and recipe.columns), is_strided, is_repeat
        )

    def _damage(self, mode: Mode | None = None) -> float:
        try:
            with self._subject.traced() as trace, mode or nullcontext(), trace:
                returned = self._subject.call()
        except Exception as error:
            _raise_if_fatal(error)
            return math.inf
        return _nan_share(outcome.values(returned))


def _glimpse(results: dict[str, Tensor]) -> dict[str, Tensor]:
    """Enough to know them again."""
    return {
        name: tensor.detach()[tuple(slice(None, None, size // 4 or 1) for size in tensor.shape)].clone()
        for name, tensor in results.items()
    }


def _raise_if_fatal(error: Exception) -> None:
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        raise error


def _nan_share(results: dict[str, Tensor]) -> float:
    floats = [tensor for tensor in results.values() if tensor.is_floating_point() and tensor.numel()]
    tainted = [tensor for tensor in floats if tensor.itemsize == 1 or tensor.max().isnan()]
    count = sum(location.tally(tensor.isnan()) for tensor in tainted)
    return count / max(1, sum(tensor.numel() for tensor in floats))
