"""Watches one run of a function: what it computed, and what it changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from burnish.judge import operators
from burnish.judge.internals import Mode, OpOverload, tree_map_only
from burnish.judge.operators import Arguments


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the run. It was `given` from outside, or is the result at `position` of a step."""

    shape: torch.Size
    dtype: torch.dtype
    given: Tensor | None = None
    step: Step | None = None
    position: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    op: OpOverload
    arguments: Arguments  # with values in place of tensors
    shapes: tuple[torch.Size, ...]  # of its results

    @property
    def name(self) -> str:
        return operators.name(self.op)


class Trace(Mode):
    """Records the steps, keeping no intermediate alive, and saves whatever older memory is about to be written."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.is_pure = True  # whether the steps can run again in any order and any number of times
        self._values = WeakIdKeyDictionary()
        self._fresh: WeakSet[UntypedStorage] = WeakSet()
        self._saved: dict[UntypedStorage, tuple[Tensor, UntypedStorage]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []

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
            self._values[tensor] = Value(_shape(tensor), tensor.dtype, given=tensor)
        return self._values[tensor]

    def handle(self, op: OpOverload, arguments: Arguments) -> Any:
        self._save(op, arguments)
        recorded = tree_map_only(Tensor, self.value, arguments)
        result = op(**arguments)
        results = operators.tensors(result)
        step = Step(op, recorded, tuple(map(_shape, results)))
        self.steps.append(step)
        for position, tensor in enumerate(results):
            self._values[tensor] = Value(_shape(tensor), tensor.dtype, step=step, position=position)
        older = set() if step.name == "lift_fresh" else _storages(operators.tensors(arguments))
        self._fresh.update(_storages(results) - older)
        return result

    def _save(self, op: OpOverload, arguments: Arguments) -> None:
        targets = operators.tensors([arguments[key] for key in operators.written(op, arguments)])
        if targets or operators.is_random(op, arguments) or torch.Tag.inplace_view in op.tags:
            self.is_pure = False
        for tensor in filter(operators.is_plain, targets):
            storage = tensor.untyped_storage()
            if storage not in self._fresh and storage not in self._saved:
                self._saved[storage] = tensor, storage.clone()
        if generator := arguments.get("generator"):
            self._generators.append((generator, generator.get_state()))


def _shape(tensor: Tensor) -> torch.Size:
    return torch.Size() if tensor.is_nested else tensor.shape


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if operators.is_plain(tensor)}
