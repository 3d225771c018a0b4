"""Whether a check could have failed: zeros, a constant and the result for another input must all be out of budget."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.judge.budget import Sample

Evidence = dict[int, Sample]  # from one draw, by result

_FLOAT64_NOISE = 1e-12
_BELOW_EAGER = 1e-3  # a difference between truths that is this share of eager's error is float64's own


def has_power(draws: Sequence[Evidence]) -> bool:
    """Whether the controls fail on some draw. When the truth is the same for all, matching it is all there is."""
    if have_failed(draws):
        return True
    samples = [sample for draw in draws for sample in draw.values()]
    return is_constant(draws) and (not samples or any(sample.allowed.isfinite().any() for sample in samples))


def have_failed(draws: Sequence[Evidence]) -> bool:
    """Once they have, no more evidence is needed."""
    return any(_tells(sample, _results(draws, index)) for draw in draws for index, sample in draw.items())


def is_constant(draws: Sequence[Evidence]) -> bool:
    return all(_same(sample, other) for index, sample in draws[0].items() for other in _results(draws, index))


def _tells(sample: Sample, others: Sequence[Sample]) -> bool:
    truth = sample.truth
    level = truth[truth.isfinite()].mean()
    is_level = not bool(((truth - level).abs() > _FLOAT64_NOISE * level.abs()).any())
    fails_constant = is_level or _fails(level, sample)
    return fails_constant and _fails(0.0, sample) and any(_fails(other.truth, sample) for other in others)


def _fails(control: Tensor | float, sample: Sample) -> bool:
    if isinstance(control, Tensor) and control.ndim and control.shape != sample.truth.shape:
        return True
    return bool(((control - sample.truth).abs() > sample.allowed).any())


def _same(one: Sample, other: Sample) -> bool:
    if one.truth.shape != other.truth.shape:
        return False
    eager_error = torch.maximum(one.eager_error, other.eager_error).nan_to_num(0.0, 0.0)
    slack = _FLOAT64_NOISE * one.truth.abs() + _BELOW_EAGER * eager_error.max()
    return not bool(((one.truth - other.truth).abs() > slack).any())


def _results(draws: Sequence[Evidence], index: int) -> list[Sample]:
    return [draw[index] for draw in draws if index in draw]
