"""From a solution's file to a model, inside its host."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish.core import files
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.judge.reference import Function, seed_generators
from burnish.judge.solutions import weights


@dataclass(frozen=True)
class Construction:
    """How the reference was built, and so how a solution is."""

    init_inputs: tuple[Any, ...]
    seed: int
    device: str  # the default one while it is built
    is_eval: bool
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the reference's weights


class SolutionFile:
    """`problem` is the source of the problem's file."""

    def __init__(self, path: Path, problem: bytes | str, device: Device) -> None:
        source = files.read(path)
        self._module, self._device = files.execute(path, source, given=_borrowed(path, source, problem)), device
        self.has_class = callable(getattr(self._module, "ModelNew", None))
        if not self.has_class and not callable(getattr(self._module, "run", None)):
            raise BurnishError("the file defines neither the class ModelNew nor a function called run")
        if device.kind == "cpu" and "triton" in sys.modules:
            self._mended = importlib.import_module("burnish.runtime.interpreter").mended()

    def build(self, construction: Construction) -> Function:
        if not self.has_class:
            return self._module.run
        try:
            return self._built(construction, construction.device)
        except (TypeError, RuntimeError):  # code that only works on a CPU, such as a call of `.numpy()`
            if construction.device == "cpu":
                raise
            return self._built(construction, "cpu")

    def _built(self, construction: Construction, where: str) -> Function:
        with torch.device(where):
            seed_generators(construction.seed, [self._device.index] if self._device.kind == "cuda" else [])
            model = self._module.ModelNew(*construction.init_inputs)
        if isinstance(model, nn.Module):
            weights.materialise(model.to(str(self._device)), construction.shapes)
            if construction.is_eval:
                model.eval()
        return model


def _borrowed(path: Path, source: bytes | str, problem: bytes | str) -> dict[str, Any]:
    """KernelBench runs a solution among the problem's globals, and some use those, such as `Model` for a base class."""
    if not (wanted := files.free_names(source) & files.bound_names(problem)):
        return {}
    known = vars(files.execute(path.with_name("__problem__.py"), problem))
    return {name: known[name] for name in wanted & known.keys()}
