"""Chooses, among the graphs that are right for a call's sizes, the one that was tuned for the nearest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

from burnish.core.sizes import Sizes, distance, typical
from burnish.runtime.recipe import Graph

UNTRACED = "the model takes a path at these sizes that was not traced"
_REMEMBERED_SIZES = 1 << 12

T = TypeVar("T")


def nearest(graphs: Iterable[Graph], sizes: Sizes) -> Graph | None:
    def gap(graph: Graph) -> float:
        tuned = typical(graph.plan.symbols)
        return distance(tuned, {name: sizes[name] for name in tuned})

    return min((graph for graph in graphs if graph.variant and graph.variant.admits(sizes)), key=gap, default=None)


def remembering(choose: Callable[[Sizes], T]) -> Callable[[Sizes], T]:
    cached = lru_cache(_REMEMBERED_SIZES)(lambda *items: choose(dict(items)))
    return lambda sizes: cached(*sizes.items())
