"""A workload of a FlashInfer-Bench definition as a problem."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from burnish.checker import flashinfer_files
from burnish.checker.flashinfer_files import Kernel, Stored, Workload
from burnish.checker.source import Definition
from burnish.core import files
from burnish.core.errors import BurnishError, first_line

_RANGES = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}


class Reference(torch.nn.Module):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *inputs: Any) -> Any:
        return self.run(*inputs)


@dataclass(frozen=True)
class FlashInferProblem:
    path: Path  # of the definition
    kernel: Kernel
    workload: Workload

    @property
    def name(self) -> str:
        return f"{self.path}:{self.workload.uuid}".removesuffix(":")

    def sizes(self) -> dict[str, int]:
        return dict(self.workload.sizes)

    def define(self, sizes: Mapping[str, int]) -> Definition:
        if unknown := [name for name in sizes if name not in self.workload.sizes]:
            known = ", ".join(self.workload.sizes) or "none"
            raise BurnishError(f"{self.path} has no variable axis {unknown[0]}. It has {known}.")
        axes = {**self.kernel.axes, **self.workload.sizes, **sizes}
        given = {name: self._given(name, axes) for name in self.workload.given}
        self._check_constraints(axes | given)
        run = _reference(self.path, self.kernel.reference)
        # Inputs are passed in their order in the file, unless a tool that sorts keys has plainly spoilt that.
        parameters = list(inspect.signature(run).parameters)
        order = parameters if set(parameters) == set(self.kernel.inputs) else list(self.kernel.inputs)
        return Definition(partial(Reference, run), list, partial(self._inputs, order, axes, given))

    def _inputs(self, order: list[str], axes: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        inputs = {name: _placed(given[name]) if name in given else self._random(name, axes) for name in order}
        if not torch.empty(0).is_meta:
            self._check_constraints(axes | inputs)
        return list(inputs.values())

    def _random(self, name: str, axes: dict[str, Any]) -> Any:
        """As FlashInfer-Bench draws them."""
        spec = self.kernel.inputs[name]
        shape, device = ([], "cpu") if spec.axes is None else ([axes[axis] for axis in spec.axes], None)
        if spec.dtype == torch.float4_e2m1fn_x2:
            raise BurnishError(f"PyTorch cannot draw the 4-bit input {name} of {self.name}. Store it in the workload.")
        if not spec.dtype.is_floating_point:
            low, high = _RANGES.get(spec.dtype, (-1024, 1024))
            value = torch.randint(low, high, shape, dtype=spec.dtype, device=device)
        elif spec.dtype.itemsize == 1:
            value = torch.randn(shape, dtype=torch.float16, device=device).clamp_(-2, 2).to(spec.dtype)
        else:
            value = torch.randn(shape, dtype=spec.dtype, device=device)
        if spec.axes is None:
            return value.item()
        return value.softmax(-1) if (self.kernel.op_type, name) == ("sampling", "probs") else value

    def _given(self, name: str, axes: dict[str, Any]) -> Any:
        spec, source = self.kernel.inputs[name], self.workload.given[name]
        if not isinstance(source, Stored):
            return source
        tensor = _load(flashinfer_files.root_of(self.path) / source.path, source.key)
        shape = [axes[axis] for axis in spec.axes or ()]
        if (tensor.dtype, list(tensor.shape)) != (spec.dtype, shape):
            raise BurnishError(
                f"The input {name} of {self.name} is stored as {tensor.dtype}{list(tensor.shape)}, but must be "
                f"{spec.dtype}{shape}. The axes of a stored input cannot change."
            )
        return tensor.item() if spec.axes is None else tensor

    def _check_constraints(self, known: dict[str, Any]) -> None:
        """Those that name an input wait until it is known. They are code, as the reference is."""
        for constraint in self.kernel.constraints:
            code = compile(constraint, "constraint", "eval")
            if any(name in self.kernel.inputs and name not in known for name in code.co_names):
                continue
            try:
                holds = bool(eval(code, {"torch": torch} | known))
            except Exception as error:
                raise BurnishError(
                    f"The constraint `{constraint}` of {self.path} raised {first_line(error)}. Correct the file."
                ) from None
            if not holds:
                sizes = ", ".join(f"{name}={known[name]}" for name in self.workload.sizes)
                raise BurnishError(f"{self.name} breaks its constraint `{constraint}` at {sizes}. Use other sizes.")


def locate(name: str) -> FlashInferProblem | None:
    """For `x.json`, its first workload; for `x.json:N`, the Nth from 1; or one by its uuid or the start of that."""
    if not (parts := re.fullmatch(r"(.*?\.json)(?::([^/]*))?", name, re.IGNORECASE | re.DOTALL)):
        return None
    found, choice = workloads(Path(parts[1])), parts[2] or "1"
    if not found:
        root = flashinfer_files.root_of(Path(parts[1]))
        raise BurnishError(f"{parts[1]} has no workload. Put a .jsonl file of them beside it, or in {root}/workloads.")
    is_number = choice.isdecimal() and len(choice) < 8  # a uuid may start with eight digits
    matches = [each for each in found if each.workload.uuid == choice] or [
        each
        for number, each in enumerate(found, 1)
        if (number == int(choice) if is_number else each.workload.uuid.casefold().startswith(choice.casefold()))
    ]
    if len(matches) != 1:
        raise BurnishError(
            f"{parts[1]} has {len(matches) or 'no'} workloads that match {choice!r}. "
            f"Give a number from 1 to {len(found)}, or a uuid."
        )
    return matches[0]


def workloads(definition: Path) -> list[FlashInferProblem]:
    kernel = flashinfer_files.read_definition(definition)
    return [FlashInferProblem(definition, kernel, each) for each in flashinfer_files.read_workloads(definition, kernel)]


@cache
def _reference(definition: Path, source: str) -> Callable[..., Any]:
    place = Path(f"{definition} (its reference)")
    with files.blaming(place):
        run = getattr(files.execute(place, source), "run", None)
    if not callable(run):
        raise BurnishError(f"The reference in {definition} defines no function called run. Correct the file.")
    return run


def _load(path: Path, key: str) -> Tensor:
    try:
        with path.open("rb") as file:
            flashinfer_files.refuse_pointer(path, file.read(64))
        with torch.device("cpu"), safe_open(path, "pt") as tensors:
            return tensors.get_tensor(key)
    except (OSError, ValueError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BurnishError(f"Cannot read {key!r} from {path}: {cause}. Fetch the whole data set.") from None


def _placed(value: Any) -> Any:
    """A copy on the default device."""
    return torch.empty(value.shape, dtype=value.dtype).copy_(value) if isinstance(value, Tensor) else value
