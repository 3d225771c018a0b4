"""Lets someone else read the settings of a candidate, and change them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.proposer import Compiler
from burnish.compiler.recipes import recipes_for
from burnish.compiler.schedule import Schedule, model_of
from burnish.core.errors import BurnishError
from burnish.core.problem import Candidate, Problem


def spelled_out(problem: Problem, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings with every default written in, and what else each choice could be."""
    known = Settings.from_json(settings)
    compiled = compile_problem(problem, known)
    schedules = {kernel.name: kernel.program.schedule for kernel in compiled.kernels}
    choices = {"recipe": recipes_for(problem), "against": list(compiled.choices)}
    return replace(known, schedules=schedules).to_json() | {"choices": choices}


def amended(problem: Problem, settings: Mapping[str, Any], change: Mapping[str, Any]) -> Candidate:
    """With another's change to `spelled_out` settings. Another recipe or fusion starts from default schedules."""
    old = Settings.from_json(settings)
    _among(change, ("recipe", "against", "schedules", "choices"), "setting")
    (recipe,) = _among([change.get("recipe", old.recipe)], recipes_for(problem), "recipe")
    fusions = compile_problem(problem, Settings(recipe)).choices + old.against
    against = tuple(sorted(_among(change.get("against", old.against), fusions, "choice of fusion")))
    new = old if (recipe, against) == (old.recipe, old.against) else Settings(recipe, against)
    kernels = {kernel.name: kernel for kernel in compile_problem(problem, new).kernels}
    changes = change.get("schedules", {})
    for name in _among(changes, kernels, "kernel", Mapping):
        schedule = _turned(kernels[name].program.schedule, changes[name])
        if not model_of(problem.device).fits(kernels[name].nest, schedule):
            raise BurnishError(f"That schedule of {name} does not fit the device. Use smaller tiles.")
        new = replace(new, schedules={**new.schedules, name: schedule})
    return Candidate(compile_problem(problem, new).plan, Compiler.name, new.to_json())


def _among(names: Any, known: Collection[str], noun: str, kind: Any = Mapping | list | tuple) -> list[str]:
    choice = f"Use one of {', '.join(dict.fromkeys(known))}." if known else "There is none here."
    if not isinstance(names, kind):
        raise BurnishError(f"{names!r} does not name each {noun} as the settings do. {choice}")
    if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
        raise BurnishError(f"{unknown[0]!r} is no {noun}. {choice}")
    return list(names)


def _turned(schedule: Schedule, knobs: Any) -> Schedule:
    for name in _among(knobs, asdict(schedule), "knob", Mapping):
        kind, least = type(getattr(schedule, name)), int(getattr(Schedule(), name) > 0)
        if type(knobs[name]) is not kind or not least <= knobs[name] <= 1 << 24:
            raise BurnishError(f"The knob {name} is {knobs[name]!r}. Give a value like {getattr(schedule, name)!r}.")
    return replace(schedule, **knobs)
