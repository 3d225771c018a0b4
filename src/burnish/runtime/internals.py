"""All that the runtime takes from PyTorch's private modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload


def allocator(kind: str) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device, past the dispatcher. It is what Inductor calls."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}")


def stream_getter() -> Callable[[int], int]:
    """From a device's index to the handle of this thread's current stream, without making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream


def library() -> str:
    """The file of PyTorch's extension, through which the libraries that it links are found."""
    return torch._C.__file__


def native(operator: OpOverload) -> Callable[..., Any]:
    return operator._op


def schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def is_composite(operator: OpOverload) -> bool:
    """Whether it is written in other operators, in which case nothing holds it to its schema's word on aliasing."""
    return torch._C._dispatch_has_kernel(operator.name()) and operator._can_decompose()  # `mul.int` has none


def release_saved(context: Any) -> None:
    """Inside an `autograd.Function`'s backward: lets go of what it saved, unless the graph is to be retained."""
    context.maybe_clear_saved_tensors()


def retains_graph() -> bool:
    """Inside a backward pass: whether another may follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def hooks_saved_tensors() -> bool:
    """Whether checkpointing, offloading or the like must be handed all that is saved."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


is_autocasting = torch._C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
function_modes = torch._C._len_torch_function_stack


def is_transforming() -> bool:
    """Whether something other than plain execution must see each operator: a dispatch mode, vmap, a tracer."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def function_mode_names() -> tuple[str, ...]:
    """`torch.set_default_device` installs a mode too, which is named after its device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple(str(mode.device) if type(mode).__name__ == "DeviceContext" else repr(mode) for mode in modes)
