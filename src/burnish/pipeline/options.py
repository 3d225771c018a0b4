"""What the user asked for."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from burnish.core.errors import BurnishError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Options:
    budget: float | str = 60  # seconds of search, or a text such as "90s" or "10m"
    frozen: bool = False
    on_miss: str = "fallback"  # or "raise"
    force: bool = False  # use Burnish's kernels wherever they pass, even if slower, and skip the race
    max_autotune: bool = False  # race that mode of torch.compile too
    bare_baselines: bool = False  # time PyTorch without the wrapper that keeps its semantics, as benchmarks do
    always_race: bool = False  # with `force`: time the baselines all the same, though they cannot win

    def __post_init__(self) -> None:
        _seconds(self.budget)
        if self.on_miss not in ("fallback", "raise"):
            raise BurnishError(f'on_miss is {self.on_miss!r}. Use "fallback" or "raise".')

    @property
    def seconds(self) -> float:
        return _seconds(self.budget)

    @property
    def races(self) -> bool:
        return self.always_race or not self.force


def _seconds(budget: object) -> float:
    if isinstance(budget, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([smh]?)\s*", budget)):
        return float(match[1]) * _UNITS[match[2]]
    if isinstance(budget, int | float) and not isinstance(budget, bool) and 0 <= budget < math.inf:
        return float(budget)
    raise BurnishError(f'The budget {budget!r} is not a length of time. Give seconds, or a text like "90s" or "10m".')
