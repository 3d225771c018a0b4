"""Reads back from a bundle what the user asked for, so that the same can be tuned on another machine."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from burnish.capture import State
from burnish.core.errors import BurnishError
from burnish.core.tree import Flat
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.pipeline.ranges import argument_paths
from burnish.runtime import bundle
from burnish.runtime.guards import Contract


def options_of(path: bundle.Place, model: Any, args: Any, kwargs: Any, budget: float | str) -> Options:
    """Those of its latest entry for this kind of device, or else of its latest."""
    example = Example(model, args, kwargs)
    entry = max(reversed(bundle.entries(path)), key=lambda each: each.recipe.device.kind == example.device.kind)
    recipe, report = entry.recipe, entry.report
    if entry.weights:
        raise BurnishError(f"{path} holds quantised weights. Optimise the model with `weights` here, and add that.")
    bundle.check_same_model(recipe.outline, State(example.model).outline(), f"The bundle {path} and what was given")
    ranks = [tensor.ndim for tensor in Flat((example.args, example.kwargs)).tensors]
    if ranks != (wanted := [len(spec.shape) for spec in recipe.contract.specs]):
        raise BurnishError(
            f"The example's tensors have {ranks} dimensions, and those that made the bundle had {wanted}. "
            "Give a call like that one, or optimise the model afresh."
        )
    names, skipping = [each[-1] for each in argument_paths(example)], recipe.skipping
    return Options(
        budget,
        recipe.frozen,
        recipe.on_miss,
        force=report.best_pytorch is None,
        precision=report.precision,
        dynamic=_dynamic(recipe.contract, names),
        skip_padding="~" * skipping.marks_padding + names[skipping.mask] if skipping else None,
        train=recipe.contract.trains,
        memory=report.flags.get("memory"),
    )


def _dynamic(contract: Contract, names: list[str]) -> dict[str | int, str] | None:
    """A range that came from a sample has a name such as "x.shape[0]", which `dynamic` would not take."""
    ranges = {each.size: replace(each, name=re.sub(r"\W+|^(?=\d)", "_", each.name)) for each in contract.ranges}
    return {
        name: ", ".join(str(ranges[size]) if isinstance(size, str) else "_" for size in spec.shape)
        for name, spec in zip(names, contract.specs, strict=True)
        if any(isinstance(size, str) for size in spec.shape)
    } or None
