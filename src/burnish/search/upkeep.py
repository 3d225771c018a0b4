"""Says what a store holds, and removes what is of no more use."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.plan import op_names
from burnish.core.problem import Problem
from burnish.search.keys import versions
from burnish.search.store import Store

_BY_PROBLEM = ("attempts", "nodes", "problems", "uses")
_ENTRIES = """
    SELECT problem, definition, versions, time,
        (SELECT count(*) FROM attempts WHERE problem = keys.problem),
        (SELECT count(*) FROM nodes WHERE problem = keys.problem)
    FROM (SELECT problem FROM attempts UNION SELECT problem FROM nodes UNION SELECT problem FROM problems) AS keys
    LEFT JOIN problems USING (problem) LEFT JOIN uses USING (problem)
    ORDER BY time DESC, problem
"""


@dataclass(frozen=True)
class Entry:
    """What is kept under one key: a search's measurements, or agents' solutions."""

    key: str
    attempts: int  # PyTorch's own among them
    solutions: int
    used: float | None  # seconds since 1970
    is_outdated: bool  # measured by another Burnish or PyTorch
    device: str = ""  # the rest is unknown for what was written in format 1
    ops: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    speedup: float | None = None  # of the quickest attempt that passed


def entries(store: Store) -> list[Entry]:
    """The last used first."""
    return [
        Entry(key, attempts, nodes, used, not nodes and wrote != versions(), *_described(store, key, definition))
        for key, definition, wrote, used, attempts, nodes in store.query(_ENTRIES)
    ]


def stale(store: Store, unused_seconds: float | None = None) -> list[Entry]:
    """Outdated measurements, and those that have not been used for so long. Never solutions."""
    since = 0.0 if unused_seconds is None else time.time() - unused_seconds
    return [each for each in entries(store) if each.is_outdated or (not each.solutions and (each.used or 0.0) < since)]


def named(store: Store, starts: Sequence[str]) -> list[Entry]:
    """By the start of each one's key."""
    every, found = entries(store), {}
    for start in starts:
        if len(fits := [each for each in every if each.key.startswith(start)]) != 1 or not start:
            count = f"{len(fits)} keys start" if fits else "No key starts"
            raise BurnishError(f"{count} with {start!r}, so nothing is removed. See `burnish store list`.")
        found[fits[0].key] = fits[0]
    return list(found.values())


def prune(store: Store, chosen: Sequence[Entry]) -> list[Entry]:
    """Removes them, but for any that was used or gained a solution since it was chosen, and gives their space back."""
    with store.transaction():
        uses = dict(store.query("SELECT problem, time FROM uses"))
        nodes = dict(store.query("SELECT problem, count(*) FROM nodes GROUP BY problem"))
        gone = [each for each in chosen if (uses.get(each.key), nodes.get(each.key, 0)) == (each.used, each.solutions)]
        for entry in gone:
            for table in _BY_PROBLEM:
                store.query(f"DELETE FROM {table} WHERE problem = ?", entry.key)
        if gone:
            attempts = "substr(search, 1, instr(search, '/') - 1)"
            store.query(f"DELETE FROM searches WHERE {attempts} NOT IN (SELECT problem FROM uses)")
    with suppress(BurnishError):  # it needs room for a copy; without that, new rows take the place of the old
        if store.query("PRAGMA freelist_count") != [(0,)]:
            store.query("VACUUM")
        store.query("PRAGMA wal_checkpoint(TRUNCATE)")
    return gone


def _described(store: Store, key: str, definition: str | None) -> tuple[Any, ...]:
    with suppress(BurnishError, AttributeError, ValueError, KeyError):  # one that cannot be read can still be pruned
        problem = store.decoded(definition or "", Problem)
        reference = problem.reference
        shapes = ["x".join(map(str, reference.specs[name].shape)) or "scalar" for name in reference.inputs]
        rows = store.query("SELECT plan, seconds, verdict FROM attempts WHERE problem = ? AND seconds > 0", key)
        passed = [seconds for _, seconds, verdict in rows if verdict and json.loads(verdict)["status"] == "passed"]
        bar = next((seconds for plan, seconds, _ in rows if plan == reference.key), None)
        return problem.device.name, op_names(reference), tuple(shapes), bar / min(passed) if bar and passed else None
    return ()
