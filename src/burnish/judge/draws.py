"""Fresh inputs, drawn in place on the device from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from burnish.judge import domains, hazards, operators
from burnish.judge.domains import Domain, Masks, Real
from burnish.judge.hazards import Hazard
from burnish.judge.trace import Trace, Value


@dataclass(frozen=True)
class Recipe:
    name: str  # completes "On ..."
    hazard: Hazard = hazards.signed
    masks: Masks = "random"
    columns: int = 0  # columns are scaled by up to so many binades either way, and the other factor makes up for it


SIGNED = Recipe("signed inputs")
NANS = Recipe("inputs with NaN", hazards.nans, masks="padded")
_HIDDEN = Recipe("masks that hide a whole row", masks="whole rows")
_PADDED = Recipe("padded masks", masks="padded")
_COLUMNS = (Recipe("columns of very mixed scale", columns=20), Recipe("columns of mixed scale", columns=13))
_BANDED = Recipe("rows of many hostile kinds", hazards.banded, masks="whole rows")
_SEPARATE = (
    SIGNED,
    Recipe("tiny inputs", hazards.tiny),
    Recipe("huge inputs", hazards.huge),
    Recipe("inputs far above zero", hazards.above),
    Recipe("inputs far below zero", hazards.below),
    Recipe("heavy-tailed inputs and padded masks", hazards.heavy, masks="padded"),
    Recipe("rows of mixed scale", hazards.rows),
    Recipe("inputs with ties", hazards.ties, masks="whole rows"),
)


class Draws:
    """Made while `inputs` hold the example, from the trace of a run on it."""

    def __init__(self, inputs: Sequence[Tensor], weights: frozenset[int], trace: Trace) -> None:
        plain = {index: tensor for index, tensor in enumerate(inputs) if operators.is_plain(tensor)}
        self._views = {index: domains.drawable(tensor) for index, tensor in plain.items()}
        self._domains: dict[int, Domain] = {index: domains.infer(view, trace) for index, view in self._views.items()}
        self._weights = weights
        self._contracted = dict(_contracted(plain, trace))

    def recipes(self, few: bool) -> list[Recipe]:
        """With `few`, hazards share a draw. NaN never does: it may send a kernel down its careful path."""
        if not any(isinstance(domain, Real) for domain in self._domains.values()):
            return [SIGNED, _HIDDEN, _PADDED]
        columns = _COLUMNS if len({sign for _, sign in self._contracted.values()}) == 2 else ()
        return [_BANDED, *columns[:1], NANS] if few else [*_SEPARATE, *columns, NANS]

    def find_bounds(self, damage: Callable[[], float]) -> None:
        """Frees each float from its example's bounds, unless the function then does more `damage`: NaN, or an error."""
        cautious = dict(self._domains)
        free = {index: replace(old, bound="none") for index, old in cautious.items() if isinstance(old, Real)}
        self._domains |= free
        if not free or not self._try(damage):
            return
        self._domains = cautious
        least = self._try(damage)
        for index, domain in free.items():
            for looser in [domain, *([replace(domain, bound="positive")] if domain.was_nonnegative else [])]:
                before, self._domains[index] = self._domains[index], looser
                if self._try(damage) <= least:
                    break
                self._domains[index] = before

    def fill(self, recipe: Recipe, seed: int) -> None:
        for index, view in self._views.items():
            domain = self._domains[index]
            generator = _generator(view, seed, index)
            if isinstance(domain, Real):
                self._fill_real(index, domain, recipe, generator)
                if recipe.columns and index in self._contracted:
                    _scale_columns(view, *self._contracted[index], recipe.columns, seed * 1009)
            else:
                domain.fill(view, generator, recipe.masks)

    def fill_like(self, examples: Sequence[Tensor], seed: int) -> None:
        """Floats shrink, each by a factor of its own, so they keep their signs and stay within their bounds."""
        most = random.Random(seed).uniform(0.6, 1.0)
        for index in self._views.keys() - self._weights:
            view, domain = self._views[index], self._domains[index]
            generator = _generator(view, seed, index)
            if isinstance(domain, Real):
                view.uniform_(most / 2, most, generator=generator).mul_(_part(examples[index], view))
                domain.keep_masked(view)
            else:
                domain.fill(view, generator, "random")
        self.copy_weights(examples)

    def copy_weights(self, examples: Sequence[Tensor]) -> None:
        for index in self._views.keys() & self._weights:
            self._views[index].copy_(_part(examples[index], self._views[index]))

    def _fill_real(self, index: int, domain: Real, recipe: Recipe, generator: torch.Generator) -> None:
        view, is_weight = self._views[index], index in self._weights
        view.normal_(0.0, domain.scale if is_weight else 1.0, generator=generator)
        # A bias of ordinary size would drown tiny inputs. A region on weights alone has nothing else to test.
        is_bias = recipe.hazard is hazards.tiny and view.ndim < 2
        if not is_weight or is_bias or len(self._weights) == len(self._views):
            recipe.hazard(view, generator)
        domain.confine(view, generator)

    def _try(self, damage: Callable[[], float]) -> float:
        """Weights of a small scale never leave (-1, 1), so they too are tried with standard noise."""
        for index, view in self._views.items():
            domain, generator = self._domains[index], torch.Generator(view.device).manual_seed(index)
            if isinstance(domain, Real):
                domain.confine(view.normal_(generator=generator), generator)
        return damage()


def _generator(view: Tensor, seed: int, index: int) -> torch.Generator:
    return torch.Generator(view.device).manual_seed(seed * 1009 + index + 1)


def _part(example: Tensor, view: Tensor) -> Tensor:
    """What of an example belongs in the view through which its input is filled."""
    part = torch.view_as_real(example.detach()) if example.is_complex() else example.detach()
    return part if part.shape == view.shape else part[tuple(map(slice, view.shape))]


def _scale_columns(view: Tensor, dim: int, sign: int, span: int, seed: int) -> None:
    generator = torch.Generator(view.device).manual_seed(seed)  # the same scales for both factors
    scales = hazards.powers_of_two((view.size(dim),), span, view, generator)
    view.movedim(dim, -1).mul_(scales if sign > 0 else scales.reciprocal())


def _contracted(inputs: dict[int, Tensor], trace: Trace) -> Iterator[tuple[int, tuple[int, int]]]:
    """For inputs behind the factors of a matrix product: the dimension summed over, and 1 or -1 for left or right."""
    positions = {id(tensor): index for index, tensor in inputs.items()}
    for step in reversed(trace.steps):
        if step.name in operators.PRODUCTS and step.name != "convolution":
            left, right = (step.arguments[key] for key in operators.PRODUCTS[step.name])
            for factor, dim, sign in ((left, -1, 1), (right, -min(2, len(right.shape)), -1)):
                source, dim = _origin(factor, dim)
                if id(source.given) in positions and source.shape[dim] > 1:
                    yield positions[id(source.given)], (dim, sign)


def _origin(value: Value, dim: int) -> tuple[Value, int]:
    """Follows a dimension, counted from the end, back through views and elementwise steps."""
    while value.step and (operators.is_view(value.step.op) or operators.is_pointwise(value.step.op)):
        step, rank = value.step, len(value.shape)
        source = step.arguments.get("self")
        order = list(step.arguments.get("dims") or range(rank)) if step.name == "permute" else list(range(rank))
        if step.name in ("t", "transpose") and rank > 1:
            one, other = step.arguments.get("dim0", 0), step.arguments.get("dim1", 1)
            order[one], order[other] = order[other], order[one]
        before = order[dim] % rank - rank
        if not isinstance(source, Value) or len(source.shape) < -before or source.shape[before] != value.shape[dim]:
            break
        value, dim = source, before
    return value, dim
