"""Lets someone else read the settings of a candidate, and change them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.pieces import pieces_of
from burnish.compiler.proposer import Compiler
from burnish.compiler.rewrite import rewritten
from burnish.compiler.schedule import Schedule
from burnish.compiler.spellings import forms
from burnish.core.errors import BurnishError
from burnish.core.problem import Candidate, Problem


def spelled_out(problem: Problem, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings with every default written in, and what else each choice could be."""
    known = Settings.from_json(settings)
    compiled = compile_problem(problem, known)
    schedules = {kernel.name: kernel.program.schedule for kernel in compiled.kernels}
    pieces = pieces_of(problem, known.rewrites)
    choices = {"recipe": pieces.options[0], "against": list(compiled.choices)}
    choices["rewrites"] = list(_rules(problem))
    others = pieces.recipes(known.recipe, known.other_recipes)[1:]
    return replace(known, schedules=schedules, other_recipes=others).to_json() | {"choices": choices}


def amended(problem: Problem, settings: Mapping[str, Any], change: Mapping[str, Any]) -> Candidate:
    """With another's change to `spelled_out` settings. Any but a change of schedules starts from default ones."""
    old = Settings.from_json(settings)
    _among(change, (*asdict(old), "choices"), "setting")
    allowed = _among(change.get("rewrites", old.rewrites), _rules(problem) + old.rewrites, "rewrite")
    rules = _rules(problem, allowed)
    pieces = pieces_of(problem, rules)
    if rules != old.rewrites:  # the products and the nests are others now
        old = Settings(old.recipe if old.recipe in pieces.options[0] else pieces.options[0][0], rewrites=rules)
    (recipe,) = _among([change.get("recipe", old.recipe)], pieces.options[0], "recipe")
    others = _other_recipes(change.get("other_recipes", old.other_recipes), pieces.options[1:])
    new = Settings(recipe, old.against, rewrites=rules, other_recipes=others)
    fusions = compile_problem(problem, new).choices + old.against
    new = replace(new, against=tuple(sorted(_among(change.get("against", old.against), fusions, "choice of fusion"))))
    if (pieces.recipes(recipe, others), new.against) == (pieces.recipes(old.recipe, old.other_recipes), old.against):
        new = old
    kernels = {kernel.name: kernel for kernel in compile_problem(problem, new).kernels}
    changes = change.get("schedules", {})
    for name in _among(changes, kernels, "kernel", Mapping):
        schedule = _turned(kernels[name].program.schedule, changes[name])
        if not kernels[name].fits(problem.device, schedule):
            raise BurnishError(f"That schedule of {name} does not fit the device. Use smaller tiles.")
        new = replace(new, schedules={**new.schedules, name: schedule})
    return Candidate(compile_problem(problem, new).plan, Compiler.name, new.to_json())


def _rules(problem: Problem, allowed: Collection[str] | None = None) -> tuple[str, ...]:
    """Those that apply: of the region's spellings, or else of algebra."""
    if spellings := forms(problem):
        return tuple(rule for rules in spellings for rule in rules if allowed is None or rule in allowed)
    return (rewritten(problem) if allowed is None else rewritten(problem, allowed)).rules


def _other_recipes(names: Any, options: list[list[str]]) -> tuple[str, ...]:
    known = _among(names, [recipe for each in options for recipe in each], "recipe of another product", list | tuple)
    if len(known) > len(options):
        raise BurnishError(f"other_recipes names {len(known)} recipes, for {len(options)} other products.")
    return tuple(_among([name], each, "recipe of that product")[0] for name, each in zip(known, options, strict=False))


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
