"""What becomes of a call that lies outside the guards."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from pathlib import Path

import torch

from burnish.core.errors import FallbackWarning, GuardError
from burnish.runtime.guards import GRADIENTS

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")


class Misses:
    """`policy` is "fallback", "raise", or "count" for neither a warning nor an error."""

    def __init__(self, policy: str, instead: str = "the original model", remedy: str = "") -> None:
        self.counts: Counter[str] = Counter()
        self._policy, self._instead, self._remedy = policy, instead, remedy

    def record(self, reason: str) -> None:
        self.counts[reason] += 1
        remedy = self._remedy or _remedy(reason)
        if self._policy == "raise":
            raise GuardError(f"This call lies outside Burnish's plan: {reason}. {remedy}")
        if self._policy == "fallback" and self.counts[reason] == 1:
            message = f"Burnish runs {self._instead} for this call: {reason}. {remedy}"
            warnings.warn(f"{message} Such calls are counted in `fallbacks`.", FallbackWarning, _users_level())


def _remedy(reason: str) -> str:
    if reason == GRADIENTS:
        return "Call it inside `with torch.no_grad():` or `with torch.inference_mode():`."
    return "To make it fast, optimise the model again with this call as the example."


def _users_level() -> int:
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    return level
