"""Checks and times candidates, knowing nothing of who wrote them."""

from burnish.judge.lock import hold, released
from burnish.judge.timing import interleave, speedup

__all__ = ["hold", "interleave", "released", "speedup"]
