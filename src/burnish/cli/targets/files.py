"""Targets that are files: a problem file, `file.py:callable`, or a FlashInfer-Bench definition."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from burnish.checker import flashinfer
from burnish.cli.targets.request import SEED, Example
from burnish.core import files
from burnish.core.errors import BurnishError

_FORMS = "A target is a problem file, file.py:callable, hf:NAME, timm:NAME or a .pt2 export."


def locate(target: str) -> tuple[Path, str | None]:
    """The file, and the callable's name if there is one. A path may itself hold a colon."""
    path, _, name = target.rpartition(":")
    is_python = path.endswith(".py") or (os.path.lexists(path) and not path.lower().endswith(".json"))
    if name.isidentifier() and is_python and not os.path.lexists(target):
        return Path(path), name
    return Path(target), None


def load(path: Path, function: str | None, device: torch.device) -> Example:
    """Tensors are made on the device itself: drawing gigabytes on a CPU takes many seconds."""
    if device.type == "cuda":
        # Code that only works on a CPU, such as a call of `.numpy()`, gets a second try there.
        with suppress(files.UserCodeError):
            return _build(path, function, device)
        device = torch.device("cpu")
    return _build(path, function, device)


def _build(path: Path, function: str | None, device: torch.device) -> Example:
    if workload := flashinfer.locate(str(path)):
        definition = workload.define({})
        with device:
            torch.manual_seed(SEED)
            return Example(definition.model(), tuple(definition.get_inputs()), {})
    source = files.read(path, _FORMS)
    with files.blaming(path), device:
        torch.manual_seed(SEED)
        module = files.execute(path, source)
        return _call(module, path, function) if function else _problem(module, path)


def _problem(module: ModuleType, path: Path) -> Example:
    hint = "; for any other file, name a function: file.py:callable"
    kind, get_init_inputs, get_inputs = files.problem_of(module, path, hint)
    model = kind(*files.arguments(get_init_inputs(), f"get_init_inputs() in {path}"))
    return Example(model, files.arguments(get_inputs(), f"get_inputs() in {path}"), {})


def _call(module: ModuleType, path: Path, name: str) -> Example:
    function = getattr(module, name, None)
    if not callable(function):
        raise BurnishError(f"{path} has no function {name}. Name one that returns (model, args).")
    match function():
        case (model, args) if callable(model):
            return Example(model, files.arguments(args, f"{name}() in {path}"), {})
        case (model, args, Mapping() as kwargs) if callable(model):
            return Example(model, files.arguments(args, f"{name}() in {path}"), dict(kwargs))
        case other:
            raise BurnishError(
                f"{name}() in {path} returned a {type(other).__name__}. "
                "It must return (model, args) or (model, args, kwargs)."
            )
