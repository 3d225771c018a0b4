"""Fresh inputs, drawn in place on the device from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from burnish.judge import domains, hazards, operators, uses
from burnish.judge.domains import Bound, Masks, Real
from burnish.judge.hazards import Hazard
from burnish.judge.internals import Mode
from burnish.judge.subject import Subject
from burnish.judge.trace import Trace


@dataclass(frozen=True)
class Recipe:
    name: str  # completes "On ..."
    hazard: Hazard = hazards.signed
    masks: Masks = "random"
    columns: int = 0  # columns are scaled by up to so many binades either way, and the other factor makes up for it
    opposes: bool = False  # weights and right factors are positive, and all else is negative


SIGNED = Recipe("signed inputs")
_LONE_NAN = Recipe("inputs with one NaN", hazards.lone_nan)
_NANS = Recipe("inputs with NaN", hazards.nans, masks="padded")
_INFINITIES = Recipe("inputs with infinities", hazards.infinities)
_OPPOSED = Recipe("factors of opposite signs", opposes=True)
_TINY = Recipe("tiny inputs", hazards.tiny)
_HIDDEN = Recipe("masks that hide a whole row", masks="whole rows")
_PADDED = Recipe("padded masks", masks="padded")
_COLUMNS = (Recipe("columns of very mixed scale", columns=20), Recipe("columns of mixed scale", columns=13))
ONE_BAND = Recipe("one band of huge rows", hazards.one_band)
BANDED = Recipe("rows of many hostile kinds", hazards.banded, masks="whole rows")
_SEPARATE = (
    SIGNED,
    _TINY,
    Recipe("huge inputs", hazards.huge),
    Recipe("inputs far above zero", hazards.above),
    Recipe("inputs far below zero", hazards.below),
    Recipe("heavy-tailed inputs and padded masks", hazards.heavy, masks="padded"),
    Recipe("rows of mixed scale", hazards.rows),
    Recipe("inputs with ties", hazards.ties, masks="whole rows"),
)
_DEEP = 5  # layers
_DEEP_BIAS = 0.25  # many biases of the signal's own size would drown it


class Draws:
    """Made while the subject's inputs hold the example, from the trace of a run on it."""

    def __init__(self, subject: Subject, trace: Trace) -> None:
        weights = subject.weights
        plain = {index: tensor for index, tensor in enumerate(subject.inputs) if operators.is_plain(tensor)}
        self._views = {index: domains.drawable(tensor) for index, tensor in plain.items()}
        self._domains = domains.infer(self._views, trace)
        # A region on weights alone has nothing else to test, so there they take the hazards.
        self._weights, self._only_weights = weights, weights >= plain.keys()
        self._has_own_floats = subject.has_own_floats
        self._contracted = dict(uses.contracted(plain, trace))
        self._roles = uses.roles(plain, trace)
        for index in plain if domains.takes_any_indices(trace) else ():
            self._domains[index] = domains.loosened(self._domains[index], self._roles[index], index in weights)
        for index, view in self._views.items():
            self._domains[index] = domains.as_saved(self._domains[index], view, self._roles[index])
        self._has_products = any(operators.has_products(step.op) for step in trace.steps)
        self._has_maxima = any(word in step.name for step in trace.steps for word in ("max", "logsumexp"))
        self._layers = [index for index in weights & self._reals().keys() if self._is_factor(index)]
        self._is_deep = len(self._layers) >= _DEEP
        for index, domain in self._reals().items():
            is_kept = subject.keeps_triangles and index not in weights and not plain[index].is_complex()
            scale = domain.scale or (_DEEP_BIAS if self._is_deep else 1.0)
            structure = domains.structure(self._views[index]) if is_kept else ()
            self._domains[index] = replace(domain, scale=scale, structure=structure)

    def recipes(self, few: bool) -> list[Recipe]:
        """With `few`, hazards share a draw. NaN never does: it may send a kernel down its careful path."""
        if not self._reals() or self._has_own_floats:
            return [SIGNED, _HIDDEN, _PADDED]
        columns = _COLUMNS if len({sign for _, sign in self._contracted.values()}) == 2 else ()
        specials = [_NANS, _LONE_NAN if self._has_products else _INFINITIES]  # after a product, infinity is as NaN
        if self._has_products and self._has_maxima and not self._is_deep:  # no other draw makes all products negative
            specials.insert(0, _OPPOSED)
        return [BANDED, _TINY, *columns[:1], *specials] if few else [*_SEPARATE, *columns, *specials]

    def find_bounds(self, damage: Callable[[], float]) -> None:
        """Frees floats from their examples' bounds, unless the function then does more `damage`: NaN, or an error.

        Weights that have the same use are freed together, so the runs do not grow with a model's depth.
        """
        groups: dict[object, dict[int, Real]] = {}
        for index, domain in self._reals().items():
            roles = frozenset(self._roles[index])
            if any(key == "running_var" for _, key in roles):
                self._domains[index] = replace(domain, bound="positive")
            elif domain.bound != "none":
                kind = (roles, domain.was_nonnegative) if index in self._weights else index
                groups.setdefault(kind, {})[index] = domain
        cautious = dict(self._domains)
        for group in groups.values():
            self._bind(group, "none")
        if not groups or not self._try(damage):
            return
        self._domains = cautious
        least = self._try(damage)
        for group in groups.values():
            bounds: list[Bound] = ["none", "positive"] if next(iter(group.values())).was_nonnegative else ["none"]
            for bound in bounds:
                self._bind(group, bound)
                if self._try(damage) <= least:
                    break
                self._domains |= group

    def balance(self, run: Callable[[Mode], object]) -> None:
        """Finds scales for a deep model's weights at which every layer shows in the result."""
        if not self._is_deep or self._only_weights:
            return
        self.fill(SIGNED, 0)
        run(balance := uses.Balance({index: self._views[index] for index in self._layers}))
        reals = self._reals()
        for index, factor in balance.factors.items():
            self._domains[index] = replace(reals[index], scale=reals[index].scale * float(factor))

    def fill(self, recipe: Recipe, seed: int) -> None:
        for index, view in self._views.items():
            domain = self._domains[index]
            generator = _generator(view, seed, index)
            if isinstance(domain, Real):
                self._fill_real(index, domain, recipe, generator)
                if recipe.columns and index in self._contracted:
                    _scale_columns(view, *self._contracted[index], recipe.columns, seed * 1009)
                    domain.keep_structure(view)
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
                domain.keep_structure(view)
            else:
                domain.fill(view, generator, "random")
        self.copy_weights(examples)

    def copy_weights(self, examples: Sequence[Tensor]) -> None:
        for index in self._views.keys() & self._weights:
            self._views[index].copy_(_part(examples[index], self._views[index]))

    def _fill_real(self, index: int, domain: Real, recipe: Recipe, generator: torch.Generator) -> None:
        view, is_weight = self._views[index], index in self._weights
        view.normal_(0.0, domain.scale if is_weight or self._has_own_floats else 1.0, generator=generator)
        if is_weight and self._is_deep and domain.bound == "positive":  # a few variances near 0 would hide the rest
            view.abs_().add_(domain.scale / 4)
        # A bias of ordinary size would drown tiny inputs.
        if not is_weight or self._only_weights or (recipe.hazard is hazards.tiny and view.ndim < 2):
            recipe.hazard(view, generator)
        if recipe.opposes:
            is_right = any(key in operators.PRODUCTS.get(name, ())[1:] for name, key in self._roles[index])
            view.abs_().mul_(1 if is_right or (is_weight and not self._only_weights) else -1)
        domain.confine(view, generator, keeps_scale=is_weight and not self._only_weights)

    def _try(self, damage: Callable[[], float]) -> float:
        """Weights of a small scale never leave (-1, 1), so those that will take hazards are tried with plain noise."""
        for index, domain in self._reals().items():
            tried = replace(domain, scale=1.0) if self._only_weights else domain
            self._fill_real(index, tried, SIGNED, _generator(self._views[index], 0, index))
        return damage()

    def _reals(self) -> dict[int, Real]:
        return {index: domain for index, domain in self._domains.items() if isinstance(domain, Real)}

    def _bind(self, group: dict[int, Real], bound: Bound) -> None:
        self._domains |= {index: replace(domain, bound=bound) for index, domain in group.items()}

    def _is_factor(self, index: int) -> bool:
        """Of one product. The weights of a recurrence keep their scale, since a larger one leads to chaos."""
        roles = self._roles[index]
        return len(roles) == 1 and roles[0][1] in operators.PRODUCTS.get(roles[0][0], ())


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
