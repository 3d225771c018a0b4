"""Enters Burnish's plan in the race, with or without what it would keep between calls: an arena, or CUDA graphs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from burnish.pipeline import measure, peaks
from burnish.pipeline.options import Options
from burnish.pipeline.race import EAGER, Race
from burnish.runtime.optimized import Engine
from burnish.runtime.recipe import Recipe
from burnish.search.thrift import PRICE

Assemble = Callable[[bool], tuple[Recipe, Engine]]  # it is told whether to be frugal

_BUSY = 0.9  # of a step's time


def way_to_enter(options: Options) -> Callable[[Race, str, Assemble], bool]:
    """Each returns whether the plan that entered is frugal."""
    if options.train:
        return partial(replayed_if_quicker, most_bytes=options.most_bytes)
    return partial(within_limit, most_bytes=options.most_bytes) if options.most_bytes else within_eagers_memory


def within_limit(race: Race, name: str, assemble: Assemble, most_bytes: int) -> bool:
    race.enter(name, *assemble(False))
    if is_over := (race.peak(name) or 0) > most_bytes:
        race.enter(name, *assemble(True))
    return is_over


def within_eagers_memory(race: Race, name: str, assemble: Assemble) -> bool:
    """An arena is as large at the end of a call as at its fullest. Where that matters, the plan runs without."""
    recipe, engine = assemble(False)
    race.enter(name, recipe, engine)
    if any(graph.cuda_graph and graph.variant for graph in recipe.graphs.values()):
        return False  # eager's peak is for one size of many
    peak, eagers = race.peak(name), race.peak(EAGER)
    if peak is None or eagers is None or peak <= peaks.tolerated(eagers):
        return False
    packed = peaks.packed_bytes(recipe)
    worthwhile = (peak + packed + eagers) / 2  # a frugal plan that holds more than this is not worth its time
    if peak - packed <= peaks.tolerated(eagers) or peaks.least_bytes(recipe) + packed > worthwhile:
        return False
    del recipe, engine
    race.enter(name, *assemble(True))
    if (race.peak(name) or peak) <= worthwhile:
        return True
    race.enter(name, *assemble(False))
    return False


def replayed_if_quicker(race: Race, name: str, assemble: Assemble, most_bytes: int | None) -> bool:
    """For training, where graphs keep all that a step saves."""
    recipe, engine = assemble(True)
    race.enter(name, recipe, engine)
    if recipe.device.kind != "cuda" or name not in race.entrants:
        return True
    plain = race.pace(name)
    steps = sum(len(graph.plan.steps) for graph in recipe.graphs.values() if graph.frugal)  # the rest are untuned
    if not measure.may_wait_for_launches(plain.seconds, steps):
        return True
    del recipe, engine
    race.enter(name, *assemble(False))
    # A training loop has other work for the host. So if the step alone keeps that busy, a tie goes to the graphs.
    margin = 1 + PRICE if plain.host_seconds > _BUSY * plain.seconds else 1 / (1 + PRICE)
    if race.pace(name).seconds < margin * plain.seconds and (race.peak(name) or 0) <= (most_bytes or math.inf):
        return False
    race.enter(name, *assemble(True))
    return True
