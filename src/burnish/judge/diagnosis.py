"""The likely kind of bug behind a rejection. It is a guess from the symptoms, and no part of the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.judge import hazards, operators, outcome
from burnish.judge.budget import thinned
from burnish.judge.hazards import Hazard
from burnish.judge.outcome import Form
from burnish.judge.symptoms import Symptoms
from burnish.judge.trace import Trace

_GRID_LIMIT = 65535
_WIDEST_EDGE = 2
_EXPONENTIALS = ("softmax", "exp", "attention", "sigmoid", "tanh", "softplus", "mish", "silu", "elu", "encoder")
_VARIANCES = ("_norm", "var", "std", "encoder")
_EPSILONS = (*_VARIANCES, "sqrt")
_SUMS = (*_VARIANCES, *operators.PRODUCTS, "sum", "mean", "softmax", "avg_pool", "loss", "attention")

CHANGED_INPUT = "an operation in place, or a result written over an operand"
_NO_GRADIENT = "a backward that returns None for it, or a tensor that was detached or never went through autograd"
_BY_FACT = {
    "type": "a result of another kind, such as a lazy tensor or a tuple for a tensor",
    "dtype": "a missing cast, or an output allocated with another dtype",
    "shape": "a wrong size for the output, or `keepdim`",
    "device": "an output allocated on another device",
    "strides": "a transposed or sliced view, where eager gives a new tensor",
    "memory": "an operation in place, or an input or a view returned where eager copies",
    outcome.TWIN: "a missing `clone` where two inputs have the same gradient",
}


@dataclass(frozen=True)
class Case:
    """All that is known of a fault in the values."""

    symptoms: Symptoms
    trace: Trace
    hazard: Hazard | None  # None for inputs like the example
    has_mixed_columns: bool = False
    has_strided_inputs: bool = False
    is_repeat: bool = False  # the candidate gave this result for an earlier draw too

    def uses(self, words: Collection[str]) -> bool:
        return any(word in step.name for step in self.trace.steps for word in words)

    def lies(self, *kinds: str) -> bool:
        return self.symptoms.pattern.kind in kinds

    def came_with(self, *found: Hazard) -> bool:
        return self.hazard in found

    def mostly(self, test: Callable[[Tensor, Tensor], Tensor]) -> bool:
        """Of what the wrong elements are, and what they should be."""
        return float(test(self.symptoms.got, self.symptoms.true).double().mean()) > 0.9

    @property
    def is_special(self) -> bool:
        """Whether it has NaN or infinity where a number is due."""
        return not math.isfinite(self.symptoms.mismatch.got) and math.isfinite(self.symptoms.mismatch.true)

    @property
    def error(self) -> float:
        """The typical one, as a share of the typical value."""
        got, true = self.symptoms.got, self.symptoms.true
        return float((got - true).abs().median() / thinned(self.symptoms.truth).abs().double().nanmean())

    @property
    def factor(self) -> float | None:
        """By which all wrong elements are off."""
        ratios = self.symptoms.got / self.symptoms.true
        factor = float(ratios.median())
        is_common = self.mostly(lambda got, true: (got / true - factor).abs() < 0.03 * min(abs(factor - 1), 1))
        return factor if len(ratios) > 4 and factor and is_common else None


def likely(case: Case) -> str:
    return next(words for test, words in _RULES if test(case)).format(factor=case.factor)


def likely_for_form(expected: Form, actual: Form) -> str:
    if expected.keys() != actual.keys():
        return "results that are left out, or packed in another way"
    name, fact = next(outcome.differing(expected, actual))
    return _NO_GRADIENT if outcome.is_gradient(name) and fact == "type" else _BY_FACT.get(fact, "")


def band(wrong: Tensor) -> Hazard | None:
    """The first hazard of a banded draw in whose rows something is wrong."""
    bands = wrong.tensor_split(len(hazards.BANDS)) if wrong.ndim else ()
    return next((hazard for hazard, rows in zip(hazards.BANDS, bands, strict=False) if rows.any()), None)


def _is_transposed(case: Case) -> bool:
    part, truth = case.symptoms.part, case.symptoms.truth
    if part.ndim < 2 or part.is_complex():
        return False
    layouts = truth.mT.reshape(part.shape), truth.reshape(part.mT.shape).mT
    return case.error > 0.05 and any(_is_close(thinned(part), thinned(layout)) for layout in layouts)


def _is_shuffled(case: Case) -> bool:
    part, truth = case.symptoms.part, case.symptoms.truth
    if part.is_complex() or part.numel() < 16 or case.error < 0.05 or not case.lies("all", "later", "some"):
        return False
    return _is_close(part.flatten().sort().values, truth.flatten().sort().values, 1e-4)


def _is_close(one: Tensor, other: Tensor, share: float = 1e-2) -> bool:
    return bool((one.double() - other).norm() < share * other.double().norm())


def _miscounts(case: Case) -> bool:
    """Whether the factor is n / (n - 1), or its root, for a count that the function has."""
    if not (factor := case.factor) or factor < 0 or not case.uses(_VARIANCES):
        return False
    shapes = {value.shape for step in case.trace.steps for value in step.operands}
    counts = {
        math.prod(shape[start:stop]) for shape in shapes for stop in range(len(shape) + 1) for start in range(stop)
    }
    powers = [abs(math.log(factor)) / math.log1p(1 / (count - 1)) for count in counts if count > 1]
    return any(abs(power / exponent - 1) < 0.02 for power in powers for exponent in (0.5, 1))


def _is_offset(case: Case) -> bool:
    gaps = case.symptoms.got - case.symptoms.true
    return len(gaps) > 4 and bool(gaps.std() < 1e-3 * gaps.mean().abs())


def _is_past_32_bits(case: Case) -> bool:
    start, sizes = case.symptoms.pattern.start, [value.shape for step in case.trace.steps for value in step.operands]
    is_vast = max(map(math.prod, [case.symptoms.wrong.shape, *sizes])) * case.symptoms.part.itemsize > 1 << 31
    return is_vast and case.lies("tail", "later") and _starts_at_an_overflow(start, case.symptoms.wrong.shape, sizes)


def _starts_at_an_overflow(start: int, shape: Sequence[int], sizes: Sequence[Sequence[int]]) -> bool:
    """Whether the share of the result that is right is the share of some tensor that 32 bits can address."""
    shares = start / math.prod(shape), start / shape[0]
    limits = [(1 << bits) / math.prod(size) for size in (shape, *sizes) if math.prod(size) for bits in range(29, 33)]
    return any(abs(share - limit) <= 1 / shape[0] for share in shares for limit in limits if limit < 1)


def _is_past_the_grid(case: Case) -> bool:
    start = case.symptoms.pattern.start
    return case.lies("tail", "later") and start >= _GRID_LIMIT and (start % _GRID_LIMIT == 0 or start == 1 << 16)


def _is_tanh_gelu(case: Case) -> bool:
    gap = float((case.symptoms.got - case.symptoms.true).abs().max())
    return case.uses(["gelu"]) and case.error < 5e-3 and (2e-5 < gap < 4.8e-4 or not case.uses(_SUMS))


def _is_float(case: Case, size: int) -> bool:
    return case.symptoms.part.is_floating_point() and case.symptoms.part.itemsize == size


def _is_truncated(case: Case) -> bool:
    is_small = _is_float(case, 4) and 1e-4 < case.error < 2e-3 and case.mostly(lambda got, true: got.abs() < true.abs())
    return is_small and case.uses(operators.PRODUCTS) and not case.uses(_EPSILONS)


def _is_half_sum(case: Case) -> bool:
    return _is_float(case, 2) and case.uses(_SUMS) and case.error < 0.3 and not case.is_special


def _is_at_a_windows_edge(case: Case) -> bool:
    is_thin = case.lies("tail", "head") and 0 < case.symptoms.pattern.width <= _WIDEST_EDGE
    return case.lies("border") or (is_thin and case.uses(["pool", "convolution"]))


def _is_scaled(case: Case) -> bool:
    """Whether all wrong elements are too large, or all too small."""
    is_larger = case.symptoms.got.abs() > case.symptoms.true.abs()
    return not 0.1 <= float(is_larger.double().mean()) <= 0.9


def _miscounts_terms(case: Case) -> bool:
    """Terms of one sign shift every sum. Of others, those that are missing have nothing in common with the rest."""
    got, missing = case.symptoms.got, case.symptoms.true - case.symptoms.got
    is_part = case.error > 0.1 and len(got) > 100 and bool((got @ missing).abs() < 0.15 * got.norm() * missing.norm())
    is_shifted = case.mostly(torch.gt) or case.mostly(torch.lt) or _is_scaled(case)
    return is_part or (len(got) > 2 and is_shifted and not _is_float(case, 2))


_HOSTILE = (hazards.huge, hazards.above, hazards.below, hazards.heavy, hazards.rows)

# The first that holds is the guess.
_RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: c.is_repeat, "a result that was cached, or left over from an earlier call"),
    (
        lambda c: c.came_with(*hazards.WITH_NAN) and math.isnan(c.symptoms.mismatch.true),
        "NaN dropped by a maximum, a minimum or a comparison",
    ),
    (
        lambda c: c.came_with(*hazards.WITH_NAN),
        "NaN let in from elements that do not count, as by multiplying them by zero",
    ),
    (lambda c: c.came_with(hazards.infinities), "infinity mishandled, as in inf - inf when a running maximum is -inf"),
    (lambda c: c.has_mixed_columns, "a matmul of split or quantised operands, with no exact path for a wide range"),
    (_is_past_the_grid, "a grid with more than 65,535 blocks along y or z"),
    (_is_past_32_bits, "32-bit offsets that overflow"),
    (
        lambda c: c.came_with(hazards.above, hazards.below) and c.uses(_VARIANCES),
        "variance from two sums, which cancel far from zero",
    ),
    (
        lambda c: c.came_with(*_HOSTILE) and c.uses(_EXPONENTIALS) and c.is_special,
        "exp overflows: no subtraction of the maximum, or no branch for large arguments",
    ),
    (
        lambda c: c.hazard and c.uses(["max", "min"]) and c.mostly(lambda got, _: got == 0),
        "a maximum or minimum that starts at 0, or padding that counts as 0",
    ),
    (lambda c: c.came_with(hazards.ties) and c.is_special, "0/0, as in a row that is all masked or all alike"),
    (lambda c: c.came_with(hazards.ties), "ties broken the other way, or < for <="),
    (lambda c: c.came_with(hazards.tiny) and c.uses(_EPSILONS), "a wrong or missing epsilon"),
    (lambda c: c.hazard and _is_half_sum(c), "a half-precision accumulator"),
    (lambda c: c.came_with(hazards.tiny), "cancellation or underflow near zero, as in exp(x) - 1"),
    (lambda c: c.came_with(hazards.below) and c.uses(_EXPONENTIALS), "a running maximum that starts at 0"),
    (
        lambda c: c.came_with(*_HOSTILE),
        "a narrow type, a clamp or an approximation that holds for ordinary values only",
    ),
    (_is_at_a_windows_edge, "the edges of a window: padding, or the count at a pool's edge"),
    (lambda c: c.lies("tail"), "a missing or wrong tail mask, or a grid that is rounded down"),
    (lambda c: c.lies("triangle"), "a triangular or causal mask that is missing or wrong"),
    (lambda c: c.is_special and c.symptoms.is_poison, "memory that is never written, in the output or behind it"),
    (_is_transposed, "swapped axes"),
    (lambda c: c.has_strided_inputs and c.error > 0.05 and c.lies("all", "later"), "strides that are ignored"),
    (_is_shuffled, "right values in the wrong places: swapped axes, or wrong strides"),
    (lambda c: c.lies("later"), "an accumulator that is not reset, or a wrong offset or stride between tiles"),
    (lambda c: c.lies("periodic"), "some lanes of each vector or tile: a wrong step, or a misaligned vector load"),
    (lambda c: c.is_special, "an overflow, a division by zero, or a read of memory that was never written"),
    (
        lambda c: c.uses(["div", "remainder"]) and c.mostly(lambda got, true: (got - true == 1) & (true < 0)),
        "division of negatives that truncates where it should floor",
    ),
    (lambda c: c.mostly(lambda got, _: got == 0), "elements that are left at zero"),
    (_is_truncated, "operands of a product cut down to TF32 without rounding, as `tl.dot` does by default"),
    (lambda c: c.lies("one", "line", "head"), "an index or a mask that is off by one, or a race"),
    (lambda c: abs((c.factor or 0) + 1) < 0.01, "a wrong sign"),
    (_miscounts, "n against n - 1 in a variance"),
    (
        lambda c: c.uses(_EPSILONS) and c.error < 0.02 and _is_scaled(c),
        "a wrong epsilon, or a wrong count in a variance",
    ),
    (_is_offset, "a constant offset: padding lanes in a reduction, or a term that is missing"),
    (lambda c: c.factor, "a constant factor of {factor:.6g}: a missing scale, or a wrong count"),
    (_is_tanh_gelu, "the wrong GELU: the tanh form against the exact one"),
    (
        lambda c: c.uses(_SUMS) and _miscounts_terms(c),
        "terms that are missing or extra: a tail mask or padding lanes in a reduction, or a store for an atomic",
    ),
    (_is_half_sum, "a half-precision accumulator"),
    (
        lambda c: _is_float(c, 4) and c.uses(operators.PRODUCTS) and 1e-5 < c.error < 1e-3,
        "TF32 or float16 operands in a product, as `tl.dot` takes by default",
    ),
    (lambda c: _is_float(c, 4) and 1e-5 < c.error < 1e-2, "half precision inside, or a coarse approximation"),
    (lambda c: c.error <= 1e-5, "a little too much rounding: a fast approximation, or a long chain of additions"),
    (lambda c: c.came_with(hazards.signed), "a formula that holds only for inputs and weights like the example's"),
    (
        lambda c: outcome.is_gradient(c.symptoms.mismatch.result),
        "a wrong derivative: a term that is dropped, the incoming gradient left out, or a saved tensor overwritten",
    ),
    (lambda c: c.lies("scattered", "some"), "a race, or a branch that few elements take"),
    (lambda c: c.uses(["convolution"]), "wrong indexing of the filter or the window, or a wrong formula"),
    (lambda c: True, "a wrong formula or wrong indexing"),
]
