"""From a recipe, fresh or saved, to what the user calls."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from burnish.capture import Inexpressible, Pieces, State, export
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.report import Report
from burnish.core.sizes import Variant, spec_at, typical
from burnish.core.tree import Tree, builder
from burnish.engines.dynamo import DynamoEngine, UnderDynamo, baseline_engine
from burnish.engines.exported import ExportEngine
from burnish.engines.varying import VaryingEngine
from burnish.runtime import build, bundle
from burnish.runtime.optimized import Engine, Guarded, Optimized, refresh_after_loading
from burnish.runtime.recipe import Export, Recipe
from burnish.runtime.skipping import SkippingEngine

Model = Callable[..., Any]


def hand_over(model: Model, recipe: Recipe, report: Report, engine: Engine | None) -> Optimized:
    if isinstance(inner := engine.inner if isinstance(engine, SkippingEngine) else engine, UnderDynamo):
        inner.renew()
    guarded = Guarded(model, recipe, engine, recipe.on_miss) if engine else None
    if guarded and recipe.frozen:
        refresh_after_loading(guarded, State(model).modules)
    return Optimized(model, recipe, report, guarded)


def load(path: str | os.PathLike[str], model: Model) -> Optimized:
    if not callable(model):
        raise BurnishError(f"A {type(model).__name__} is not a model. Give the module or function that was optimised.")
    recipe, report = bundle.read(path)
    state = State(model)
    _check_outline(recipe.outline, state.outline())
    recipe = replace(recipe, device=_device(recipe))
    for graph in recipe.graphs.values():
        build(graph.plan, recipe.device)
    engine = _engine(model, recipe, state)
    if engine and recipe.skipping:
        engine = SkippingEngine(engine, recipe.contract, recipe.skipping)
    return hand_over(model, recipe, report, engine)


def dynamo_engine(model: Model, recipe: Recipe, pieces: Pieces | None = None) -> DynamoEngine:
    return (VaryingEngine if recipe.contract.ranges else DynamoEngine)(model, recipe, pieces)


def _engine(model: Model, recipe: Recipe, state: State) -> Engine | None:
    if recipe.export:
        is_same = state.fingerprint() == recipe.export.fingerprint
        classes: dict[str, type] = {}
        for variant, saved in {
            graph.variant: graph.export or recipe.export for graph in recipe.graphs.values()
        }.items():
            found = _classes(saved.results) if is_same else None
            classes |= _retrace(model, recipe, saved, variant) if found is None else found
        return ExportEngine(model, recipe, classes)
    if recipe.graphs:
        return dynamo_engine(model, recipe)
    return baseline_engine(model, recipe) if recipe.baseline else None


def _check_outline(saved: Mapping[str, str], found: Mapping[str, str]) -> None:
    for path in {**saved, **found}:
        if saved.get(path) != found.get(path):
            was, now = (outline.get(path, "absent") for outline in (saved, found))
            raise _wrong_model(f"{path or 'the model'} was {was}, and is now {now}")


def _device(recipe: Recipe) -> Device:
    made_for, here = recipe.device, Device.of(str(recipe.device))
    if recipe.kernels and here.arch != made_for.arch:
        raise BurnishError(
            f"The bundle's kernels are for {made_for.name} ({made_for.arch}), and this is {here.name} ({here.arch}). "
            "Optimise the model on this machine."
        )
    return here


def _retrace(model: Model, recipe: Recipe, saved: Export, variant: Variant | None) -> Mapping[str, type]:
    """Something in the model's code or settings differs. It is the same model if it has the same plan."""
    contract = recipe.contract
    if (classes := _classes(contract.arguments)) is None:
        raise _wrong_model("its code or settings differ, and the classes of its arguments cannot be imported")
    with ExitStack() as settings:
        for kind, dtype in contract.autocast.items():
            settings.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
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


def _classes(tree: Tree) -> dict[str, type] | None:
    try:
        return {node.cls: pkgutil.resolve_name(node.cls) for node in tree.walk() if node.cls}
    except (ImportError, AttributeError, ValueError):
        return None


def _wrong_model(difference: str) -> BurnishError:
    return BurnishError(f"The bundle was made for another model: {difference}. Give that model, or optimise this one.")
