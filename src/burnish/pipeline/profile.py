"""Where a model's time goes, and how much of it could be won."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """Equal regions, or equal calls of one operator that stays with PyTorch. Figures are for one occurrence."""

    ops: tuple[str, ...]  # such as ("addmm", "gelu")
    origin: str  # the user's line
    count: int
    lowered: bool  # whether Burnish's compiler takes it
    seconds: float  # in PyTorch
    bytes: int
    flops: int
    floor_seconds: float  # the least that the device's ceilings allow
    roofline_share: float  # floor_seconds over seconds, at most 1
    bound: str  # what sets the floor: "launch", "memory" or "compute"
    share: float  # of the time of all entries, with every occurrence counted
    best_speedup: float  # of the whole model, if every occurrence ran at its floor


@dataclass(frozen=True)
class Profile:
    device: str  # the card's or processor's name
    frozen: bool
    seconds: float  # one call of the whole model in eager PyTorch
    floor_seconds: float  # the sum of the entries' floors
    launch_bound: bool  # whether starting operators takes longer than their work
    entries: tuple[Entry, ...]  # the largest share first
    notes: tuple[str, ...] = ()
