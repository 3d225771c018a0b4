"""What the user asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from burnish.core.amount import bytes_of
from burnish.core.duration import seconds_of
from burnish.core.errors import BurnishError
from burnish.core.llm import LLM, Approver
from burnish.core.precision import NAMES
from burnish.core.solution import Solution
from burnish.core.weights import Quantisation, Weights
from burnish.pipeline.ranges import Dynamic
from burnish.search.selection import POLICIES

AS_EAGER = "eager"  # as a limit on memory


@dataclass(frozen=True)
class Options:
    budget: float | str = 60  # seconds of search, or a text such as "90s" or "10m"
    frozen: bool = False
    on_miss: str = "fallback"  # or "raise"
    force: bool = False  # use Burnish's kernels wherever they pass, even if slower, and skip the race
    max_autotune: bool = False  # race that mode of torch.compile too
    bare_baselines: bool = False  # time PyTorch without the wrapper that keeps its semantics, as benchmarks do
    always_race: bool = False  # with `force`: time the baselines all the same, though they cannot win
    llm: LLM | None = None
    start_from: Solution | None = None  # for the whole model
    problem_source: str = ""  # of the problem file that the model came from, if it did: `start_from` answers that
    approve: Approver | None = None  # sees each of the LLM's plans before it is written
    uses_solutions: bool = True  # those that agents have left in the store
    precision: str = "match"  # or "tf32", "bf16"
    rewrites: bool = True
    studies: bool = False  # report the floor, and the time of the default schedules
    ablates: bool = False  # where rewrites made a difference, race a plan without them too
    dynamic: Dynamic | None = None  # which dimensions vary, and how far; or a sample of real batches
    most_volume: int | None = None  # the product of those sizes that no call will exceed, so none is tuned for
    skip_padding: str | int | None = None  # the argument that marks the real tokens; after "~", the padded ones
    all_gpus: bool = False  # search on every card of this machine that is like the model's
    ray: str | None = None  # search on the Ray cluster at this address instead
    against: str = "best"  # or "eager": leave torch.compile out of the race
    own_floats: bool = False  # those among the arguments are the model's state, and never come from a user
    weights: Weights | None = None  # how to quantise the model first
    full_size: Any = None  # if the model is a quantised twin: the one that it was made from, which the baselines run
    quantisation: Quantisation | None = None  # for the report; the bundle then holds the twin's packed weights
    train: bool = False  # optimise the backward pass too
    memory: int | str | None = None  # the most that a call or a step may hold beside its inputs and weights
    other_modes: bool = True  # in training, prepare for `eval()` and `train()` too

    def __post_init__(self) -> None:
        seconds_of(self.budget, "The budget")
        if self.on_miss not in ("fallback", "raise"):
            raise BurnishError(f'on_miss is {self.on_miss!r}. Use "fallback" or "raise".')
        if self.against not in ("best", "eager"):
            raise BurnishError(f'against is {self.against!r}. Use "best" or "eager".')
        if self.precision not in NAMES:
            raise BurnishError(f"The precision is {self.precision!r}. Use one of {', '.join(NAMES)}.")
        if self.approve and not self.llm:
            raise BurnishError("Interactive use needs an LLM whose plans you would approve. Name one.")
        if self.llm and self.llm.policy not in (None, *POLICIES):
            raise BurnishError(f"The policy is {self.llm.policy!r}. Use one of {', '.join(POLICIES)}.")
        if self.varies and (self.llm or self.start_from):
            raise BurnishError("A solution is written for one shape, so varying sizes rule out `llm` and `start_from`.")
        if self.weights and (self.start_from or self.skip_padding is not None):
            raise BurnishError("Low-bit weights rule out `start_from` and `skip_padding`. Leave one out.")
        if self.memory not in (None, AS_EAGER):
            bytes_of(self.memory, "The memory limit")
        others = {"frozen": self.frozen, "weights": self.weights, "llm": self.llm, "start_from": self.start_from}
        others |= {"dynamic": self.dynamic is not None, "skip_padding": self.skip_padding is not None}
        if self.train and (named := [name for name, is_given in others.items() if is_given]):
            raise BurnishError(f"`train` rules out `{named[-1]}`. Leave one out.")
        if not self.uses_solutions and (self.llm or self.start_from):
            raise BurnishError("--no-solutions (solutions=False) rules out --llm and --start-from. Leave one out.")

    @property
    def seconds(self) -> float:
        return seconds_of(self.budget, "The budget")

    @property
    def most_bytes(self) -> int | None:
        """None also while eager's peak is yet to be measured."""
        return None if self.memory in (None, AS_EAGER) else bytes_of(self.memory, "The memory limit")

    @property
    def varies(self) -> bool:
        return self.dynamic is not None or self.skip_padding is not None

    @property
    def races(self) -> bool:
        return self.always_race or not self.force
