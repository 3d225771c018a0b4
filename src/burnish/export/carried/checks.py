"""Refuses what the kernels were not built for."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


class Unfit(ValueError):
    """A call, a weight or a machine that this file was not built for."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def describe(value: Any) -> str:
    if not isinstance(value, Tensor | Spec):
        return f"a {type(value).__name__}"
    return f"{value.dtype}{list(value.shape)} on {value.device}"


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_like(value: Any, spec: Spec) -> bool:
    return is_dense(value) and value.dtype == spec.dtype and value.device == spec.device and value.shape == spec.shape


def has_strides(tensor: Tensor, spec: Spec) -> bool:
    """No step is taken along a dimension of size 1."""
    return all(has == spec.strides[dim] or spec.shape[dim] == 1 for dim, has in enumerate(tensor.stride()))


def check_tensor(value: Any, label: str, spec: Spec) -> None:
    if not is_like(value, spec):
        raise Unfit(f"{label} is {describe(value)}, and must be {describe(spec)}.")
    if not has_strides(value, spec):
        raise Unfit(f"{label} has the strides {value.stride()}, and must have {spec.strides}.")
    check_inference(value, label)


def check_inference(tensor: Tensor, label: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Unfit(f"{label} needs gradients, and this is for inference alone. Call it under torch.no_grad().")


def check_constant(value: Any, label: str, wanted: Any) -> None:
    """As text, NaN equals itself and -0.0 differs from 0.0."""
    is_inexact = isinstance(wanted, float | complex) and (wanted == 0 or wanted != wanted)
    if type(value) is not type(wanted) or (repr(value) != repr(wanted) if is_inexact else value != wanted):
        raise Unfit(f"{label} must be {wanted!r}, as it was when the model was optimised.")


def check_container(value: Any, label: str, kind: Any, keys: Sequence[Any]) -> None:
    if type(value) is not kind or len(value) != len(keys) or (kind is dict and tuple(value) != keys):
        holding = f"the keys {keys}" if kind is dict else f"the length {len(keys)}"
        raise Unfit(f"{label} must be a {kind.__name__} with {holding}.")


def steps_of(value: Any, label: str, dim: int, low: int, high: int, step: int) -> int:
    """The value of a symbol: how many steps long a dimension is."""
    if not (is_dense(value) and value.ndim > dim and low <= value.shape[dim] <= high and value.shape[dim] % step == 0):
        wanted = f"{low}..{high}" + f" by {step}" * (step > 1)
        raise Unfit(f"{label} is {describe(value)}, and its dimension {dim} must lie in {wanted}.")
    return value.shape[dim] // step


def at_most(size: int, limit: int) -> bool:
    """For a choice between kernels that are all right. It must not narrow the range of an exported program."""
    return statically_known_true(size <= limit) if torch.compiler.is_exporting() else size <= limit


@torch.compiler.assume_constant_result
def changed_setting(
    autocast: tuple[tuple[str, torch.dtype | None], ...],
    default_dtype: torch.dtype,
    is_deterministic: bool,
    tf32: tuple[str, ...],
) -> str:
    """Which of PyTorch's global settings would now have the model compute something else, if any."""
    for kind, dtype in autocast:
        if (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None) != dtype:
            return f"Autocast on {kind} must be {dtype or 'off'}, as it was when the model was optimised."
    if torch.get_default_dtype() != default_dtype:
        return f"The default dtype must be {default_dtype}, as it was when the model was optimised."
    if torch.are_deterministic_algorithms_enabled() and not is_deterministic:
        return "The kernels may not be deterministic. Optimise the model with deterministic algorithms switched on."
    for flags in tf32:
        library, operators = flags.split(".")
        if getattr(getattr(torch.backends, library), operators).fp32_precision != "tf32":
            return f'The kernels use TF32. Permit that with torch.backends.{flags}.fp32_precision = "tf32".'
    return ""


def warn_of_versions(versions: dict[str, str]) -> None:
    for name, checked in versions.items():
        if (found := importlib.import_module(name).__version__).split(".")[:2] != checked.split(".")[:2]:
            warnings.warn(f"These kernels were checked with {name} {checked}, and this is {found}.", stacklevel=2)
