"""Everything that the backend needs from PyTorch's private modules."""

from __future__ import annotations

from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx


def register(name: str, backend: Any) -> None:
    """Unless an entry point has the name already, and Dynamo will register it itself."""
    if name not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name)


def is_held(placeholder: fx.Node) -> bool:
    """Whether it is a parameter, or Dynamo found it on a module."""
    is_static = (placeholder.meta.get("tensor_dict") or {}).get("_dynamo_static_input_type")
    return bool(is_static) or isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)


def is_wrapped_float(placeholder: fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor."""
    return getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def writes_to(tensor: Tensor) -> int:
    """How many PyTorch has counted."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def bounds(size: Any) -> tuple[int, float]:
    """What Dynamo's guards have settled of a symbolic size. It may be infinite above."""
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return max(int(known.lower), 1), float(known.upper)


def marked_maximum(tensor: Tensor, dim: int) -> int | None:
    """As the user gave it to `mark_dynamic`."""
    return next((mark.max for mark in getattr(tensor, "_dynamo_dynamic_range", ()) if mark.dim == dim), None)
