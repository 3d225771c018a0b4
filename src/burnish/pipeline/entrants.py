"""Who takes part in the race, and what is learnt of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from burnish.capture import State
from burnish.capture.internals import measuring_inside
from burnish.core.device import Device
from burnish.core.verdict import Timing, Verdict
from burnish.judge import hold, released
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.options import Options
from burnish.runtime.misses import Misses
from burnish.runtime.optimized import Engine
from burnish.runtime.recipe import Baseline, Recipe


@dataclass(frozen=True)
class Fault:
    predicate: str  # of a sentence about the entrant
    evidence: str = ""  # a sentence, if it was wrong; empty if it only missed, or could not be judged
    batch: Batch | None = None


@dataclass
class Entrant:
    """What is raced, and what the user gets if it wins."""

    call: Callable[..., Any]
    recipe: Recipe
    engine: Engine | None
    misses: Misses = field(default_factory=lambda: Misses("count"))
    is_bare: bool = False
    is_full_size: bool = False  # it runs the model from before quantising, so it is not checked, and cannot win
    verdict: Verdict | None = None
    timing: Timing | None = None
    heats: list[Timing] = field(default_factory=list)  # of which that is the mean, one for each batch
    pooled_bytes: int = 0  # that its CUDA graphs keep
    peak_bytes: int | None = None
    packed_bytes: int = 0  # of those

    @property
    def seconds(self) -> float | None:
        return self.timing.seconds if self.timing else None

    @property
    def counts(self) -> bool:
        return self.verdict is None or self.verdict.passed

    @property
    def autocasts(self) -> bool:
        return bool(self.recipe.baseline and self.recipe.baseline.autocast)

    @property
    def is_worth_timing(self) -> bool:
        """A baseline that is too coarse, or wrong only on a fresh draw, cannot win, but its time is of interest."""
        is_nearly_right = self.autocasts or (self.verdict and self.verdict.seed is not None)
        return self.counts or bool(self.recipe.baseline and is_nearly_right)


def baselines(example: Example, options: Options) -> list[Baseline]:
    modes: list[Any] = ["default"] + ["reduce-overhead"] * (example.device.kind == "cuda")
    modes = [] if options.against == "eager" else modes + ["max-autotune"] * options.max_autotune
    can_freeze = options.frozen and bool(State(example.model).tensors)
    found = [Baseline(mode, freezing) for freezing in (False, True)[: 1 + can_freeze] for mode in modes]
    dtypes = {node.spec.dtype for node in example.results.walk() if node.spec}
    if options.precision == "bf16" and not dtypes & {torch.bfloat16, torch.float16}:
        found += [replace(baseline, autocast=True) for baseline in (Baseline("eager"), *found)]
    if options.skip_padding is not None:
        found = [replace(baseline, skips_padding=True) for baseline in (Baseline("eager"), *found)]
    return found if options.full_size is None else [Baseline("eager"), *found]


@contextmanager
def autotuning(device: Device) -> Iterator[None]:
    """For a baseline's first call. Most of that is compiling, for which other users of the card should not wait."""
    with released(device), measuring_inside(partial(hold, device)):
        yield
