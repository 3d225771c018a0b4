"""Everything that capture needs from PyTorch's private modules."""

from __future__ import annotations

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from burnish.core.plan import Symbol

__all__ = [
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "OpOverload",
    "ShapeEnv",
    "enable_python_dispatcher",
]


def symbolic_size(shapes: ShapeEnv, symbol: Symbol) -> torch.SymInt:
    hint = max(symbol.typical, 2)  # PyTorch takes sizes 0 and 1 for constants
    variable = shapes.create_symbol(hint, ConstantSource(symbol.name), DimDynamic.DYNAMIC)
    size = shapes.create_symintnode(variable, hint=hint)
    assert isinstance(size, torch.SymInt)
    return size


def was_written(tensor: FunctionalTensor) -> bool:
    return torch._functionalize_has_data_mutation(tensor.elem)  # type: ignore[attr-defined]


def was_reshaped(tensor: FunctionalTensor) -> bool:
    """Whether an in-place operator changed its sizes, its strides or its storage."""
    moved = torch._functionalize_was_storage_changed(tensor.elem)  # type: ignore[attr-defined]
    return moved or torch._functionalize_has_metadata_mutation(tensor.elem)  # type: ignore[attr-defined]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata
