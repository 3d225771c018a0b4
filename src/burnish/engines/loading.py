"""From a bundle to what the user calls: chooses its entry, gets its kernels, and has it checked if need be."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.capture import State
from burnish.core.device import Device
from burnish.core.errors import BuildError, BurnishError, FallbackWarning
from burnish.core.precision import Precision
from burnish.core.tree import Flat
from burnish.core.verdict import Verdict
from burnish.engines import rechecking
from burnish.engines.dynamo import EagerEngine
from burnish.engines.samples import Sample
from burnish.engines.start import Model, check_outline, engine_of, hand_over
from burnish.quant import storage
from burnish.runtime import binaries, bundle, cache, missing_toolchain, threads
from burnish.runtime.bundle import Entry, Place
from burnish.runtime.optimized import Miss, Optimized, original
from burnish.runtime.skipping import SkippingEngine

UNTRUSTED = "the bundle has not passed its check on this machine"


@dataclass(frozen=True)
class Loaded:
    fast: Optimized
    entry: Entry
    differences: list[str]  # between this machine and the one on which it was judged
    verdict: Verdict | None  # None if there was no need to check it


def load(
    path: Place,
    model: Model,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    device: str | None = None,
    check: bool = False,
) -> Optimized:
    loaded = joined(path, model, args, kwargs, device, check)
    if loaded.verdict and not loaded.verdict.passed:
        message = f"{loaded.fast.report.notes[-1]} `burnish.retune` makes a plan for this machine."
        if loaded.entry.recipe.on_miss == "raise":
            raise BurnishError(message)
        warnings.warn(f"{message} Until then every call runs the original model.", FallbackWarning, stacklevel=3)
    return loaded.fast


def joined(
    path: Place,
    model: Model,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    device: str | None,
    check: bool,
) -> Loaded:
    if not callable(model):
        raise BurnishError(f"A {type(model).__name__} is not a model. Give the module or function that was optimised.")
    model, given = (
        original(model),
        None if args is None and kwargs is None else Sample.of(() if args is None else args, kwargs),
    )
    found = bundle.entries(path)
    entry = nearest(bundle.matching(found, device) if device else found, model, given)
    return threads.limited(_joined)(entry, _with_its_weights(entry, model), given, check)


def nearest(entries: Sequence[Entry], model: Model, given: Sample | None) -> Entry:
    """Of those for the model's device: one that was judged here, or else one for this architecture; the latest."""
    state, fitting, obstacles = State(model), [], []
    kinds = {tensor.device.type for tensor in Flat(tuple(given or ())).tensors}
    for entry in reversed(entries):
        made_for = entry.recipe.device
        try:
            if not entry.weights:
                check_outline(entry.recipe.outline, state.outline())
            here = Device.of(str(made_for))
        except BurnishError as obstacle:
            obstacles.append(obstacle)
            continue
        is_elsewhere = bool(kinds) and kinds != {torch.device(spec.device).type for spec in entry.recipe.contract.specs}
        distance = here.arch != made_for.arch, here.name != made_for.name, len(rechecking.differences(entry, here))
        fitting.append(((is_elsewhere, here.kind == "cpu", distance), entry))
    if not fitting:
        held = f" It holds plans for {'; '.join(entry.label for entry in entries)}." * (len(entries) > 1)
        raise BurnishError(f"{obstacles[-1]}{held}")
    return min(fitting, key=lambda each: each[0])[1]


def _with_its_weights(entry: Entry, model: Model) -> Model:
    if not isinstance(entry.weights, bundle.StoredWeights):
        return model
    if isinstance(model, nn.Module):
        model = storage.twin_from(entry.weights.verified(), model, torch.device(str(entry.recipe.device)))
    check_outline(entry.recipe.outline, State(model).outline())
    return model


def _joined(entry: Entry, model: Model, given: Sample | None, check: bool) -> Loaded:
    recipe, report = replace(entry.recipe, device=Device.of(str(entry.recipe.device))), entry.report
    differences, verdict = rechecking.differences(entry, recipe.device), None
    cache.find_temporary_folder()
    try:
        target = binaries.make_ready(entry, recipe.device)
        engine = engine_of(model, recipe)
    except BuildError as error:
        if not differences or missing_toolchain(recipe.device):
            raise
        engine, verdict = None, Verdict("rejected", f"{str(error).splitlines()[0].rstrip('.')}.")
    except BurnishError as error:
        if not differences:
            raise
        raise BurnishError(f"{error} It may matter that this machine has {'; '.join(differences)}.") from None
    else:
        differences += [f"binaries for {target}"] * bool(target)
        if engine and (differences or check or rechecking.has_failed(model, recipe, target)):
            verdict = rechecking.verdict(model, recipe, engine, given, target, afresh=check)
    if verdict:
        report = replace(report, notes=(*report.notes, _account(differences, verdict)))
    if verdict and not verdict.passed:
        binaries.put_aside(recipe)
        recipe, engine = replace(recipe, granted=Precision()), _Distrusted(model)
        report = replace(report, winner="eager", kernels=(), kernel_share=0.0)
    elif engine and recipe.skipping:
        engine = SkippingEngine(engine, recipe.contract, recipe.skipping)
    return Loaded(hand_over(model, recipe, report, engine, entry), entry, differences, verdict)


def _account(differences: Sequence[str], verdict: Verdict) -> str:
    outcome = {"passed": "passed.", "rejected": "failed.", "inconclusive": "could not be judged."}[verdict.status]
    cause = f", since this machine has {'; '.join(differences)}" * bool(differences)
    return f"The bundle was checked again{cause}. It {outcome} {verdict.reason}".strip()


class _Distrusted(EagerEngine):
    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        miss(UNTRUSTED)
        return super().__call__(tensors, args, kwargs, miss)
