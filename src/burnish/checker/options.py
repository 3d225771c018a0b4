"""What a user can ask of a check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from burnish.core.assessment import Limits
from burnish.core.errors import BurnishError

Against = Literal["best", "eager"]
Mode = Literal["either", "eval", "train"]


@dataclass(frozen=True)
class Options:
    against: Against = "best"  # what it is timed against; "best" is eager and the modes of torch.compile
    frozen: bool = True  # new weights come by `load_state_dict`; otherwise they change unannounced
    fixed_weights: bool = False  # they never change
    mode: Mode = "either"  # of a problem file's modules: eval, and failing that as the file builds them
    shapes: Sequence[Mapping[str, int]] = ()  # other values for the problem's sizes
    other_shapes: bool = False  # sizes, strides, alignments and a stream of Burnish's choosing
    backward: bool = False  # judge and time the backward pass too
    sanitize: bool = False
    allclose: bool = False  # apply KernelBench's own rule too
    seed: int | None = None  # of the draws; by default one that the solution's author cannot know
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for name, value, kind in (("against", self.against, Against), ("mode", self.mode, Mode)):
            if value not in get_args(kind):
                raise BurnishError(f"{name} is {value!r}. Use one of {', '.join(get_args(kind))}.")
        if self.seed is not None and not (type(self.seed) is int and 0 <= self.seed < 1 << 32):
            raise BurnishError(f"The seed is {self.seed!r}. Give a whole number from 0 to {(1 << 32) - 1}.")
        is_list = isinstance(self.shapes, Sequence) and all(isinstance(sizes, Mapping) for sizes in self.shapes)
        if not is_list or not all(type(size) is int and size >= 0 for sizes in self.shapes for size in sizes.values()):
            raise BurnishError(f"shapes is {self.shapes!r}. Give a list such as [{{'batch_size': 3}}].")
