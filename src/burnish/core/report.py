"""What a run found, and the news that it sends while it works."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from burnish.core.plan import Kernel
from burnish.core.roofline import Ceilings, Work
from burnish.core.verdict import Speedup, Verdict
from burnish.core.weights import Quantisation


@dataclass(frozen=True)
class Contender:
    """One side of the race."""

    name: str  # "eager", "torch.compile", "torch.compile reduce-overhead", ..., "burnish"
    seconds: float | None  # None when it was not timed
    verdict: Verdict | None = None  # against the user's own model; holds the error against float64
    peak_bytes: int | None = None  # the most that a call on the example holds at once, beside inputs and weights
    packed_bytes: int = field(default=0, metadata={"sparse": True})  # of that, for a live plan's work on weights alone
    speedup: Speedup | None = None  # of the "burnish" contender over this one


@dataclass(frozen=True)
class BatchReport:
    """Where sizes vary, the race at one choice of them."""

    sizes: str  # such as "batch=3, length=17"
    seconds: dict[str, float]  # by contender


@dataclass(frozen=True)
class Operation:
    """One call of a PyTorch operator."""

    op: str  # such as "aten.addmm.default"
    results: str  # such as "float32[32, 64]"
    origin: str  # the user's line
    text: str  # what that line says


@dataclass(frozen=True)
class Anatomy:
    """What a part of the model does, and what does it in PyTorch's place."""

    key: str  # of its reference
    operations: tuple[Operation, ...]
    work: Work
    kernels: tuple[Kernel, ...] = ()
    verdict: Verdict | None = None  # on those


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
    author: str = ""  # of the solution that won, if it was not the compiler's
    default_seconds: float | None = None  # in benchmarks: with no search
    sizes: str = ""  # that it was tuned for, where they vary
    anatomy: Anatomy | None = field(default=None, repr=False)


@dataclass(frozen=True)
class LeftReport:
    """Equal calls of an operator that the compiler does not take."""

    anatomy: Anatomy
    count: int
    reason: str
    seconds: float | None  # of one; None when it was not timed


@dataclass(frozen=True)
class Tried:
    """One candidate."""

    author: str
    change: str  # what sets it apart from its parent
    seconds: float | None = None
    verdict: Verdict | None = None  # None: it was timed, and was not worth the full check
    parent: int | None = None  # its place among the candidates
    moment: float | None = None  # seconds since the epoch; None for one from an earlier run


@dataclass(frozen=True)
class SearchReport:
    """All that was tried for one part of the model, oldest first. The times are on one scale."""

    key: str  # of its reference
    ops: tuple[str, ...]
    origin: str
    count: int
    reference_seconds: float | None
    candidates: tuple[Tried, ...]
    winner: int | None = None  # its place among them
    sizes: str = ""
    by_agents: bool = False


@dataclass(frozen=True)
class AgentReport:
    """What the LLM did, and what that cost."""

    llm: str
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # None when no prices were given
    seconds: float = 0.0
    judged: int = 0  # candidates
    passed: int = 0
    ending: str = ""  # a sentence on why it stopped
    mishaps: dict[str, int] = field(default_factory=dict)  # such as {"rate limit": 3, "empty reply": 1}


@dataclass(frozen=True)
class Floor:
    """The least time for the model as it is written. A rewrite may do less work, and so get under it."""

    seconds: float
    bytes: int  # its inputs, weights and outputs, once each
    flops: int
    bandwidth: float  # bytes a second, of a copy on this device


@dataclass(frozen=True)
class SavingReport:
    """One way to divide a training step between saving and computing again."""

    recomputes: str  # such as "nothing"
    saved_bytes: int  # between the passes, beside inputs, weights and results
    seconds: float  # of its plans
    peak_bytes: int | None = None  # of a step; measured only under a limit


@dataclass(frozen=True)
class TrainingReport:
    savings: tuple[SavingReport, ...]  # those that were tuned, and the chosen one first
    most_bytes: int | None = None  # the user's limit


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
    agent: AgentReport | None = None
    precision: str = "match"  # as the user asked for it
    floor: Floor | None = None  # in benchmarks
    is_rewritten: bool | None = None  # in benchmarks: whether the plan would be another with rewrites off
    ranges: tuple[str, ...] = ()  # of the sizes that vary, such as "batch=1..64"
    batches: tuple[BatchReport, ...] = ()  # a contender's time is then its mean over these
    is_sampled: bool = False  # whether they are the user's own. If not, that mean is geometric.
    model: str = ""  # its name
    arguments: tuple[str, ...] = ()  # the example's tensors, such as "float32[32, 64]"
    flags: dict[str, str] = field(default_factory=dict)  # Burnish's and PyTorch's
    ceilings: Ceilings | None = None
    bucket: str = ""  # where sizes vary, the one for which `kernel_share` and `left` were measured
    left: tuple[LeftReport, ...] = field(default=(), repr=False)
    searches: tuple[SearchReport, ...] = field(default=(), repr=False)
    quantisation: Quantisation | None = field(default=None, metadata={"sparse": True})
    training: TrainingReport | None = field(default=None, metadata={"sparse": True})  # then a call is a whole step

    @property
    def brief(self) -> Report:
        """Without what only a page shows, which may be megabytes."""
        regions = tuple(replace(region, anatomy=None) for region in self.regions)
        return replace(self, regions=regions, left=(), searches=())


@dataclass(frozen=True)
class Progress:
    stage: str  # "quantise", "capture", "search", "agent", "check", "race"
    detail: str = ""
    fraction: float | None = None  # of this stage
    # What this stage has tried so far. It is worked out only for a listener that asks.
    searches: Callable[[], tuple[SearchReport, ...]] | None = field(default=None, compare=False, repr=False)


Listener = Callable[[Progress], None]
