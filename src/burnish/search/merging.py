"""Adds to one store what another holds. To do so again changes nothing."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.core.roofline import Ceilings
from burnish.core.verdict import Verdict
from burnish.search.node import Node
from burnish.search.store import Store

_WEIGHT = {None: 0, "inconclusive": 1, "passed": 2, "rejected": 3}  # where verdicts differ, the heavier stands
_ATTEMPTS = "SELECT plan, seconds, verdict, candidate FROM attempts WHERE problem = ? ORDER BY rowid"


@dataclass(frozen=True)
class Merged:
    """How many were added, or got a verdict that they lacked."""

    attempts: int
    solutions: int
    lessons: int


class _Row(NamedTuple):
    plan: str
    seconds: float | None
    verdict: str | None
    candidate: str


def merge(store: Store, source: Store) -> Merged:
    """All of it or none. `source` must not change meanwhile: see `Store.copy_of`."""
    if store.path.samefile(source.path):
        raise BurnishError(f"{source.path} is the store that it would be merged into. Name another.")
    nodes = _read_through(source)
    with store.transaction():
        for row in source.query("SELECT * FROM problems ORDER BY rowid"):
            store.query("INSERT OR IGNORE INTO problems VALUES (?, ?)", *row)
        for row in source.query("SELECT * FROM ceilings"):
            store.query("INSERT OR IGNORE INTO ceilings VALUES (?, ?)", *row)
        for row in source.query("SELECT * FROM uses"):
            store.query(
                "INSERT INTO uses VALUES (?, ?, ?) ON CONFLICT (problem) DO UPDATE SET time = max(time, excluded.time)",
                *row,
            )
        solutions = sum(_add_tree(store, key, tree) for key, tree in nodes.items())
        return Merged(_add_searches(store, source), solutions, _add_lessons(store, source))


def _read_through(source: Store) -> dict[str, list[Node]]:
    """Its nodes, by problem. A row that cannot be read raises, lest it make the other store unreadable too."""
    for key in source.searched():
        source.attempts(key)
    source.lessons()
    for (text,) in source.query("SELECT ceilings FROM ceilings"):
        source.decoded(text, Ceilings)
    nodes = {key: source.nodes_under(key) for (key,) in source.query("SELECT DISTINCT problem FROM nodes")}
    if lost := source.query("SELECT count(*) FROM nodes")[0][0] - sum(map(len, nodes.values())):
        logging.getLogger("burnish").warning(f"Solutions in {source.path} cannot be read, and are left out: {lost}.")
    return nodes


def _add_searches(store: Store, source: Store) -> int:
    """A search that both have made is open again if it gains attempts: its new best may lack the full check."""
    shared = {*store.searched()} & {*source.searched()}
    gains = {key: _add_attempts(store, source, key) for key in reversed(source.searched())}
    for search, budget in source.query("SELECT * FROM searches"):
        if search.rpartition("/")[0] not in shared:
            store.query("INSERT OR IGNORE INTO searches VALUES (?, ?)", search, budget)
    for key in filter(gains.get, shared):
        store.query("DELETE FROM searches WHERE instr(search, ?) = 1", f"{key}/")
    return sum(gains.values())


def _add_attempts(store: Store, source: Store, key: str) -> int:
    """Their times come onto our scale through the first plan that both have timed, which is PyTorch's."""
    ours = {row[0]: _Row(*row) for row in store.query(_ATTEMPTS, key)}
    theirs = [_Row(*row) for row in source.query(_ATTEMPTS, key)]
    times = {plan: row.seconds for plan, row in ours.items() if row.seconds}
    factors = (times[row.plan] / row.seconds for row in theirs if row.seconds and row.plan in times)
    factor = next(factors, None) if times else 1.0

    def weight(row: _Row) -> int:
        return _WEIGHT[store.decoded(row.verdict, Verdict).status if row.verdict else None]

    count = 0
    for row in theirs:
        scaled = row._replace(seconds=row.seconds and factor and row.seconds * factor)
        if row.plan not in ours and (factor or not row.seconds):
            store.query("INSERT INTO attempts VALUES (?, ?, ?, ?, ?)", key, *scaled)
            count += 1
        elif row.plan in ours and weight(row) > weight(ours[row.plan]):
            change = "UPDATE attempts SET verdict = ?, seconds = coalesce(seconds, ?) WHERE problem = ? AND plan = ?"
            store.query(change, row.verdict, scaled.seconds, key, row.plan)
            count += 1
    return count


def _add_tree(store: Store, key: str, nodes: list[Node]) -> int:
    """They get new numbers. The same text from the same parent is the same node, and a rejection of it stands."""

    def identity(node: Node) -> str:
        return digest(node.lineage, node.solution)

    unmatched: dict[str, list[Node]] = defaultdict(list)
    for node in store.nodes_under(key):
        unmatched[identity(node)].append(node)
    numbers: dict[int | None, int] = {}
    count = 0
    for node in nodes:
        moved = replace(node, lineage=replace(node.lineage, parent=numbers.get(node.lineage.parent)))
        if not (twins := unmatched[identity(moved)]):
            numbers[node.number] = store.add_node_under(key, moved).number
            count += 1
            continue
        numbers[node.number] = (twin := twins.pop(0)).number
        if node.judgement.verdict.status == "rejected" != twin.judgement.verdict.status:
            store.revise_node(replace(twin, judgement=node.judgement))
            count += 1
    return count


def _add_lessons(store: Store, source: Store) -> int:
    """Of two records the longer stands: their sum would grow with each merge."""
    before = len(store.lessons())
    for row in source.query("SELECT lesson, shown, helped FROM lessons ORDER BY number"):
        store.query(
            "INSERT INTO lessons VALUES (NULL, ?, ?, ?) ON CONFLICT (lesson) "
            "DO UPDATE SET shown = excluded.shown, helped = excluded.helped WHERE excluded.shown > shown",
            *row,
        )
    return len(store.lessons()) - before
