"""`torch.compile(model, backend="burnish")`.

PyTorch finds the backend through the package's entry point. Where Burnish is not installed, import this module first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from burnish.backend import internals
from burnish.backend.serving import Ledger, Server
from burnish.backend.settings import Settings
from burnish.core.report import Report

__all__ = ["compile_graph", "fallbacks", "reports"]


class _Backend:
    """Dynamo calls it with each graph. The work waits for that graph's first call, which brings real values."""

    __name__ = "burnish"

    def __init__(self) -> None:
        self.ledger = Ledger()

    def __call__(
        self, module: fx.GraphModule, _: Sequence[Any], mode: str = "default", options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        return Server(module, Settings.of(mode, options or {}), self.ledger)

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        self.ledger = Ledger()


compile_graph = _Backend()
internals.register("burnish", compile_graph)


def reports() -> list[Report]:
    """One for each time that the backend has optimised a graph, since the last `torch.compiler.reset()`."""
    return list(compile_graph.ledger.reports)


def fallbacks() -> Counter[str]:
    """The calls of graphs that ran in eager PyTorch, counted by reason."""
    return sum(compile_graph.ledger.counts, Counter())
