"""The function that candidates are held against."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.core.precision import Precision
from burnish.judge.trace import Trace


@dataclass(frozen=True)
class Subject:
    """The reference. Its inputs are private tensors, which the draws fill and the candidates read."""

    call: Callable[[], Any]
    inputs: Sequence[Tensor]
    weights: frozenset[int] = frozenset()  # positions among the inputs
    precision: Precision = field(default_factory=Precision)
    isolated: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each call: puts Python's state back
    block: int = 1 << 25  # the most elements in a tensor whose truth is computed in one piece
    room: int = sys.maxsize  # bytes of the device's memory that the truth may take
    names: Sequence[str] = ()  # of the inputs, for messages
    state: Mapping[str, Tensor] = field(default_factory=dict)  # other tensors that it may write to, for messages
    keeps_triangles: bool = False  # an argument's triangle of zeros, or its symmetry, is part of the problem
    has_own_floats: bool = False  # the function made them in earlier calls, as with a cache, so none is hostile
    is_shared: bool = False  # several candidates meet each draw, so slices of the truth are worth keeping

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"input {index}"

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        """For one call, which leaves nothing changed."""
        trace = Trace()
        try:
            with torch.no_grad(), self.isolated():
                yield trace
        finally:
            trace.undo()
