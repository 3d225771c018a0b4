"""Notices what running a model has changed, and puts it back."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from burnish.capture import internals
from burnish.capture.state import State, Variable
from burnish.core.bounds import operator_counter
from burnish.core.tree import CONSTANTS, is_plain_tensor

_HOLDERS = (dict, list, deque, set, Variable)


class PythonSnapshot:
    """Of the attributes, containers and variables that a call can reach, and of Python's and NumPy's generators."""

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        self.state = State({"model": model, "args": args, "kwargs": kwargs})
        self._holders = [(value, _contents(value)) for value in self.state.values if isinstance(value, _HOLDERS)]
        self._dice = _dice()

    def change(self) -> str | None:
        """As a clause."""
        for holder, _ in self._changed():
            return f"it changes the Python state of {self.state.paths[id(holder)]}"
        return "it draws from Python's or NumPy's generator" if _dice() != self._dice else None

    def undoer(self) -> Callable[[], None]:
        """A quick way to put back, again and again, the places that have changed by now."""
        changed = self._changed()

        def undo() -> None:
            for holder, contents in changed:
                _refill(holder, contents)

        return undo

    def restore(self) -> None:
        self.undoer()()
        random.setstate(self._dice[0])
        numpy.random.set_state(self._dice[1])

    def _changed(self) -> list[tuple[Any, list[Any]]]:
        return [(holder, before) for holder, before in self._holders if not _same(before, _contents(holder))]


class Snapshot(PythonSnapshot):
    """Of tensors too. One is copied only when code that runs under `watching` is about to write to it."""

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        super().__init__(model, args, kwargs)
        values = self.state.values
        self._tensors = [(value, value.detach()) for value in values if is_plain_tensor(value)]
        self._generators = [(value, value.get_state()) for value in values if isinstance(value, torch.Generator)]
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._unsaved: dict[int, list[Tensor]] = {}
        for _, alias in self._tensors:
            self._unsaved.setdefault(internals.memory_of(alias), []).append(alias)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Parts of the model that the user has compiled run in eager meanwhile, or their writes would go unseen."""
        with torch.compiler.set_stance("force_eager"), internals.BeforeWrites(self._save, operator_counter()):
            yield

    def restore(self) -> None:
        super().restore()
        with torch.inference_mode():  # which admits writes to every kind of tensor
            for alias, values in self._overwritten:
                alias.copy_(values)
        for tensor, alias in self._tensors:
            if _place(tensor) != _place(alias):
                tensor.data = alias
        for generator, state in self._generators:
            generator.set_state(state)

    def _save(self, target: Any) -> None:
        for alias in self._unsaved.pop(internals.memory_of(target), ()) if is_plain_tensor(target) else ():
            unexpanded = alias[tuple(slice(None if stride else 1) for stride in alias.stride())]
            self._overwritten.append((unexpanded, unexpanded.clone()))


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, Variable):
        return [holder.get()]
    return [part for pair in holder.items() for part in pair] if isinstance(holder, dict) else list(holder)


def _same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) and type(old) in CONSTANTS and old == new)
        for old, new in zip(before, after, strict=True)
    )


def _refill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, Variable):
        holder.set(contents[0])
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            holder[key] = value
    elif isinstance(holder, set):
        holder.update(contents)
    else:
        holder.extend(contents)


def _dice() -> tuple[Any, Any]:
    name, key, *rest = numpy.random.get_state()
    return random.getstate(), (name, list(map(int, key)), *rest)


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
