"""What `torch.compile` was given as `mode` and `options`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from burnish.core.errors import BurnishError
from burnish.core.llm import LLM
from burnish.pipeline import Options

_RACED_MODES = ("default", "reduce-overhead")


@dataclass(frozen=True)
class Settings:
    """Those arguments of `burnish.optimize` that make sense for one graph among many."""

    budget: float | str = 10
    frozen: bool = False
    precision: Literal["match", "tf32", "bf16"] = "match"
    on_miss: Literal["fallback", "raise"] = "fallback"
    force: bool = False
    llm: str | LLM | None = None
    solutions: bool = True
    train: bool = True  # whether a graph that records gradients is optimised
    memory: int | str | None = None

    def __post_init__(self) -> None:
        """A bad value is refused now. Later it would pass for a graph that cannot be optimised."""
        _ = self.training_options
        if self.memory is not None and not self.train:
            raise BurnishError("The backend's `memory` limits a training step. Give `train` too, or leave it out.")

    @property
    def options(self) -> Options:
        """For inference."""
        llm = self.llm if self.llm is None or isinstance(self.llm, LLM) else LLM(self.llm)
        others: dict[str, Any] = {"llm": llm, "uses_solutions": self.solutions, "precision": self.precision}
        return Options(self.budget, self.frozen, self.on_miss, self.force, **others)

    @property
    def training_options(self) -> Options:
        """Dynamo brings another graph for `eval()`."""
        return replace(self.options, frozen=False, llm=None, train=self.train, memory=self.memory, other_modes=False)

    @staticmethod
    def of(mode: str, options: Mapping[str, Any]) -> Settings:
        if mode not in _RACED_MODES:
            raise BurnishError(
                f"The mode {mode!r} is Inductor's. Leave it out, and give a larger `budget` in `options`."
            )
        names = [field.name for field in fields(Settings)]
        if unknown := [name for name in options if name not in names]:
            raise BurnishError(f"Burnish has no option {unknown[0]!r}. It takes {', '.join(names)}.")
        return Settings(**options)
