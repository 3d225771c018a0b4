"""Checks and times candidates, knowing nothing of who wrote them."""

from burnish.judge.callables import check_callables, depends_on_input
from burnish.judge.footprint import peak_bytes
from burnish.judge.gradients import Backward
from burnish.judge.lock import hold, in_company, meter, released
from burnish.judge.memory import TOO_LITTLE_MEMORY, bytes_to_judge
from burnish.judge.timing import interleave, speedup
from burnish.judge.trial import Judge, Trial
from burnish.judge.varying import Elsewhere, VaryingTrial
from burnish.judge.warming import warm_up_checks

__all__ = [
    "TOO_LITTLE_MEMORY",
    "Backward",
    "Elsewhere",
    "Judge",
    "Trial",
    "VaryingTrial",
    "bytes_to_judge",
    "check_callables",
    "depends_on_input",
    "hold",
    "in_company",
    "interleave",
    "meter",
    "peak_bytes",
    "released",
    "speedup",
    "warm_up_checks",
]
