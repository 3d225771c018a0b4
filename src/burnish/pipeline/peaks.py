"""The peak memory of a call, held against eager's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from burnish.capture import State
from burnish.core.plan import Plan
from burnish.core.sizes import pinned
from burnish.core.tree import Flat
from burnish.judge import bytes_to_judge, peak_bytes
from burnish.pipeline.entrants import Entrant
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.options import AS_EAGER, Options
from burnish.runtime import hoist, internals, occupancy
from burnish.runtime.recipe import Recipe

_NEGLIGIBLE_BYTES = 256 << 10  # a peak that is not worth any speed, or a note


def peak_of(example: Example, call: Callable[..., Any]) -> int | None:
    """cuBLAS keeps a workspace from its first call on. It counts throughout, as the one in a CUDA graph's pool does."""
    if example.device.kind != "cuda":
        return _peak_beside_workspaces(example, call)
    internals.drop_cublas_workspaces()
    example.call(call)  # which takes only those that it needs
    peak, held = _peak_beside_workspaces(example, call) or 0, torch.cuda.memory_allocated(example.device.index)
    internals.drop_cublas_workspaces()
    return peak + held - torch.cuda.memory_allocated(example.device.index)


def _peak_beside_workspaces(example: Example, call: Callable[..., Any]) -> int | None:
    # The state that a call replaces is kept meanwhile: the profiler warns of any older memory that is freed.
    _kept = State((example.model, example.args, example.kwargs)) if example.is_stateful else None
    return peak_bytes(partial(example.call, call), example.device)


def limit(example: Example, asked: int | None = None) -> int | None:
    """The most that a plan's values may fill, if its peak is to count as no higher than eager's, or as was asked."""
    eagers = _peak_beside_workspaces(example, example.model)
    example.restore()
    return asked if eagers is None else min(tolerated(eagers), asked or tolerated(eagers))


def with_eagers(example: Example, options: Options) -> Options:
    """Eager's peak as the limit, if that was asked for."""
    if options.memory != AS_EAGER:
        return options
    eagers = peak_of(example, example.model if options.full_size is None else options.full_size)
    example.restore()
    return replace(options, memory=None if eagers is None else tolerated(eagers))


def of_check(example: Example, batch: Batch) -> int:
    """What the last check will need of a card, going by one call of the model."""
    if example.device.kind != "cuda":
        return 0
    returned: list[Any] = []
    example.restore()
    peak = peak_bytes(lambda: returned.append(example.call(example.model, batch)), example.device) or 0
    given = State((example.model, batch.args, batch.kwargs)).tensors.values()
    held = peak + sum(tensor.numel() * tensor.itemsize for tensor in given)
    return bytes_to_judge(held, sum(tensor.numel() for tensor in Flat(returned).tensors))


def tolerated(eagers: int) -> int:
    return max(eagers + eagers // 100, _NEGLIGIBLE_BYTES)


def packed_bytes(recipe: Recipe) -> int:
    """A frozen plan's are no part of a call."""
    return 0 if recipe.frozen else occupancy.packed_bytes(_plans(recipe))


def least_bytes(recipe: Recipe) -> int:
    """That its plans could do with, packed weights aside. Nothing is foretold where sizes vary."""
    if any(graph.variant for graph in recipe.graphs.values()):
        return 0
    return max((occupancy.highest(hoist(plan)[1]) for plan in _plans(recipe)), default=0)


def excess(ours: Entrant, eager: Entrant) -> str:
    """A note, or nothing if there is none to speak of."""
    if ours.peak_bytes is None or eager.peak_bytes is None or ours.peak_bytes <= tolerated(eager.peak_bytes):
        return ""
    packed, rest = ours.packed_bytes, ours.peak_bytes - ours.packed_bytes - ours.pooled_bytes
    causes = [
        f"weights that a live plan packs at each call take {shown(packed)}" * bool(packed),
        f"its CUDA graphs keep {shown(ours.pooled_bytes)}" * bool(ours.pooled_bytes),
        "its kernels keep more copies and intermediates" * (rest > tolerated(eager.peak_bytes)),
    ]
    peaks = f"{shown(ours.peak_bytes)} at its peak, and eager only {shown(eager.peak_bytes)}"
    return f"Burnish's plan holds {peaks}: {'; '.join(filter(None, causes))}."


def _plans(recipe: Recipe) -> list[Plan]:
    return [pinned(graph.plan) for graph in recipe.graphs.values()]


def shown(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
