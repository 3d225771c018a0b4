"""Finds the reference's weights among a solution's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from burnish.core.assessment import Weights
from burnish.judge import memory, operators, outcome
from burnish.judge.reference import Function, modules_of, weights_of


@dataclass(frozen=True)
class Held:
    shape: tuple[int, ...]
    dtype: torch.dtype
    fingerprint: int

    @staticmethod
    def of(tensor: Tensor) -> Held:
        values = tensor.detach().clone(memory_format=torch.contiguous_format)
        return Held(tuple(tensor.shape), tensor.dtype, outcome.fingerprint(values))


@dataclass(frozen=True)
class Holdings:
    """A solution's tensors, as it was built."""

    weights: dict[str, Held]
    has_others: bool  # whether it may hold tensors that are neither parameters nor buffers

    @staticmethod
    def of(model: Function) -> Holdings:
        weights = weights_of(model, with_unsaved=True)
        known = set(map(id, weights.values()))
        has_others = not modules_of(model) or any(id(tensor) not in known for tensor in all_tensors(model))
        return Holdings({name: Held.of(tensor) for name, tensor in weights.items()}, has_others)


@dataclass(frozen=True)
class Match:
    names: dict[str, str]  # the solution's, by the reference's
    dropped: tuple[str, ...]  # the solution has no tensor left that could hold them, so it holds them to be idle
    doubtful: tuple[str, ...]  # it may hold them in some other form, and a norm's ones and zeros show nothing of that
    account: Weights


def match(reference: Mapping[str, Tensor], solution: Holdings) -> Match:
    """By name and shape; then by the values that the same seed gave both."""
    theirs = solution.weights
    by_name = {
        name: name for name, tensor in reference.items() if name in theirs and theirs[name].shape == tensor.shape
    }
    by_seed = _by_values(
        {name: Held.of(tensor) for name, tensor in reference.items() if name not in by_name},
        {name: held for name, held in theirs.items() if name not in by_name},
    )
    names = by_name | by_seed
    rest = tuple(name for name in reference if name not in names)
    may_hide_them = solution.has_others or len(names) < len(theirs)
    account = Weights(tuple(by_name), tuple(by_seed), rest if may_hide_them else ())
    doubtful = tuple(name for name in account.unmatched if _is_level(reference[name]))
    return Match(names, () if may_hide_them else rest, doubtful, account)


def load(model: Function, values: Sequence[tuple[Tensor, Tensor]], is_announced: bool) -> None:
    """Writes each weight's new value. A frozen model may have folded the old ones, so it is told in the usual way."""
    with torch.inference_mode() if any(weight.is_inference() for weight, _ in values) else nullcontext():
        for weight, value in values:
            memory.fill(weight.data, value)
        if is_announced and values:
            root = modules_of(model)[0]
            root.load_state_dict(root.state_dict())


def materialise(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Gives lazy weights the shapes of the reference's, so that they can be matched by name."""
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(weight) and name in shapes:
            cast(Any, weight).materialize(tuple(shapes[name]))


def all_tensors(model: Function) -> list[Tensor]:
    """Parameters, buffers and attributes."""
    found = operators.tensors([list(vars(module).values()) for module in modules_of(model)])
    return list(filter(operators.is_plain, found))


def _by_values(ours: Mapping[str, Held], theirs: Mapping[str, Held]) -> dict[str, str]:
    """Norms start as ones and zeros. Such twins pair up by their last names, and what is left in order."""
    groups: defaultdict[Held, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, weights in enumerate((ours, theirs)):
        for name, held in weights.items():
            groups[held][side].append(name)
    pairs: dict[str, str] = {}
    for left, right in groups.values():
        for last in {*map(_last_name, left)}:
            pairs |= _in_order(*([name for name in side if _last_name(name) == last] for side in (left, right)))
        taken = set(pairs.values())
        pairs |= _in_order([name for name in left if name not in pairs], [name for name in right if name not in taken])
    return {name: pairs[name] for name in ours if name in pairs}


def _in_order(left: Sequence[str], right: Sequence[str]) -> dict[str, str]:
    return dict(zip(left, right, strict=True)) if len(left) == len(right) else {}


def _is_level(weight: Tensor) -> bool:
    return weight.numel() > 1 and bool((weight == weight[(0,) * weight.ndim]).all())


def _last_name(name: str) -> str:
    return name.rpartition(".")[2]
