"""Gives up a little speed, where that keeps a model within a limit of memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import partial

from burnish.core.problem import Candidate
from burnish.runtime.occupancy import Room
from burnish.search.contest import Contest

PRICE = 0.05  # of the time of all problems together


def leaner(rooms: Mapping[Contest, Collection[Room]]) -> dict[Contest, Candidate]:
    """For every winner that outgrows a room, the quickest that does not. All or none: any one would set the peak."""
    chosen: dict[Contest, Candidate] = {}
    spare = PRICE * sum(contest.seconds for contest in rooms)
    for contest, places in rooms.items():
        history, winner = contest.history, contest.outcome().winner
        if not winner or _fits(winner, places):
            continue
        others = [history.reference, *(attempt.candidate for attempt in history.standing())]
        cost = partial(_cost, contest, winner)
        affordable = sorted((other for other in others if cost(other) <= spare), key=cost)
        if not (found := next((other for other in affordable if _fits(other, places)), None)):
            return {}
        chosen[contest], spare = found, spare - cost(found)
    return chosen if all(contest.passes(candidate) for contest, candidate in chosen.items()) else {}


def _cost(contest: Contest, winner: Candidate, other: Candidate) -> float:
    seconds = contest.history.seconds
    return contest.count * ((seconds(other) or math.inf) - (seconds(winner) or 0.0))


def _fits(candidate: Candidate, rooms: Collection[Room]) -> bool:
    return all(room.holds(candidate.plan) for room in rooms)
