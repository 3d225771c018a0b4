"""All that `burnish check` finds out about a solution."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from burnish.core.verdict import Speedup, Verdict


@dataclass(frozen=True)
class Limits:
    """What a solution's process may use."""

    seconds: float = 30.0  # for one call, beyond 100 times the reference's
    build_seconds: float = 600.0  # to load it, and for its first call, in which kernels compile
    memory: int | None = None  # bytes of RAM; by default half of the machine's
    output: int = 1 << 20  # bytes printed


@dataclass(frozen=True)
class Isolation:
    """What stood between a solution and the machine."""

    kind: Literal["bubblewrap", "process", "none"]
    limits: Limits | None = None
    remark: str = ""  # why there was no more


@dataclass(frozen=True)
class Launched:
    """A kernel, or on a CPU an operator or a native function, that ran in one call."""

    name: str
    is_own: bool  # false for PyTorch's, and for those of the libraries behind it
    count: int
    seconds: float | None = None  # of all its launches
    registers: int | None = None  # a thread
    spill_bytes: int | None = None  # a thread
    shared_bytes: int | None = None  # a block
    config: str = ""  # what an autotuner chose


@dataclass(frozen=True)
class Activity:
    """What one call did."""

    kernels: tuple[Launched, ...] = ()
    own_share: float | None = None  # of the kernels' time
    peak_bytes: int | None = None  # allocated during the call, beyond inputs and weights


@dataclass(frozen=True)
class Rival:
    name: str
    seconds: float
    speedup: Speedup  # of the solution over it


@dataclass(frozen=True)
class Performance:
    seconds: float
    rivals: tuple[Rival, ...]
    floor_seconds: float | None = None  # the roofline of the reference's work
    roofline_share: float | None = None  # that floor over `seconds`
    eager_peak_bytes: int | None = None

    @property
    def best(self) -> Rival:
        return min(self.rivals, key=lambda rival: rival.seconds)


@dataclass(frozen=True)
class Weights:
    """How the reference's weights, by their names there, were found in the solution."""

    by_name: tuple[str, ...] = ()
    by_seed: tuple[str, ...] = ()  # under another name, with the same values
    unmatched: tuple[str, ...] = ()  # left as the seed made them, and never redrawn


@dataclass(frozen=True)
class Variant:
    """The same check at other sizes, or with the inputs laid out otherwise."""

    name: str
    verdict: Verdict
    performance: Performance | None = None
    declined: bool = False  # the solution raised an error, at a variant that the user did not name


@dataclass(frozen=True)
class Assessment(Verdict):
    """A verdict on a solution at all its variants, with the evidence."""

    replay: str = ""
    device: str = ""
    mode: Literal["eval", "train"] = "eval"
    frozen: bool = False
    weights: Weights = field(default_factory=Weights)
    isolation: Isolation = Isolation("none")
    performance: Performance | None = None
    activity: Activity | None = None
    variants: tuple[Variant, ...] = ()
    operators: tuple[str, ...] = ()  # the reference's ATen operators, each once
    passes_allclose: bool | None = None  # by KernelBench's own rule, when that was asked for
    printed: str = ""  # the end of what it printed
    notes: tuple[str, ...] = ()
    seconds: float = 0.0  # that the check took
    compile_seconds: float = 0.0  # of those: loading the solution, its first call, and torch.compile
