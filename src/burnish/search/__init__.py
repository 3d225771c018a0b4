"""Finds the quickest right answer to each problem within a budget, and remembers all that it measured."""

from burnish.search.calibrate import ceilings, least_work
from burnish.search.helping import helpers
from burnish.search.history import Outcome
from burnish.search.loop import Task, search
from burnish.search.node import Lesson, Lineage, Node
from burnish.search.places import Place
from burnish.search.policy import HillClimb, Policy
from burnish.search.spreading import spread
from burnish.search.store import Store

__all__ = [
    "HillClimb",
    "Lesson",
    "Lineage",
    "Node",
    "Outcome",
    "Place",
    "Policy",
    "Store",
    "Task",
    "ceilings",
    "helpers",
    "least_work",
    "search",
    "spread",
]
