"""Calls that reach each graph of a recipe, for when the user's own are not at hand."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.capture import Snapshot
from burnish.core.errors import BurnishError, first_line
from burnish.core.likeness import Likeness
from burnish.core.plan import Spec
from burnish.core.sizes import Sizes, spec_at, typical, volume
from burnish.core.tree import Flat, Tree, builder
from burnish.runtime.guards import Contract
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Recipe


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: Any, kwargs: Any) -> Sample:
        if not isinstance(args, tuple | list | Tensor):
            raise BurnishError(
                f"`args` is a {type(args).__name__}. Give a tuple, such as (x,), and keywords in `kwargs`."
            )
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise BurnishError(f"`kwargs` is a {type(kwargs).__name__}. Give a dict from names to values.")
        return Sample((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs))


class NeedsExample(BurnishError):
    """No call could be made up."""


def likeness(tensor: Tensor) -> Likeness:
    """Each column of a table of indices may have its own bound, and on a GPU one bad index ends the process."""
    with suppress(RuntimeError, TypeError):  # a dtype that PyTorch can hardly compute with
        found = Likeness.of(tensor)
        if tensor.is_floating_point() or tensor.is_complex() or tensor.ndim < 2 or not tensor.numel():
            return found
        values = tensor if tensor.itemsize == 1 or tensor.dtype.is_signed else tensor.long()  # uint16 has no `amax`
        dims = range(tensor.ndim)
        bound = min(int(values.amax([other for other in dims if other != dim]).min()) for dim in dims)
        return replace(found, high=min(found.high, max(bound, found.low + 1)))
    return Likeness.usual(Spec.of(tensor))


def samples(recipe: Recipe, given: Sample | None) -> Iterator[Sample]:
    """The user's call, if there is one. Where sizes vary, one for each bucket follows it, the smallest first."""
    contract, values = recipe.contract, recipe.values
    if given:
        yield given
        if not contract.ranges:
            return
    flat = Flat(tuple(given or ()))
    if not values:
        is_like = [tensor.dtype for tensor in flat.tensors] == [spec.dtype for spec in contract.specs]
        values = tuple(map(likeness, flat.tensors) if is_like else map(Likeness.usual, contract.specs))
    if contract.arguments.opaque or (classes := importable(contract.arguments, flat.classes)) is None:
        raise NeedsExample("Burnish cannot build the classes of the model's arguments")
    for sizes in _sizes(recipe):
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            tensors = [each.draw(spec_at(spec, sizes)) for each, spec in zip(values, contract.specs, strict=True)]
        yield Sample(*builder(contract.arguments, classes)(tensors))


def importable(tree: Tree, known: Mapping[str, type] | None = None) -> dict[str, type] | None:
    try:
        names = {node.cls for node in tree.walk() if node.cls}
        return {name: (known or {}).get(name) or pkgutil.resolve_name(name) for name in names}
    except (ImportError, AttributeError, ValueError):
        return None


@contextmanager
def as_when_tuned(contract: Contract) -> Iterator[None]:
    """Under those of the example's settings that a program may switch on only around its calls."""
    with ExitStack() as settings, permitting(contract.precision):
        for kind, dtype in contract.autocast.items():
            settings.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


@contextmanager
def borrowed(model: Callable[..., Any], sample: Sample, recipe: Recipe, is_made_up: bool) -> Iterator[Snapshot]:
    """Runs the model once, to learn what a call changes. In the end that is put back, with the random state."""
    snapshot = Snapshot(model, *sample)
    cards: Sequence[int] = [recipe.device.index] if recipe.device.kind == "cuda" else []
    with torch.random.fork_rng(cards), torch.no_grad(), as_when_tuned(recipe.contract):
        try:
            try:
                with snapshot.watching():
                    model(*sample.args, **sample.kwargs)
            except Exception as error:
                if not is_made_up:
                    raise
                raise NeedsExample(f"on made-up arguments the model fails with {first_line(error)}") from error
            snapshot.restore()
            yield snapshot
        finally:
            snapshot.restore()


def _sizes(recipe: Recipe) -> list[Sizes]:
    middle = {each.symbol: math.isqrt(each.counts[0] * each.counts[-1]) for each in recipe.contract.ranges}
    found = [
        middle | typical(graph.variant.symbols) | typical(graph.plan.symbols)
        for graph in recipe.graphs.values()
        if graph.variant
    ]
    return sorted({tuple(sizes.values()): sizes for sizes in found or [middle]}.values(), key=volume)
