"""What a run found, and the news that it sends while it works."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from burnish.core.plan import Kernel
from burnish.core.verdict import Speedup, Verdict


@dataclass(frozen=True)
class Contender:
    """One side of the race."""

    name: str  # "eager", "torch.compile", "torch.compile reduce-overhead", ..., "burnish"
    seconds: float | None  # None when it was not timed
    verdict: Verdict | None = None  # against the user's own model; holds the error against float64


@dataclass(frozen=True)
class RegionReport:
    ops: tuple[str, ...]  # such as ("addmm", "gelu")
    origin: str  # the user's line
    count: int  # how often it occurs in the model
    kernels: tuple[str, ...]  # names; empty when it stays with PyTorch
    reason: str  # why it stays with PyTorch
    reference_seconds: float | None
    seconds: float | None
    tried: int  # candidates measured, in this run or an earlier one
    rejections: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    device: str  # the card's or processor's name
    versions: dict[str, str]
    frozen: bool
    winner: str  # the contender that the user got
    contenders: tuple[Contender, ...]
    best_pytorch: str | None  # the fastest baseline that was right; None when the race was skipped
    speedup: Speedup | None  # of the "burnish" contender over that baseline
    kernels: tuple[Kernel, ...] = field(repr=False)  # Burnish's kernels in what the user got
    kernel_share: float  # of the time of what the user got
    regions: tuple[RegionReport, ...]
    left_to_pytorch: dict[str, int]  # operators that are not lowered, and how often each occurs
    search_seconds: float
    notes: tuple[str, ...] = ()  # sentences that the user should read


@dataclass(frozen=True)
class Progress:
    stage: str  # "capture", "search", "check", "race"
    detail: str = ""
    fraction: float | None = None  # of this stage


Listener = Callable[[Progress], None]
