"""Where a problem comes from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Definition:
    """KernelBench's three names. They are called under a seed and a default device."""

    model: Callable[..., Any]
    get_init_inputs: Callable[[], Sequence[Any]]
    get_inputs: Callable[[], Sequence[Any]]


class Source(Protocol):
    @property
    def name(self) -> str:
        """As PROBLEM on a command line."""

    def sizes(self) -> dict[str, int]:
        """The numbers that `define` lets one change, as they stand."""

    def define(self, sizes: Mapping[str, int]) -> Definition:
        """With some of those changed. Raises BurnishError."""
