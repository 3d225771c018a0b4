"""Finds a model's tensors, and holds what was prepared from them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.export.carried.checks import Spec, Unfit, describe, has_strides, is_dense, is_like
from burnish.export.carried.operators import copied


class Weight(NamedTuple):
    paths: tuple[str, ...]  # several where it is tied
    spec: Spec
    is_written: bool = False


def look_up(value: Any, path: str) -> Any:
    """A path reads like a key of a state dict. None if it leads nowhere."""
    for key in path.split(".") if path else ():
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list | tuple) and key.isdigit():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = getattr(value, key, None)
    return value


def given_for(weight: Weight, sources: Sequence[Any]) -> list[Any]:
    """Under its paths, in the first source that has it, each a module or a state dict."""
    for source in sources:
        found = [source.get(path) if isinstance(source, Mapping) else look_up(source, path) for path in weight.paths]
        if tensors := [each for each in found if each is not None]:
            return tensors
    raise Unfit(f"There is no weight {weight.paths[0]}. Give the model itself, or add a dict with that key.")


def find_weight(weight: Weight, sources: Sequence[Any]) -> Tensor:
    tensors = given_for(weight, sources)
    first, *tied = (placed_weight(tensor, weight) for tensor in tensors)
    is_one = all(tensor is tensors[0] for tensor in tensors)
    if not is_one and not all(torch.equal(first, other) for other in tied):
        raise Unfit(f"{' and '.join(weight.paths)} were tied when the model was optimised, and now differ.")
    return first


def placed_weight(tensor: Any, weight: Weight) -> Tensor:
    """One that is only read may come from another device, and in another layout."""
    spec = weight.spec
    if is_like(tensor, spec) and has_strides(tensor, spec):
        return tensor.detach()
    if weight.is_written or not is_dense(tensor) or tensor.dtype != spec.dtype or tensor.shape != spec.shape:
        strides = f" with the strides {spec.strides}" * weight.is_written
        raise Unfit(f"{weight.paths[0]} is {describe(tensor)}, and must be {describe(spec)}{strides}.")
    return copied(tensor.detach(), spec)


def frozen(prepare: Callable[..., Sequence[Any]], weights: Sequence[Weight], sources: Sequence[Any]) -> list[Any]:
    """Only what a call writes to stays in the sources' memory: new values there would mix with the packed, old ones."""
    values = prepare(*[find_weight(weight, sources) for weight in weights])
    memory = [(weight, given_for(weight, sources)[0].untyped_storage().data_ptr()) for weight in weights]
    borrowed = {at for _, at in memory} - {at for weight, at in memory if weight.is_written}
    copies: dict[int, torch.UntypedStorage] = {}

    def own(value: Tensor) -> Tensor:
        if (at := value.untyped_storage().data_ptr()) not in borrowed or not value.numel():
            return value
        if at not in copies:
            copies[at] = value.untyped_storage().clone()
        return value.new_empty(0).set_(copies[at], value.storage_offset(), value.shape, value.stride())

    return [own(value.resolve_conj().resolve_neg()) if is_dense(value) else value for value in values]


class Prepared(torch.nn.Module):
    """Its tensors are buffers, so that torch.export takes them along. They are no part of a state dict."""

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self._slots = [(f"held{at}", None if isinstance(value, Tensor) else value) for at, value in enumerate(values)]
        for (name, _), value in zip(self._slots, values, strict=True):
            self.register_buffer(name, value if isinstance(value, Tensor) else None, persistent=False)

    def held(self) -> list[Any]:
        return [self._buffers[name] if value is None else value for name, value in self._slots]

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if any(change(buffer) is not buffer for buffer in self.buffers()):
            raise Unfit("An exported model cannot be cast or moved: its kernels are for one type and one device.")
        return self
