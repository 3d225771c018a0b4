"""Checks callables against the user's own model, in the user's process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.errors import first_line, is_out_of_memory
from burnish.core.precision import Precision
from burnish.core.verdict import Verdict
from burnish.judge import memory, operators, outcome
from burnish.judge.examination import Examination
from burnish.judge.expectation import Subject

Function = Callable[..., Any]

_SEED = 1000  # not the search's draws, which a finalist has been selected to pass


def check_callables(
    reference: Function,
    candidates: Mapping[str, Function],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    own_inputs_only: Collection[str] = (),
) -> dict[str, Verdict]:
    """On the given inputs and on fresh draws. The model, the inputs and the random state stay as they were.

    What the reference raises on the given inputs is raised here.
    """
    try:
        return _Sitting(reference, args, kwargs or {}).check(candidates, own_inputs_only)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return dict.fromkeys(candidates, Verdict("inconclusive", memory.TOO_LITTLE_MEMORY))
    finally:
        memory.release()


def depends_on_input(model: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> bool:
    """False when the float64 result is the same for the given inputs and for every fresh draw."""
    try:
        return _Sitting(model, args, kwargs or {}).varies()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return True
    finally:
        memory.release()


class _Sitting:
    """Calls functions on private copies of the user's tensors."""

    def __init__(self, reference: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._arguments = tuple(args), dict(kwargs)
        leaves = {id(leaf): leaf for _, leaf in outcome.leaves(self._arguments)}
        self._examples = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor) and operators.is_plain(leaf)]
        self._inputs = [memory.blank(example).requires_grad_(example.requires_grad) for example in self._examples]
        self._substitutes = leaves | dict(zip(map(id, self._examples), self._inputs, strict=True))
        self._copy_examples()
        owner = getattr(reference, "__self__", reference)
        self._modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        weights = [weight for module in self._modules for weight in module.parameters(recurse=False)]
        self._cards = sorted({tensor.device.index for tensor in (*self._inputs, *weights) if tensor.is_cuda})
        precision = Precision.current() if self._cards else Precision()
        block = memory.block_size(torch.device("cuda", self._cards[0]) if self._cards else torch.device("cpu"))
        self._subject = Subject(
            _caller(reference, self._arguments, self._substitutes),
            self._inputs,
            frozenset(),
            precision,
            _isolation(self._modules, self._cards),
            block,
        )

    def check(self, candidates: Mapping[str, Function], own_inputs_only: Collection[str]) -> dict[str, Verdict]:
        examination = Examination(self._subject, _SEED)
        waiting = list(candidates)
        for _ in examination.draws():
            for name in waiting:
                self._try(examination, name, candidates[name])
            waiting = [name for name in waiting if examination.is_open(name) and name not in own_inputs_only]
            if not waiting:
                break
        return {name: examination.verdict(name, name not in own_inputs_only) for name in candidates}

    def varies(self) -> bool:
        examination = Examination(self._subject, _SEED)
        for _ in examination.draws():
            examination.grade("eager", examination.expectation.form, examination.expectation.results)
            if examination.varied("eager"):
                return True
        return not examination.verdict("eager").passed

    def _try(self, examination: Examination, name: str, candidate: Function) -> None:
        expectation = examination.expectation
        try:
            with torch.no_grad(), self._subject.isolated():
                returned = _caller(candidate, self._arguments, self._substitutes)()
                form, results = outcome.form(returned, self._inputs), expectation.observe(returned)
        except Exception as error:
            if is_out_of_memory(error):
                examination.give_up(name, memory.TOO_LITTLE_MEMORY)
            else:
                examination.reject(name, f"it raised {first_line(error)}")
        finally:
            expectation.trace.undo()
        if examination.is_open(name):
            examination.grade(name, form, results)
        if not examination.is_open(name) and expectation.changed_input() is not None:
            if examination.is_own_draw:
                self._copy_examples()
            examination.redraw()

    def _copy_examples(self) -> None:
        for private, example in zip(self._inputs, self._examples, strict=True):
            memory.fill(private, example)


def _caller(function: Function, arguments: tuple[Any, Any], substitutes: dict[int, Any]) -> Callable[[], Any]:
    """Each call gets containers of its own, since a model may add to a list or a cache."""

    def call() -> Any:
        args, kwargs = copy.deepcopy(arguments, dict(substitutes))
        return function(*args, **kwargs)

    return call


def _isolation(modules: Sequence[nn.Module], cards: Sequence[int]) -> Callable[[], Any]:
    """Every call starts from the same random state, and from the same attributes and buffers."""

    @contextmanager
    def isolated() -> Iterator[None]:
        tables: list[Any] = [vars(module) for module in modules]
        tables += [value for table in tables for value in table.values() if isinstance(value, dict | list)]
        saved = [copy.copy(table) for table in tables]
        try:
            with torch.random.fork_rng(devices=cards):
                yield
        finally:
            for table, before in zip(tables, saved, strict=True):
                _restore(table, before)

    return isolated


def _restore(table: Any, before: Any) -> None:
    if isinstance(table, list):
        table[:] = before
        return
    for key in table.keys() - before.keys():
        del table[key]
    for key, value in before.items():
        if key not in table or table[key] is not value:
            table[key] = value
