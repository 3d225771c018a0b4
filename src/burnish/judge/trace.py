"""Watches one run of a function: what it computed, and what it changed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from burnish.judge import operators
from burnish.judge.internals import Mode, OpOverload
from burnish.judge.operators import Arguments, Draws

Place = tuple[torch.dtype, torch.Size, tuple[int, ...], int, bool]  # how a tensor reads its storage


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the run. It was `given` from outside, or is the result at `position` of a step."""

    shape: torch.Size
    dtype: torch.dtype
    given: Tensor | None = None
    step: Step | None = None
    position: int = 0
    owner: Tensor | None = None  # the tensor from outside in whose memory it lies, behind any views and writes


@dataclass(frozen=True, eq=False)
class Step:
    op: OpOverload
    arguments: Arguments  # with values in place of tensors
    shapes: tuple[torch.Size, ...]  # of its results
    nbytes: int = 0  # of those
    draws: Draws = ()  # as they were before it

    @property
    def name(self) -> str:
        return operators.name(self.op)

    @property
    def operands(self) -> list[Value]:
        return operators.found(Value, self.arguments)

    @property
    def is_view(self) -> bool:
        """Of another value. The conjugate of a Python number is not."""
        return operators.is_view(self.op) and bool(self.operands)

    def run(self, arguments: Arguments) -> Any:
        """What it does in place, it does to a copy."""
        return self.op(**arguments | {key: arguments[key].clone() for key in operators.written(self.op, arguments)})


class Trace(Mode):
    """Records the steps, keeping no intermediate alive, and saves whatever older memory is about to be written."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.is_repeatable = True  # whether the steps tell all that it did, so that they can run again in its place
        self._is_free = True  # of draws, and of writes but for pointwise ones
        self._values = WeakIdKeyDictionary()
        self._fresh: WeakSet[UntypedStorage] = WeakSet()
        self._versions: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()  # of what the steps computed
        self._places: WeakKeyDictionary[UntypedStorage, dict[Place, tuple[Value, int]]] = WeakKeyDictionary()
        self._saved: dict[UntypedStorage, tuple[Tensor, UntypedStorage]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    @property
    def is_pure(self) -> bool:
        """Whether the steps can run again in any order, any number of times, and in slices."""
        return self.is_repeatable and self._is_free

    @property
    def written(self) -> list[Tensor]:
        """A view into each storage that was there before the run and that it wrote to."""
        return [tensor for tensor, _ in self._saved.values()]

    def undo(self) -> None:
        """Puts back what the run changed. May be called again after another function has done the same."""
        for storage, (_, before) in self._saved.items():
            if storage.nbytes() == before.nbytes():
                storage.copy_(before)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = self._newcomer(tensor)
        value, version = self._values[tensor]
        if version != self._version(tensor):  # it was written through an alias
            self.is_repeatable = False
        return value

    def handle(self, op: OpOverload, arguments: Arguments) -> Any:
        recorded = operators.mapped(Tensor, self.value, arguments)
        self._save(op, arguments)
        draws = operators.draws(op, arguments)
        result = op(**arguments)
        results = operators.tensors(result)
        step = Step(op, recorded, tuple(map(_shape, results)), sum(map(_bytes, results)), draws)
        self.steps.append(step)
        if step.name == "lift_fresh":
            self._fresh.update(_storages(results))
        elif not op.is_view:
            new = _storages(results) - _storages(operators.tensors(arguments))
            self._fresh.update(new)
            self._versions.update(dict.fromkeys(new, 0))
        sources = dict(zip(map(_storage, operators.tensors(arguments)), step.operands, strict=True))
        for position, tensor in enumerate(results):
            source = sources.get(_storage(tensor)) if operators.is_plain(tensor) else None
            owner = source.owner if source else None
            value = Value(_shape(tensor), tensor.dtype, step=step, position=position, owner=owner)
            self._values[tensor] = value, (version := self._version(tensor))
            if version is not None:
                self._places.setdefault(tensor.untyped_storage(), {})[_place(tensor)] = value, version
        return result

    def _newcomer(self, tensor: Tensor) -> tuple[Value, int | None]:
        """Autograd hands back what it has saved as new objects, and no operator need show where those came from."""
        if self._version(tensor) is not None:
            if known := self._places.get(tensor.untyped_storage(), {}).get(_place(tensor)):
                return known
            self.is_repeatable = False
        return Value(_shape(tensor), tensor.dtype, given=tensor, owner=tensor), self._version(tensor)

    def _version(self, tensor: Tensor) -> int | None:
        return self._versions.get(tensor.untyped_storage()) if operators.is_plain(tensor) else None

    def _fills_its_storage(self, tensor: Tensor) -> bool:
        return self._version(tensor) is not None and tensor.nbytes == tensor.untyped_storage().nbytes()

    def _save(self, op: OpOverload, arguments: Arguments) -> None:
        keys = operators.written(op, arguments)
        targets = operators.tensors([arguments[key] for key in keys])
        if operators.is_recurrences_backward(op) or torch.Tag.inplace_view in op.tags:
            self.is_repeatable = False
        if operators.is_random(op, arguments) or (targets and not operators.is_pointwise(op)):
            self._is_free = False
        for tensor in targets:
            if not operators.is_plain(tensor):
                self.is_repeatable = False
            elif tensor.untyped_storage() not in self._fresh:
                self._is_free = False
            elif isinstance(arguments.get("self"), Tensor) and keys == ["self"] and self._fills_its_storage(tensor):
                self._versions[tensor.untyped_storage()] += 1  # as in `y += x`, a new tensor would have done as well
            else:
                self.is_repeatable = False
        for tensor in filter(operators.is_plain, targets):
            storage = tensor.untyped_storage()
            if storage not in self._fresh and storage not in self._saved:
                self._saved[storage] = tensor, storage.clone()
        if generator := arguments.get("generator"):
            self._generators.append((generator, generator.get_state()))


def _shape(tensor: Tensor) -> torch.Size:
    return torch.Size() if tensor.is_nested else tensor.shape


def _bytes(tensor: Tensor) -> int:
    return math.prod(_shape(tensor)) * tensor.itemsize


def _place(tensor: Tensor) -> Place:
    return tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.is_conj()


def _storage(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if operators.is_plain(tensor) else None


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if operators.is_plain(tensor)}
