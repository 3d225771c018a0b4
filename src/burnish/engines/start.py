"""From a recipe, fresh or saved, to what the user calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from burnish.capture import Inexpressible, Pieces, State, export
from burnish.core.errors import BurnishError
from burnish.core.report import Report
from burnish.core.sizes import Variant, spec_at, typical
from burnish.core.tree import builder
from burnish.engines.dynamo import DynamoEngine, TrainingEngine, baseline_engine, renew
from burnish.engines.exported import ExportEngine
from burnish.engines.samples import as_when_tuned, importable
from burnish.engines.varying import VaryingEngine
from burnish.engines.warming import warm_up
from burnish.runtime.bundle import Entry
from burnish.runtime.optimized import Engine, Guarded, Optimized, refresh_after_loading
from burnish.runtime.recipe import Export, Recipe

Model = Callable[..., Any]


def hand_over(
    model: Model, recipe: Recipe, report: Report, engine: Engine | None, source: Entry | None = None
) -> Optimized:
    renew(engine)
    guarded = Guarded(model, recipe, engine, recipe.on_miss) if engine else None
    if guarded and recipe.frozen:
        refresh_after_loading(guarded, State(model).modules)
    return Optimized(model, recipe, report, guarded, partial(warm_up, model, recipe, guarded), source)


def dynamo_engine(model: Model, recipe: Recipe, pieces: Pieces | None = None) -> DynamoEngine:
    if recipe.contract.trains:
        return TrainingEngine(model, recipe, pieces)
    return (VaryingEngine if recipe.contract.ranges else DynamoEngine)(model, recipe, pieces)


def engine_of(model: Model, recipe: Recipe) -> Engine | None:
    if recipe.export:
        is_same = State(model).fingerprint() == recipe.export.fingerprint
        classes: dict[str, type] = {}
        for variant, saved in {
            graph.variant: graph.export or recipe.export for graph in recipe.graphs.values()
        }.items():
            found = importable(saved.results) if is_same else None
            classes |= _retrace(model, recipe, saved, variant) if found is None else found
        return ExportEngine(model, recipe, classes)
    if recipe.graphs:
        return dynamo_engine(model, recipe)
    return baseline_engine(model, recipe) if recipe.baseline else None


def check_outline(saved: Mapping[str, str], found: Mapping[str, str]) -> None:
    for path in {**saved, **found}:
        if saved.get(path) != found.get(path):
            was, now = (outline.get(path, "absent") for outline in (saved, found))
            raise _wrong_model(f"{path or 'the model'} was {was}, and is now {now}")


def _retrace(model: Model, recipe: Recipe, saved: Export, variant: Variant | None) -> Mapping[str, type]:
    """Something in the model's code or settings differs. It is the same model if it has the same plan."""
    contract = recipe.contract
    if (classes := importable(contract.arguments)) is None:
        raise _wrong_model("its code or settings differ, and the classes of its arguments cannot be imported")
    with as_when_tuned(contract):
        symbols = variant.symbols if variant else ()
        specs: list[Any] = [spec_at(spec, typical(symbols)) for spec in contract.specs]
        tensors = [
            torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device) for spec in specs
        ]
        args, kwargs = builder(contract.arguments, classes)(tensors)
        try:
            exported = export(model, args, kwargs, saved.results, contract.specs, symbols)
        except Inexpressible as obstacle:
            raise _wrong_model(str(obstacle)) from None
    is_same = exported.variant == variant if variant else exported.plan.key in recipe.graphs
    if not is_same or exported.held != saved.held:
        hint = " (it is in training mode: call eval())" * getattr(model, "training", False)
        raise _wrong_model(f"this one computes something else{hint}")
    return exported.classes


def _wrong_model(difference: str) -> BurnishError:
    return BurnishError(f"The bundle was made for another model: {difference}. Give that model, or optimise this one.")
