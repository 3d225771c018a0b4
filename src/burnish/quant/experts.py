"""transformers' experts, whose matrices are stacked in one tensor. Such a stack is packed as one tall matrix."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from burnish.quant.layers import Packed


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    """Every model's experts say which way their matrices lie, for the products that they all share."""
    if not (hasattr(module, "is_transposed") and hasattr(module, "num_experts")):
        return {}
    named = module.named_parameters(recurse=False)
    return {name: each for name, each in named if each.ndim == 3}


def as_matrix(module: nn.Module, stack: Tensor) -> Tensor:
    """A row for each output of each expert."""
    return (stack.mT if module.is_transposed else stack).flatten(0, 1)


def hand_over(module: nn.Module, stack: str, packed: Packed) -> None:
    """To a copy that was made without that stack."""
    module.packed_stacks = nn.ModuleDict(packed_stacks(module) | {stack: packed})
    module.forward = partial(_forward, module)


def packed_stacks(module: Any) -> dict[str, Packed]:
    return dict(getattr(module, "packed_stacks", {}))


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its own, on a stand-in that has the weights for this call. The compiler unpacks only those that are looked up."""
    x = (*args, *kwargs.values())[0]
    stacks = {
        name: each.dense(x).unflatten(0, (module.num_experts, -1)) for name, each in packed_stacks(module).items()
    }
    stand_in = copy.copy(module)
    stand_in._parameters = module._parameters | {
        name: stack.mT if module.is_transposed else stack for name, stack in stacks.items()
    }
    return type(module).forward(stand_in, *args, **kwargs)
