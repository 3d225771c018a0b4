"""All that the judge takes from PyTorch's private modules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch._C import _profiler
from torch._decomp import decomposition_table
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class Mode(TorchDispatchMode):
    """Sees every operator that runs inside it. Arguments come by their names in the schema."""

    supports_higher_order_operators = True
    is_below_autograd = False  # which otherwise has taken composite operators, such as matmul, apart

    def handle(self, op: OpOverload, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if (self.is_below_autograd or torch.is_inference_mode_enabled()) and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        return self.handle(op, dict(zip(parameters(op), args, strict=False)) | kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo, which takes seconds


def unwatched() -> AbstractContextManager[Any]:
    """No mode sees what runs inside."""
    return _disable_current_modes()


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def cpu_allocations(work: Callable[[], object]) -> list[int] | None:
    """The bytes that this thread takes and gives back, in order. The older profiler starts no tracer, and is silent."""
    if torch.autograd._profiler_enabled():
        return None
    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.CPU, False, True, False, False, False, _profiler._ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]


def decomposed(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """Runs PyTorch's own definition of an operator in simpler ones."""
    definition: Callable[..., Any] = decomposition_table[op]
    given = [parameter for parameter in op._schema.arguments if parameter.name in arguments]
    positional = [arguments[parameter.name] for parameter in given if not parameter.kwarg_only]
    return definition(*positional, **{item.name: arguments[item.name] for item in given if item.kwarg_only})


def can_decompose(op: OpOverload) -> bool:
    return op in decomposition_table


@cache
def declared_writes(op: OpOverload) -> tuple[str, ...]:
    return tuple(item.name for item in op._schema.arguments if item.alias_info and item.alias_info.is_write)


@cache
def parameters(op: OpOverload) -> tuple[str, ...]:
    return tuple(item.name for item in op._schema.arguments)


def convolution_without_cudnn(**arguments: Any) -> torch.Tensor:
    return torch._convolution(**arguments, benchmark=False, deterministic=False, cudnn_enabled=False, allow_tf32=False)


def softmax_or_zeros(scores: torch.Tensor) -> torch.Tensor:
    """Along the last dimension, with zeros for a row that is all hidden."""
    return torch.ops.aten._safe_softmax(scores, -1)
