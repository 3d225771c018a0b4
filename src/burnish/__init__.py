"""Burnish takes an unmodified PyTorch model and returns a faster one.

Importing this package imports nothing heavy, not even PyTorch, so that workers and `--help` start at once.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from burnish.core.errors import BurnishError, FallbackWarning, GuardError

if TYPE_CHECKING:
    from burnish.runtime.optimized import Optimized

__all__ = ["BurnishError", "FallbackWarning", "GuardError", "Optimized", "load", "optimize"]


def optimize(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | str = 60,
    frozen: bool = False,
    on_miss: Literal["fallback", "raise"] = "fallback",
    force: bool = False,
) -> Optimized:
    """The fastest right way that was found to compute `model(*args, **kwargs)`, for arguments like these.

    Args:
        model: A module or a function. It is left as it was.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        budget: Seconds of search, or a text such as "10m". Each region's default schedule is always tried.
        frozen: The model will not change, so its weights may be folded and packed.
        on_miss: Whether a call outside the guards runs the original model, or raises `GuardError`.
        force: Use Burnish's own kernels wherever they pass, even if slower, and skip the race with PyTorch.
    """
    from burnish import pipeline

    options = pipeline.Options(budget, frozen, on_miss, force)
    if not _is_watched():
        fast = pipeline.run(model, args, kwargs, options)
        if not fast.report.kernels:
            reasons = fast.report.notes or dict.fromkeys(region.reason for region in fast.report.regions)
            message = " ".join(["Burnish returns a model with none of its own kernels.", *reasons])
            warnings.warn(f"{message} See its `report`.", FallbackWarning, stacklevel=2)
        return fast

    from rich.console import Console

    from burnish.report import progress_display, summary

    with progress_display() as listener:
        fast = pipeline.run(model, args, kwargs, options, listener)
    Console(stderr=True).print(summary(fast.report))
    return fast


def load(path: str | os.PathLike[str], model: Callable[..., Any]) -> Optimized:
    """Joins a saved bundle to the model that it was made for, with no search. A bundle is code: trust its source."""
    from burnish import engines

    return engines.load(path, model)


def _is_watched() -> bool:
    """Whether a person sees what goes to standard error: in a terminal, or in a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


def __getattr__(name: str) -> Any:
    if name != "Optimized":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from burnish.runtime.optimized import Optimized

    return Optimized
