"""What was tried for one problem, in the words of a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from burnish.core.origin import origin
from burnish.core.plan import op_names
from burnish.core.problem import Candidate, Problem
from burnish.core.report import SearchReport, Tried
from burnish.search.history import History
from burnish.search.node import Node

Knobs = dict[tuple[str, ...], Any]  # settings, by their paths


def of_history(history: History, count: int, sizes: str, winner: Candidate | None) -> SearchReport:
    attempts, reference = history.attempts, history.problem.reference
    places = {attempt.candidate.plan.key: place for place, attempt in enumerate(attempts)}
    knobs = [dict(_flattened(attempt.candidate.settings)) for attempt in attempts]
    telling, moments, candidates = _varied(knobs), history.moments, []
    for attempt, own in zip(attempts, knobs, strict=True):
        candidate, parent = attempt.candidate, places.get(attempt.candidate.parent)
        change = _change({} if parent is None else knobs[parent], own, telling)
        moment = moments.get(candidate.plan.key)
        candidates.append(Tried(candidate.proposer, change, attempt.seconds, attempt.verdict, parent, moment))
    return SearchReport(
        reference.key,
        op_names(reference),
        origin(reference),
        count,
        history.seconds(history.reference),
        tuple(candidates),
        places.get(winner.plan.key) if winner else None,
        sizes,
    )


def so_far(searches: Sequence[tuple[History, int, str]]) -> tuple[SearchReport, ...]:
    """With each one's leader as its winner."""
    return tuple(of_history(history, count, sizes, history.leader) for history, count, sizes in searches)


def of_nodes(problem: Problem, nodes: Sequence[Node], count: int, winner: Node | None) -> SearchReport:
    """Each was timed in rounds of its own, so the times are scaled to the latest one of PyTorch's."""
    places: dict[int | None, int] = {node.number: place for place, node in enumerate(nodes)}
    scale = next(filter(None, (node.judgement.reference_seconds for node in reversed(nodes))), None)
    candidates = tuple(
        Tried(
            node.lineage.author,
            ": ".join(filter(None, (node.lineage.tactic, node.lineage.idea))) or node.lineage.kind,
            scale / node.speedup if scale and node.speedup else None,
            node.judgement.verdict,
            places.get(node.lineage.parent),
        )
        for node in nodes
    )
    reference, won = problem.reference, places.get(winner.number) if winner else None
    return SearchReport(
        reference.key, op_names(reference), origin(reference), count, scale, candidates, won, by_agents=True
    )


def _flattened(settings: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in settings.items():
        yield from _flattened(value, (*path, name)) if isinstance(value, Mapping) else [((*path, name), value)]


def _varied(knobs: Sequence[Knobs]) -> set[tuple[str, ...]]:
    values = defaultdict(set)
    for each in knobs:
        for path, value in each.items():
            values[path].add(_shown(value))
    return {path for path, seen in values.items() if len(seen) > 1}


def _change(old: Knobs, new: Knobs, telling: Collection[tuple[str, ...]]) -> str:
    """Of the knobs that the parent left at their defaults, only those are named that the search ever moved."""
    moved = {
        path: f"{_shown(old[path])} → {_shown(new[path])}" for path in new if old.get(path, new[path]) != new[path]
    }
    fresh = {path: _shown(value) for path, value in new.items() if path not in old and value}
    named = moved | {path: value for path, value in fresh.items() if path in telling or not old}
    groups = defaultdict(list)
    for path, value in (named or fresh).items():
        groups[path[-2:-1]].append(f"{path[-1].replace('_', ' ')} {value}")
    return "; ".join(": ".join([*group, ", ".join(words)]) for group, words in groups.items())


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (" ".join(map(str, value)) or "none") if isinstance(value, list | tuple) else str(value)
