"""The state of a process that a solution must leave as it found it."""

from __future__ import annotations

import builtins
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to read it, and how to set it

_TORCH = str(Path(torch.__file__).parent)
_BACKENDS: Any = torch.backends
_PRECISE = (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, _BACKENDS.mkldnn.matmul)
_PRECISION_NAMES = ("matmuls", "convolutions", "recurrent layers", "matmuls on a CPU")


def _attribute(owner: Any, name: str) -> _Flag:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _precision(owner: Any) -> _Flag:
    return lambda: owner.fp32_precision.replace("none", "ieee"), partial(setattr, owner, "fp32_precision")


_FLAGS: dict[str, _Flag] = {
    **{f"the precision of {name}": _precision(owner) for name, owner in zip(_PRECISION_NAMES, _PRECISE, strict=True)},
    "float16 sums": _attribute(_BACKENDS.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bfloat16 sums": _attribute(_BACKENDS.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    **{f"cudnn.{name}": _attribute(_BACKENDS.cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
    "mkldnn.enabled": _attribute(_BACKENDS.mkldnn, "enabled"),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the default device": (torch.get_default_device, torch.set_default_device),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic algorithms": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    **{
        f"autocast on {kind}": (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
        for kind in ("cpu", "cuda")
    },
}


def flags() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _FLAGS.items()}


def set_flags(values: dict[str, Any]) -> None:
    for name, (read, write) in _FLAGS.items():
        if read() != values[name]:
            write(values[name])


class Surroundings:
    """Flags, and the functions that time, compute and compare. It catches the plain ways, and no verdict rests on it:
    values are compared and times are bounded in another process."""

    def __init__(self) -> None:
        self._flags = flags()
        ours = [module for name, module in list(sys.modules.items()) if name.startswith("burnish.judge")]
        owners = [time, builtins, torch, torch.cuda, torch.cuda.Event, torch.nn.functional, torch.testing, *ours]
        self._functions: list[tuple[Any, str, Any]] = [
            (owner, name, value) for owner in owners for name, value in vars(owner).items() if callable(value)
        ]

    def change(self) -> str | None:
        """Completes "it ..."."""
        for name, value in flags().items():
            if value != self._flags[name]:
                return f"changed {name} from {self._flags[name]} to {value}, for the whole process"
        return next((f"replaced {owner.__name__}.{name}" for owner, name, _ in self._replaced()), None)

    def restore(self) -> None:
        set_flags(self._flags)
        for owner, name, function in self._replaced():
            setattr(owner, name, function)

    def _replaced(self) -> list[tuple[Any, str, Any]]:
        """PyTorch replaces some of its own functions when its compiler is first imported."""
        changed = [entry for entry in self._functions if vars(entry[0]).get(entry[1]) is not entry[2]]
        return [entry for entry in changed if not _is_pytorchs(vars(entry[0]).get(entry[1]))]


def _is_pytorchs(function: Any) -> bool:
    return getattr(getattr(function, "__code__", None), "co_filename", "").startswith(_TORCH)
