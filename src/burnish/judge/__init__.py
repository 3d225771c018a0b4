"""Checks and times candidates, knowing nothing of who wrote them."""

from burnish.judge.callables import check_callables, depends_on_input
from burnish.judge.lock import hold, meter, released
from burnish.judge.memory import TOO_LITTLE_MEMORY
from burnish.judge.timing import interleave, speedup
from burnish.judge.trial import Judge, Trial

__all__ = [
    "TOO_LITTLE_MEMORY",
    "Judge",
    "Trial",
    "check_callables",
    "depends_on_input",
    "hold",
    "interleave",
    "meter",
    "released",
    "speedup",
]
