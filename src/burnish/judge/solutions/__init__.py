"""Judges code that we did not write: a hearing for its values, then heats for its time."""

from burnish.judge.solutions.entrants import Entrant, Guest, Resident
from burnish.judge.solutions.hearing import Decided, Hearing, rejection, verdict_on
from burnish.judge.solutions.heats import Heats
from burnish.judge.solutions.host import Host
from burnish.judge.solutions.loading import Construction
from burnish.judge.solutions.stage import Conditions, Stage

__all__ = [
    "Conditions",
    "Construction",
    "Decided",
    "Entrant",
    "Guest",
    "Hearing",
    "Heats",
    "Host",
    "Resident",
    "Stage",
    "rejection",
    "verdict_on",
]
