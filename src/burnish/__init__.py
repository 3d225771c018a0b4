"""Burnish takes an unmodified PyTorch model and returns a faster one.

Importing this package imports nothing heavy, not even PyTorch, so that workers and `--help` start at once.
"""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from burnish.core.errors import BurnishError, FallbackWarning, GuardError, QualityError
from burnish.core.llm import LLM
from burnish.core.weights import Weights

if TYPE_CHECKING:
    from burnish.checker import Checker
    from burnish.core.assessment import Assessment, Limits
    from burnish.core.formats import Format
    from burnish.core.report import Listener
    from burnish.core.verdict import Verdict
    from burnish.decode.decoder import Decoder
    from burnish.learning import Reward, reward
    from burnish.native import cpp_kernel, cuda_kernel
    from burnish.pipeline import Options
    from burnish.runtime.optimized import Optimized

Fast = TypeVar("Fast", bound="Optimized")

__all__ = [
    "LLM",
    "Assessment",
    "BurnishError",
    "Checker",
    "FallbackWarning",
    "Format",
    "GuardError",
    "Limits",
    "Optimized",
    "QualityError",
    "Reward",
    "Verdict",
    "Weights",
    "check",
    "cpp_kernel",
    "cuda_kernel",
    "load",
    "optimize",
    "optimize_decode",
    "retune",
    "reward",
]

_LAZY = {
    "Assessment": "core.assessment",
    "Checker": "checker",
    "Format": "core.formats",
    "Limits": "core.assessment",
    "Optimized": "runtime.optimized",
    "Reward": "learning",
    "Verdict": "core.verdict",
    "cpp_kernel": "native",
    "cuda_kernel": "native",
    "reward": "learning",
}


def optimize(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | str = 60,
    frozen: bool = False,
    on_miss: Literal["fallback", "raise"] = "fallback",
    force: bool = False,
    llm: str | LLM | None = None,
    start_from: str | os.PathLike[str] | None = None,
    interactive: bool = False,
    solutions: bool = True,
    precision: Literal["match", "tf32", "bf16"] = "match",
    dynamic: str | Mapping[Any, str] | Sequence[Any] | None = None,
    skip_padding: str | int | None = None,
    all_gpus: bool = False,
    ray: str | None = None,
    weights: str | Format | Weights | None = None,
    train: bool = False,
    memory: int | str | None = None,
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
        llm: "openai:MODEL" or "anthropic:MODEL", to go on from where the compiler stops; or an `LLM`, to set its caps.
        start_from: The path of your own solution for the whole model, to be judged and built on.
        interactive: Show each of the LLM's plans on the terminal, to be approved or changed before it is written.
        solutions: Use the solutions that agents have left in the store, where they win.
        precision: What the float32 operands of matmuls and convolutions may be rounded to, by Burnish and by the
            baselines. "match" is what PyTorch's flags permit.
        dynamic: Which dimensions vary, as in "batch=1..64, length=8..512"; a dict from arguments to such texts; or a
            list of real batches.
        skip_padding: The argument that is nonzero at real tokens, such as "attention_mask"; or after "~" one that is
            nonzero at padding. The padding at the end of each row is then skipped, and results hold zeros there.
        all_gpus: Search on every card of this machine that is like the model's.
        ray: The address of a Ray cluster to search on.
        weights: A low-bit format for the linear layers, such as "int4"; or `Weights`, to say more. It implies `frozen`.
        train: Optimise the backward pass too. The race is then of whole steps.
        memory: The most that a call or a step may hold beside its inputs and weights: "12GB", say, or "eager".
    """
    from burnish import pipeline
    from burnish.exchange.folder import read_solution

    options = pipeline.Options(
        budget,
        frozen,
        on_miss,
        force,
        llm=llm if llm is None or isinstance(llm, LLM) else LLM(llm),
        start_from=None if start_from is None else read_solution(Path(start_from)),
        approve=importlib.import_module("burnish.report.approval").ask if interactive else None,
        uses_solutions=solutions,
        precision=precision,
        dynamic=dynamic,
        skip_padding=skip_padding,
        all_gpus=all_gpus,
        ray=ray,
        weights=Weights.of(weights),
        train=train,
        memory=memory,
    )
    return _optimized(model, args, kwargs, options)


def optimize_decode(
    lm: Any,
    max_length: int | None = None,
    *,
    max_batch: int = 16,
    budget: float | str = 60,
    against: Literal["best", "eager"] = "best",
    on_miss: Literal["fallback", "raise"] = "fallback",
    force: bool = False,
    weights: str | Format | Weights | None = None,
    kv_cache: Literal["int8", "int4"] | None = None,
) -> Decoder:
    """A stand-in for a causal model of transformers, with a faster `generate`. The model is frozen.

    Args:
        max_length: The tokens of a row that the cache holds. By default 4,096, or the model's own limit if it is less.
        max_batch: The most rows in a call. With 1 there is less to optimise.
        budget: Seconds of search, or a text such as "10m".
        against: Race eager and the modes of `torch.compile`, or eager alone, which spares minutes of their compiling.
        on_miss: Whether a call that Burnish cannot honour goes to transformers' own loop, or raises `GuardError`.
        force: Use Burnish's own kernels wherever they pass, even if slower, and skip the race with PyTorch.
        weights: A low-bit format for the linear layers, such as "int4"; or `Weights`, to say more.
        kv_cache: Keep keys and values in this format.
    """
    from burnish import pipeline
    from burnish.decode import tune

    options = pipeline.Options(budget, True, on_miss, force, against=against, weights=Weights.of(weights))
    return _watched(partial(tune, lm, max_length, max_batch, kv_cache, options))


def check(
    reference: Callable[..., Any] | str | os.PathLike[str],
    candidate: Callable[..., Any] | str | os.PathLike[str],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    against: Literal["best", "eager"] = "best",
    frozen: bool = False,
    fixed_weights: bool = False,
    mode: Literal["either", "eval", "train"] = "either",
    shapes: Sequence[Mapping[str, int]] = (),
    other_shapes: bool = False,
    sanitize: bool = False,
    seed: int | None = None,
    limits: Limits | None = None,
    backward: bool = False,
) -> Assessment:
    """Whether the candidate computes what the reference does, and if so how fast. Both are left as they were.

    Args:
        reference: A module or a function, with its example in `args` and `kwargs`; or the path of a problem file.
        candidate: A module or a function, to run in this process; or the path of a solution file, to run isolated.
        device: For a problem file. By default the GPU, if there is one.
        against: Time it against eager and the modes of `torch.compile`, or against eager alone.
        frozen: New weights reach it by `load_state_dict`. Otherwise they change in place, unannounced.
        fixed_weights: It only ever meets the reference's present weights.
        mode: Of a problem file's modules. "either" tries eval mode, and then the mode in which they are built.
        shapes: Other values for a problem file's sizes, such as `[{"batch_size": 3}]`.
        other_shapes: Also try sizes, strides, alignments and a stream of Burnish's choosing.
        sanitize: Also run a solution file under compute-sanitizer.
        seed: Of the draws, to replay a check. By default a new one.
        limits: On a solution file's time, memory and output.
        backward: Judge and time the gradients too: of its weights, and of its floating-point arguments (only of
            those that require them, if any does).
    """
    from burnish import checker

    options = checker.Options(
        against=against,
        frozen=frozen,
        fixed_weights=fixed_weights,
        mode=mode,
        shapes=shapes,
        other_shapes=other_shapes,
        sanitize=sanitize,
        seed=seed,
        backward=backward,
        limits=limits or checker.Options().limits,
    )
    return checker.check_once(reference, candidate, args, kwargs, device, options)


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    check: bool = False,
) -> Optimized:
    """Joins a saved bundle to the model that it was made for, with no search. A bundle is code: trust its source.

    On another device or version of PyTorch than it was tuned with, it is first checked against the model.

    Args:
        args: An example call for that check, with `kwargs`. Without one, Burnish makes one up.
        device: Which of the bundle's plans to take, such as "cpu", "sm_90" or "H100". By default the nearest.
        check: Check it now, wherever it was tuned and whatever is remembered.
    """
    from burnish import decode, engines
    from burnish.runtime.bundle import is_decoder

    if is_decoder(path):
        return decode.load(path, model, device, check)
    return engines.load(path, model, args, kwargs, device, check)


def retune(
    path: str | os.PathLike[str],
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | str = 60,
) -> Optimized:
    """Optimises the model on this machine, with the options that made the bundle. `save(path, add=True)` keeps both."""
    from burnish.pipeline.retuning import options_of

    return _optimized(model, args, kwargs, options_of(path, model, args, kwargs, budget))


def _optimized(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options
) -> Optimized:
    from burnish import pipeline

    return _watched(partial(pipeline.run, model, args, kwargs, options), 4)


def _watched(run: Callable[[Listener | None], Fast], stacklevel: int = 3) -> Fast:
    if not _is_watched():
        fast = run(None)
        if not fast.report.kernels:
            reasons = fast.report.notes or dict.fromkeys(region.reason for region in fast.report.regions)
            message = " ".join(["Burnish returns a model with none of its own kernels.", *reasons])
            warnings.warn(f"{message} See its `report`.", FallbackWarning, stacklevel=stacklevel)
        return fast

    from rich.console import Console

    from burnish.report import progress_display, summary

    with progress_display() as listener:
        fast = run(listener)
    Console(stderr=True).print(summary(fast.report))
    return fast


def _is_watched() -> bool:
    """Whether a person sees what goes to standard error: in a terminal, or in a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"burnish.{_LAZY[name]}"), name)
