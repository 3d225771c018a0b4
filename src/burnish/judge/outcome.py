"""What a caller can see of one call: the results' values, and their form."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from burnish.core.tree import PLAIN_TENSORS
from burnish.judge import operators

Form = dict[str, dict[str, str]]  # for each result by its name, all that must be exactly as in eager

OWN_MEMORY = "of its own"
GRADIENT = "the gradient of "  # how the name of one begins

TWIN = "twin"  # another gradient that overlaps it. Autograd would let both `grad`s keep it, and add to it twice.
_LAYOUT = ("strides", "memory")
_FINGERPRINT_ROW = 1 << 10


class Named(dict[str, Any]):
    """Results whose keys are what messages call them."""


def leaves(item: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Looks into containers, dataclasses and other objects that hold tensors, such as a cache."""
    if isinstance(item, Tensor | Enum | ModuleType) or callable(item) or id(item) in parents:
        yield path, item
        return
    if isinstance(item, Named):
        path, children = "", dict(item)
    elif isinstance(item, Mapping):
        children = {f"[{key!r}]": child for key, child in item.items()}
    elif isinstance(item, tuple | list):
        children = {f"[{index}]": child for index, child in enumerate(item)}
    elif dataclasses.is_dataclass(item):
        children = {f".{field.name}": getattr(item, field.name, None) for field in dataclasses.fields(item)}
    else:
        children = {f".{key}": child for key, child in getattr(item, "__dict__", {}).items()}
    found = [leaf for key, child in children.items() for leaf in leaves(child, path + key, (*parents, id(item)))]
    is_container = isinstance(item, Mapping | tuple | list) or dataclasses.is_dataclass(item)
    yield from found if is_container else [pair for pair in found if isinstance(pair[1], Tensor)] or [(path, item)]


def values(returned: Any) -> dict[str, Tensor]:
    """The numbers in a result. A Python float came from a tensor, so it is judged as one."""
    found = {}
    for path, leaf in leaves(returned, "output"):
        if isinstance(leaf, float):
            found[path] = torch.tensor(leaf, dtype=torch.float32, device="cpu")
        elif isinstance(leaf, Tensor):
            found[path] = leaf if leaf.layout == torch.strided else leaf.to_dense()
    return found


def form(returned: Any, inputs: Sequence[Tensor]) -> Form:
    owners = {_memory(tensor): f"input {index}" for index, tensor in enumerate(inputs) if _memory(tensor)}
    described: Form = {}
    gradients: dict[int, dict[str, Tensor]] = {}  # by their memory
    for path, leaf in leaves(returned, "output"):
        if isinstance(leaf, Tensor):
            described[path] = _describe(leaf, owners.get(_memory(leaf)))
            if _memory(leaf):
                owners.setdefault(_memory(leaf), path)
            if is_gradient(path) and _memory(leaf):
                others = gradients.setdefault(_memory(leaf), {})
                if twin := next((name for name, other in others.items() if _overlap(leaf, other)), None):
                    described[path][TWIN] = twin
                others[path] = leaf
        else:
            is_constant = isinstance(leaf, int | str | Enum | torch.dtype | torch.device)
            described[path] = {"type": type(leaf).__name__, "value": repr(leaf) if is_constant else ""}
    return described


def is_gradient(name: str) -> bool:
    return name.startswith(GRADIENT)


def laid_out_as(expected: Form, actual: Form) -> Form:
    """`actual`, but for its strides and the memory that its results share."""
    return {
        path: facts | {fact: value for fact, value in expected.get(path, {}).items() if fact in _LAYOUT}
        for path, facts in actual.items()
    }


def difference(expected: Form, actual: Form) -> str | None:
    if expected.keys() != actual.keys():
        odd = min(expected.keys() ^ actual.keys())
        return f"{odd} is missing" if odd in expected else f"eager has no {odd}"
    for path, fact in differing(expected, actual):
        found, value = actual[path].get(fact), expected[path].get(fact)
        if fact == TWIN:
            return f"{path} is a view of {found}, so accumulating into one would change the other"
        if (found, value) == ("NoneType", "Tensor"):
            return f"{path} is missing: it is None where eager has a tensor"
        if fact == "memory":
            return f"{path} has memory {found}, where eager's has memory {value}"
        return f"{path} has {fact} {found} where eager has {value}"
    return None


def differing(expected: Form, actual: Form) -> Iterator[tuple[str, str]]:
    """Results, each with a fact that is not eager's. Autograd lays a gradient out anew if it must."""
    for path, facts in expected.items():
        hidden = (*_LAYOUT, TWIN) if is_gradient(path) else ()
        if TWIN in actual[path] and TWIN not in facts:
            yield path, TWIN
        yield from ((path, fact) for fact in facts if fact not in hidden and actual[path].get(fact) != facts[fact])


def fingerprint(tensor: Tensor) -> int:
    """Changes when any bit does, and when values change places, at the cost of reading the memory twice."""
    if not operators.is_plain(tensor):
        return 0
    flat = operators.whole_storage(tensor).view(torch.uint8)
    body = len(flat) // (8 * _FINGERPRINT_ROW) * (8 * _FINGERPRINT_ROW)
    rows = flat[:body].view(torch.int64).view(-1, _FINGERPRINT_ROW) if body else flat.new_zeros(0, 1).long()
    sums = torch.cat([rows.sum(1), rows.sum(0), flat[body:].long()])
    sums ^= sums >> 32  # or a change in the highest bits alone could be lost in the products
    return int((sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum())


def strides(tensor: Tensor) -> str:
    """As a form gives them: only those that matter."""
    return str(tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1))


def _describe(tensor: Tensor, owner: str | None) -> dict[str, str]:
    kind = "Tensor" if type(tensor) in PLAIN_TENSORS else f"{type(tensor).__name__} (a subclass)"
    facts = {"type": kind, "dtype": str(tensor.dtype), "shape": str(tuple(tensor.shape)), "device": str(tensor.device)}
    if not _memory(tensor):
        return facts
    return facts | {"strides": strides(tensor), "memory": f"shared with {owner}" if owner else OWN_MEMORY}


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Of two objects that autograd may adopt. It copies one with gaps, so only the first element of that counts."""

    def end(tensor: Tensor) -> int:
        is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
        return tensor.data_ptr() + (tensor.nbytes if is_dense else 1)

    return a is not b and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if operators.is_plain(tensor) and tensor.numel() else 0
