"""Finds the regions whose kernels passed on their own, and yet make the whole model fail its check."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from burnish.core.report import Listener, Progress
from burnish.pipeline.describing import without_winner
from burnish.pipeline.entrants import Fault
from burnish.pipeline.race import Race
from burnish.pipeline.tuning import Tuning
from burnish.runtime.optimized import Engine
from burnish.runtime.recipe import Recipe

_MOST_CULPRITS = 4  # each costs a few checks of the whole model
_DROPPED = "With its kernels the whole model failed the last check."


def mended(
    race: Race, name: str, tuning: Tuning, assembled: Callable[[Tuning], tuple[Recipe, Engine]], tell: Listener
) -> tuple[Tuning, list[str]]:
    """If that entrant was wrong, enters it again without those regions' winners. Returns what it has, and notes."""

    def fault_of(trial: Tuning, earlier: Fault | None = None) -> Fault | None:
        """Given an earlier fault, only its batch is tried."""
        batches = [earlier.batch] if earlier and earlier.batch else []
        race.enter(name, *assembled(trial), batches)
        race.check([name], batches)
        return race.faults.get(name)

    fault = race.faults.get(name)
    if not (fault and fault.evidence and tuning.winners):
        return tuning, []
    tell(Progress("check", "looking for the region that fails the whole model"))
    kept, notes, entrant, first = tuning, list[str](), race.entrants.get(name), fault
    if not fault_of(_keeping(tuning, ()), fault):  # or else no kernel is to blame
        while fault and fault.evidence and kept.winners and len(notes) < _MOST_CULPRITS:
            culprit = _culprit(kept, partial(fault_of, earlier=fault))
            report = kept.reports[culprit]
            place = f" at {report.origin}" * bool(report.origin) + f", tuned for {report.sizes}," * bool(report.sizes)
            notes.append(
                f"The region of {', '.join(report.ops)}{place} stays with PyTorch. {_DROPPED} {fault.evidence}"
            )
            dropped = replace(report, kernels=(), author="", reason=_DROPPED, seconds=report.reference_seconds)
            dropped = replace(dropped, anatomy=without_winner(report.anatomy))
            kept = replace(_keeping(kept, kept.winners.keys() - {culprit}), reports={**kept.reports, culprit: dropped})
            fault = fault_of(kept)
    if not fault:
        return kept, notes
    race.withdraw(name, entrant, first)
    return tuning, []


def _culprit(tuning: Tuning, fault_of: Callable[[Tuning], Fault | None]) -> str:
    """The first winner that, with those before it, is enough. That also finds errors which only add up."""
    keys = list(tuning.winners)
    counts = range(1, len(keys))
    return keys[bisect_left(counts, True, key=lambda count: bool(fault_of(_keeping(tuning, keys[:count]))))]


def _keeping(tuning: Tuning, keys: Collection[str]) -> Tuning:
    return replace(tuning, winners={key: winner for key, winner in tuning.winners.items() if key in keys})
