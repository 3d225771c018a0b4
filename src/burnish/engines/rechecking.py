"""A plan is known to be right where it was judged. Anywhere else the judge is asked again, before it is trusted."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from burnish.capture import State
from burnish.core.codec import decode, encode
from burnish.core.device import Device
from burnish.core.errors import BurnishError, first_line
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.core.precision import Precision
from burnish.core.verdict import Verdict
from burnish.core.versions import versions
from burnish.engines.samples import NeedsExample, Sample, borrowed, samples
from burnish.runtime import cache, missing_toolchain, toolchain
from burnish.runtime.bundle import Entry
from burnish.runtime.optimized import Engine, Guarded
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Recipe

_PACKAGES = {"cpu": ("torch", "burnish"), "cuda": ("torch", "burnish", "triton", "cuda")}
_DRAWN = 3  # samples that also get fresh draws, each of which costs a run in float64
_REMEDY = "Give `load` an example call."


def differences(entry: Entry, device: Device) -> list[str]:
    """How this machine differs from the one on which it was judged, each as "torch 2.13.0, not 2.11.0"."""
    there, here, made_for = entry.report.versions, versions(), entry.recipe.device
    pairs = [(f"{device.name} ({device.arch})", f"{made_for.name} ({made_for.arch})", "")]
    pairs += [(str(here.get(name)), str(there.get(name)), f"{name} ") for name in _PACKAGES[device.kind]]
    return [f"{label}{now}, not {was}" for now, was, label in pairs if now != was]


def verdict(
    model: Callable[..., Any], recipe: Recipe, engine: Engine, given: Sample | None, target: str, afresh: bool
) -> Verdict:
    """It is remembered where the cache can be written. `target` is that of the binaries that run."""
    real, made_up = _names(model, recipe, target)
    if not afresh:
        known = _recalled(real)
        if given is None:  # made-up arguments must not overrule what a real call has shown
            known = known or _recalled(made_up)
        if known and (known.passed or given is None):
            return known
    found = _judged(model, recipe, engine, given)
    with suppress(BurnishError, OSError):
        if found.passed or (given and found.status == "rejected"):
            with cache.replacing(_record(real if given else made_up)) as scratch:
                scratch.write_text(json.dumps(encode(Verdict(found.status, found.reason))))
        elif found.status == "rejected":
            for name in (real, made_up):
                if (known := _recalled(name)) and known.passed:
                    _record(name).unlink()
    return found


def has_failed(model: Callable[..., Any], recipe: Recipe, target: str) -> bool:
    """On a real call on this machine, with no such pass since."""
    with suppress(BurnishError, OSError):
        if _record("").exists() and (known := _recalled(_names(model, recipe, target)[0])):
            return not known.passed
    return False


def _names(model: Callable[..., Any], recipe: Recipe, target: str) -> tuple[str, str]:
    """Of the records of checks on real calls, and on made-up ones."""
    tools = target or missing_toolchain(recipe.device) or toolchain(recipe.device)
    key = digest(encode(recipe), versions(), tools, State(model).fingerprint())
    return f"{key}-real", f"{key}-made-up"


def _record(name: str) -> Path:
    return home() / "checked" / name


def _recalled(name: str) -> Verdict | None:
    with suppress(BurnishError, OSError, ValueError):
        return decode(json.loads(_record(name).read_bytes()), Verdict)
    return None


def _judged(model: Callable[..., Any], recipe: Recipe, engine: Engine, given: Sample | None) -> Verdict:
    """The errors that are reported are those on the first sample."""
    guarded, verdicts = Guarded(model, recipe, engine, "count"), []
    try:
        for number, sample in enumerate(samples(recipe, given)):
            verdicts.append(_on_sample(guarded, sample, sample is not given, number < _DRAWN))
            if not verdicts[-1].passed:
                return verdicts[-1]
    except NeedsExample as obstacle:
        return Verdict("inconclusive", f"{str(obstacle)[0].upper()}{str(obstacle)[1:]}. {_REMEDY * (not given)}")
    except Exception as error:  # not every model runs under the judge's eye
        return Verdict("inconclusive", f"The check stopped with {first_line(error)}.")
    return verdicts[0]


def _on_sample(guarded: Guarded, sample: Sample, is_made_up: bool, draws: bool) -> Verdict:
    from burnish.judge import Backward, check_callables

    model, recipe, name = guarded.model, guarded.recipe, "bundle"
    precision = recipe.contract.precision if recipe.granted == Precision() else recipe.granted
    with permitting(recipe.granted), borrowed(model, sample, recipe, is_made_up) as snapshot:
        guarded.misses.counts.clear()  # earlier draws may have taken branches that no sample does
        reference = MethodType(_in_eager, model)  # the judge finds a method's module
        candidate: Callable[..., Any] = guarded
        if recipe.contract.trains:
            backward = Backward(State(model).leaves, from_loss=True)
            reference, candidate = MethodType(backward.shown, reference), partial(backward.shown, guarded)
        with suppress(Exception):  # which the judge will meet again, and report
            candidate(*sample.args, **sample.kwargs)
        snapshot.restore()
        if reason := next(iter(guarded.misses.counts), None):  # the model would be compared with itself
            remedy = _REMEDY * is_made_up
            return Verdict("inconclusive", f"The check's call lies outside the plan: {reason}. {remedy}".strip())
        undrawn = [] if draws else [name]
        terms: dict[str, Any] = {"own_inputs_only": undrawn, "precision": precision, "own_floats": recipe.own_floats}
        return check_callables(reference, {name: candidate}, *sample, **terms)[name]


def _in_eager(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return model(*args, **kwargs)
