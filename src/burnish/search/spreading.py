"""One search on several devices.

Each place gets a share of the problems, and runs the usual search on them, so all that is compared is timed side by
side. Its store is this process's: every time and verdict is here before it goes on, and whoever takes over from a
place that is lost resumes as after any interruption.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import connection
from typing import Any

from torch import Tensor

from burnish.core.precision import Precision
from burnish.core.problem import Proposer
from burnish.core.report import Listener, Progress, SearchReport
from burnish.judge import released
from burnish.judge.channel import pickled
from burnish.judge.memory import Parcel
from burnish.judge.settings import Settings
from burnish.search import account
from burnish.search.calibrate import ceilings, least_work
from burnish.search.history import History
from burnish.search.keys import search_key
from burnish.search.loop import Task
from burnish.search.places import Place, Process, at_most, stop_all, warn
from burnish.search.policy import HillClimb
from burnish.search.store import Store

SEARCHER = [sys.executable, "-P", "-m", "burnish.search.searcher"]

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Share:
    tasks: Sequence[Task]
    proposers: Sequence[Proposer]
    budget: float
    force: bool
    settings: Settings


@dataclass(frozen=True)
class Done:
    warnings: Sequence[str]


@dataclass
class _Searcher:
    place: Place
    process: Process
    tasks: Sequence[Task] = ()  # none while it is idle


def spread(
    tasks: Sequence[Task],
    proposers: Sequence[Proposer],
    places: Sequence[Place],
    store: Store,
    budget: float,
    force: bool = False,
    listener: Listener | None = None,
) -> float:
    """Leaves in the store what `search` would have, and returns what is left of the budget.

    `search` then finds the outcomes there, and itself does whatever no place was able to.
    """
    if not places or len(pending := _pending(tasks, proposers, store, budget, force)) < 2:
        return budget
    limits = ceilings(device := pending[0].problem.device, store)
    pending.sort(key=lambda task: -task.count * limits.floor(least_work(task.problem)))
    share, start = Share((), proposers, budget, force, Settings.current(Precision.current())), time.monotonic()
    searchers: list[_Searcher] = []

    def seconds_left() -> float:
        return max(0.0, start + budget - time.monotonic())

    # A listener may keep its news, which must not keep the tensors.
    known = partial(_known, [replace(task, inputs=(), elsewhere=()) for task in pending], store, force)

    def tell(detail: str, searches: Callable[[], tuple[SearchReport, ...]]) -> None:
        if listener:
            spent = 1 - seconds_left() / budget if budget else None
            listener(Progress("search", f"{len(pending)} regions, {detail}", spent, searches))

    with released(device):  # it may be one of the places
        try:
            for place in at_most(len(pending), places):
                searchers.append(_Searcher(place, place.start([*SEARCHER, str(place.device)], {})))
            _deal(pending, searchers, share)
            orphans: list[Task] = []
            while busy := [searcher for searcher in searchers if searcher.tasks]:
                tell(f"{len(busy)} of {len(searchers)} devices at work", lambda: account.so_far(known()))
                for lost in _serve(busy, store):
                    orphans += lost.tasks
                    searchers.remove(lost)
                    lost.process.stop()
                if orphans and (idle := [searcher for searcher in searchers if not searcher.tasks]):
                    _deal(orphans, idle, replace(share, budget=seconds_left()))
                    orphans = []
        finally:
            stop_all({searcher.process: bool(searcher.tasks) for searcher in searchers})
    tell("back from the other devices", partial(account.so_far, known()))  # the last news outlives the open store
    return seconds_left()


def _known(tasks: Sequence[Task], store: Store, force: bool) -> list[tuple[History, int, str]]:
    return [(History(task.problem, store, force, task.scope), task.count, task.bucket) for task in tasks]


def _pending(
    tasks: Sequence[Task], proposers: Sequence[Proposer], store: Store, budget: float, force: bool
) -> list[Task]:
    """One for each problem. Memory is left to the search that sees them all."""
    found: dict[str, Task] = {}
    for task in tasks:
        first = found.get(task.problem.key, replace(task, count=0))
        found[task.problem.key] = replace(first, count=first.count + task.count, rooms=frozenset())

    def key(task: Task) -> str:
        return search_key(History(task.problem, store, force, task.scope).key, force, HillClimb, proposers)

    return [task for task in found.values() if not store.has_concluded(key(task), budget)]


def _deal(tasks: Sequence[Task], searchers: Sequence[_Searcher], share: Share) -> None:
    """In turn, so that the heaviest go to different places."""
    for turn, searcher in enumerate(searchers[: len(tasks)]):
        searcher.tasks = tasks[turn :: len(searchers)]
        _send(searcher, replace(share, tasks=list(map(_packed, searcher.tasks))))


def _packed(task: Task) -> Task:
    def parcels(inputs: Sequence[Tensor]) -> Any:
        return tuple(map(Parcel, inputs))

    elsewhere = [(sizes, parcels(inputs)) for sizes, inputs in task.elsewhere]
    return replace(task, inputs=parcels(task.inputs), elsewhere=elsewhere)


def _serve(searchers: Sequence[_Searcher], store: Store) -> list[_Searcher]:
    """Answers them for a moment, or until one is done. Returns those that have died."""
    deadline, dead = time.monotonic() + _POLL_SECONDS, list[_Searcher]()
    while not dead and all(each.tasks for each in searchers) and (seconds := deadline - time.monotonic()) > 0:
        connection.wait([searcher.process.pipe for searcher in searchers], seconds)
        dead = [searcher for searcher in searchers if not _answer(searcher, store)]
    for searcher in dead:
        if not searcher.place.is_lost:  # or it has said so itself
            warn(f"The search on {searcher.place.name} goes on elsewhere. {searcher.process.death().account}")
    return dead


def _answer(searcher: _Searcher, store: Store) -> bool:
    """Whether it lives."""
    try:
        if not searcher.process.pipe.poll():
            return searcher.process.is_alive
        message = searcher.process.pipe.recv()
    except (EOFError, OSError):
        return False
    if isinstance(message, Done):
        searcher.tasks = ()
        for text in message.warnings:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
    else:
        answer = getattr(store, message[0])(*message[1:])
        _send(searcher, list(answer) if isinstance(answer, Iterator) else answer)
    return True


def _send(searcher: _Searcher, message: Any) -> None:
    with suppress(OSError):  # if it has died, `_answer` says so
        searcher.process.pipe.send_bytes(pickled(message))
