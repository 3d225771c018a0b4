"""The user's own model and example, set up to be examined."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.precision import Precision
from burnish.judge import memory, operators, outcome
from burnish.judge.subject import Subject

Function = Callable[..., Any]


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    position: int


@dataclass(frozen=True)
class Signature:
    """The arguments of a call, less their tensors."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    leaves: tuple[Any, ...]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Tensor]]:
        arguments = tuple(args), dict(kwargs)
        leaves = {id(leaf): leaf for _, leaf in outcome.leaves(arguments)}
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor) and operators.is_plain(leaf)]
        leaves |= {id(tensor): Slot(position) for position, tensor in enumerate(tensors)}
        return Signature(copy.deepcopy(arguments, dict(leaves)), tuple(leaves.values())), tensors

    def filled(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Each call gets containers of its own, since a model may add to a list or a cache."""
        known = {id(leaf): tensors[leaf.position] if isinstance(leaf, Slot) else leaf for leaf in self.leaves}
        return copy.deepcopy(self.arguments, known)


class Reference:
    """Its subject's inputs are private copies of the arguments' tensors, then the weights that are `redrawn`.

    Those weights are the model's own tensors, so that whatever reads them sees the draws. `restore` gives them back.
    """

    def __init__(
        self,
        model: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        redrawn: Collection[str] = (),
        keeps_triangles: bool = False,
        precision: Precision | None = None,
    ) -> None:
        self.model, self._keeps_triangles = model, keeps_triangles
        self.signature, examples = Signature.of(args, kwargs)
        paths = {id(leaf): path for path, leaf in outcome.leaves(args) if not path.startswith("[")}  # in `Named` ones
        self._names = [paths.get(id(example), f"input {index}") for index, example in enumerate(examples)]
        self.arguments = [memory.blank(example).requires_grad_(example.requires_grad) for example in examples]
        held = weights_of(model)
        self.redrawn = {name: weight for name, weight in held.items() if name in redrawn and _is_redrawable(weight)}
        self.examples = [*examples, *(weight.detach().clone() for weight in self.redrawn.values())]
        self.cards = sorted({tensor.device.index for tensor in (*examples, *held.values()) if tensor.is_cuda})
        self._state = weights_of(model, with_unsaved=True)
        self._precision = precision or (Precision.current() if self.cards else Precision())
        device = torch.device("cuda", self.cards[0]) if self.cards else torch.device("cpu")
        self._block, self._room = memory.block_size(device), memory.available(device)
        self.seed: int | None = None  # of the generators at each call; without it they are as the user left them
        self.restore()

    @property
    def subject(self) -> Subject:
        """Not kept: it refers to this object, and a cycle would leave gigabytes to the garbage collector."""
        return Subject(
            call=lambda: self.call(self.model),
            inputs=[*self.arguments, *self.redrawn.values()],
            weights=frozenset(range(len(self.arguments), len(self.examples))),
            precision=self._precision,
            isolated=self._isolated,
            block=self._block,
            room=self._room,
            names=[*self._names, *self.redrawn],
            state=self._state,
            keeps_triangles=self._keeps_triangles,
        )

    def call(self, function: Function) -> Any:
        args, kwargs = self.signature.filled(self.arguments)
        return function(*args, **kwargs)

    def restore(self) -> None:
        """Puts the example into the inputs."""
        for tensor, example in zip(self.subject.inputs, self.examples, strict=True):
            memory.fill(tensor, example)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with attributes_kept(self.model), torch.random.fork_rng(devices=self.cards):
            if self.seed is not None:
                seed_generators(self.seed, self.cards)
            yield


def modules_of(model: Function) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        return list(model.modules())
    return modules_of(model.__self__) if isinstance(model, MethodType) else []  # type: ignore[arg-type]


def weights_of(model: Function, with_unsaved: bool = False) -> dict[str, Tensor]:
    """What a checkpoint would hold, each tensor once. The buffers that it would not hold are tables and caches."""
    if not (modules := modules_of(model)):
        return {}
    saved = modules[0].state_dict(keep_vars=True)
    held = [*modules[0].named_parameters(), *modules[0].named_buffers()]
    return {name: tensor for name, tensor in held if (with_unsaved or name in saved) and operators.is_plain(tensor)}


def seed_generators(seed: int, cards: Sequence[int]) -> None:
    for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in cards)):
        generator.manual_seed(seed)


@contextmanager
def attributes_kept(model: Function) -> Iterator[None]:
    """Puts back the attributes that a call rebinds, and what it adds to the lists and dicts among them."""
    tables: list[Any] = [vars(module) for module in modules_of(model)]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict | list)]
    saved = [copy.copy(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            _restore(table, before)


def _restore(table: Any, before: Any) -> None:
    if isinstance(table, list):
        table[:] = before
        return
    for key in table.keys() - before.keys():
        del table[key]
    for key, value in before.items():
        if key not in table or table[key] is not value:
            table[key] = value


def _is_redrawable(weight: Tensor) -> bool:
    """Counters, indices and masks are part of a model's structure. No checkpoint has others in their place."""
    if not operators.is_inexact(weight.dtype) or not weight.numel() or weight.is_inference():
        return False
    if isinstance(weight, nn.Parameter) or weight.is_complex() or weight.numel() <= 2:
        return True
    low, high = weight.float().aminmax()
    return bool(low == high) or not bool(((weight == low) | (weight == high)).all())
