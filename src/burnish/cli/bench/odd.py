"""A problem with each size moved to an odd neighbour, which no tile divides."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch

from burnish.checker.problem import ProblemFile
from burnish.cli.targets.request import SEED, Example
from burnish.core.errors import BurnishError
from burnish.core.tree import Flat
from burnish.judge.trace import Trace

Sizes = Mapping[str, int]

# Arguments of operators that say what is computed, and not on how much.
_SETTINGS = ("kernel_size", "stride", "padding", "output_padding", "dilation", "dim", "dims", "dim0", "dim1")


class _Outline(NamedTuple):
    settings: list[Any]
    shapes: list[torch.Size]  # of the arguments and the weights


def odd_sizes(source: ProblemFile) -> dict[str, tuple[int, int]]:
    """Each number that changes, before and after. Those that the file works out from them follow by themselves."""
    own, outline = source.sizes(), _outline(source, {})
    chosen: dict[str, int] = {}
    for name in own if outline else ():
        now = source.sizes(chosen)
        waiting = [other for other in own if now.get(other) == own[other] == own[name]]
        for change in _changes(name, own[name], waiting) if name in waiting else ():
            if outline and (after := _outline(source, chosen | change)):
                if after.settings == outline.settings and after.shapes != outline.shapes:
                    chosen, outline = chosen | change, after
                    break
                if len(change) == 1:  # it is a setting, or a mere number
                    break
    if not chosen:
        raise BurnishError("It has no even size among its globals that can be changed on the meta device.")
    return {name: (own[name], size) for name, size in chosen.items()}


def load(source: ProblemFile, sizes: Sizes, device: torch.device) -> Example:
    with device:
        torch.manual_seed(SEED)
        definition = source.define(sizes)
        model = definition.model(*definition.get_init_inputs())
        return Example(model, tuple(definition.get_inputs()), {}).placed(device, None)


def _changes(name: str, size: int, equals: list[str]) -> Iterator[dict[str, int]]:
    """The nearest first: alone, or with sizes that it may have to match. Groups of 8 get an odd multiple of 8."""
    companies = dict.fromkeys([(name,), *((name, other) for other in equals if other != name), tuple(equals)])
    step = 1
    while size > 0 and size % (2 * step) == 0:
        for company in companies:
            yield dict.fromkeys(company, size - step if size > 2 * step else size + step)
        step *= 2


def _outline(source: ProblemFile, sizes: Sizes) -> _Outline | None:
    """None if the model does not run at these sizes."""
    meta = torch.device("meta")
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            model, args, _ = load(source, sizes, meta)
            with meta, torch.no_grad(), Trace() as trace:
                model(*args)
    except Exception:
        return None
    settings = [
        [step.arguments.get(key) for key in _SETTINGS]
        + [step.arguments["weight"].shape[2:] if step.name == "convolution" else None]
        for step in trace.steps
        if not step.op.is_view and any(key in step.arguments for key in _SETTINGS)
    ]
    weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    return _Outline(settings, [tensor.shape for tensor in (*Flat(args).tensors, *weights)])
