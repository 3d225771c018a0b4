"""A model's twin, with packed layers in the place of linear ones. The model itself stays as it is."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError, first_line
from burnish.core.tree import is_plain_tensor
from burnish.quant import experts
from burnish.quant.layers import PANEL, Packed, PackedEmbedding, PackedLinear


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight, with all the modules that multiply by it."""

    name: str
    modules: tuple[Any, ...]
    stack: str = ""  # its name in a module of experts

    @property
    def weight(self) -> Tensor:
        return getattr(self.modules[0], self.stack or "weight")

    @property
    def shape(self) -> torch.Size:
        """Of its matrix, which may be a copy."""
        return self._as_matrix(self.weight.to("meta")).shape

    @property
    def matrix(self) -> Tensor:
        """A row for each output."""
        return self._as_matrix(self.weight.detach())

    def _as_matrix(self, weight: Tensor) -> Tensor:
        first = self.modules[0]
        return experts.as_matrix(first, weight) if self.stack else weight.T if _is_transposed(first) else weight


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """All but the tiny ones, such as routers, which would gain nothing."""
    users: dict[tuple[int, bool, str], dict[str, nn.Module]] = {}
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for name, module in model.named_modules():
        is_linear = type(module) is nn.Linear or _is_transposed(module)
        weights: dict[str, Any] = {"": module.weight} if is_linear else experts.stacks_of(module)
        for stack, weight in weights.items():
            if _is_bare(module, weight) and min(weight.shape[-2:]) >= PANEL:
                users.setdefault((id(weight), _is_transposed(module), stack), {})[_joined(name, stack)] = module
    layers = (Layer(next(iter(each)), tuple(each.values()), stack) for (*_, stack), each in users.items())
    # A stack leaves the twin altogether, so no other module may need it.
    return {each.name: each for each in layers if not each.stack or holders[id(each.weight)] == len(each.modules)}


def twin_of(model: nn.Module, packed: Mapping[str, Packed], device: torch.device | None = None) -> nn.Module:
    """Its other tensors are its own, so that either can be cast. The large ones share the model's memory."""
    tensors = {id(each): each for each in _tensors(model)}
    layers, copies = layers_of(model), dict[int, Any]()

    def placed(tensor: Any) -> Any:
        if not is_plain_tensor(tensor):
            return tensor
        if tensor.is_meta and device:
            name = next(name for name, each in (*model.named_parameters(), *model.named_buffers()) if each is tensor)
            raise BurnishError(f"{name} is on the meta device, and the bundle does not hold it. Give it its values.")
        moved = tensor.detach().to(device or tensor.device, copy=tensor.ndim < 2)
        is_parameter = isinstance(tensor, nn.Parameter)
        return copies.setdefault(id(tensor), nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved)

    linear = {name: each for name, each in packed.items() if not layers[name].stack}
    stacks = {layers[name]: each for name, each in packed.items() if layers[name].stack}
    firsts = {layers[name].modules[0]: each for name, each in linear.items()}
    tied = {id(module.weight): each for module, each in firsts.items() if not _is_transposed(module)}
    for name, matrix in linear.items():
        for module in layers[name].modules:
            copies[id(module)] = PackedLinear(matrix, placed(module.bias), _is_transposed(module))
    for module in model.modules():
        is_table = type(module) is nn.Embedding and module.max_norm is None and _is_bare(module, module.weight)
        if is_table and id(module.weight) in tied:
            copies[id(module)] = PackedEmbedding(tied[id(module.weight)])
        if id(module) in copies:
            copies[id(module)].training = module.training
    copies |= {id(layer.weight): None for layer in stacks}
    kept = (each for module in model.modules() if id(module) not in copies for each in _tensors(module, False))
    tensors |= {id(each): placed(each) for each in kept if id(each) not in copies}
    try:
        twin = copy.deepcopy(model, copies := tensors | copies)
    except Exception as error:
        raise BurnishError(
            f"`weights` needs a model that can be copied. That fails with {first_line(error)}."
        ) from None
    for layer, matrix in stacks.items():
        for module in layer.modules:
            experts.hand_over(copies[id(module)], layer.stack, matrix)
    return twin


def packed_in(twin: nn.Module) -> dict[str, Packed]:
    """By the names that `layers_of` gave."""
    names: dict[Packed, str] = {}
    for name, module in twin.named_modules():
        own = {"": module.packed} if isinstance(module, PackedLinear) else experts.packed_stacks(module)
        for stack, packed in own.items():
            names.setdefault(packed, _joined(name, stack))
    return {name: packed for packed, name in names.items()}


def bytes_of(model: nn.Module) -> int:
    return sum(each.nbytes for each in _tensors(model))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    yield from module.parameters(recurse)
    yield from module.buffers(recurse)


def _is_transposed(module: nn.Module) -> bool:
    """transformers has a linear layer of its own, with a column for each output."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_bare(module: nn.Module, weight: Any) -> bool:
    """Whether another could take its place with nothing lost."""
    is_patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not is_patched and is_plain_tensor(weight) and weight.is_floating_point()
