"""A reference with its example, and what all the solutions to it share."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from burnish import capture
from burnish.checker.backward import Rehearsal
from burnish.checker.source import Definition, Source
from burnish.core import files, roofline
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.roofline import Work
from burnish.core.tree import Flat
from burnish.judge import outcome, released
from burnish.judge.reference import Function, Reference, modules_of, seed_generators, weights_of
from burnish.judge.solutions import Construction
from burnish.judge.solutions.step import TrainingStep
from burnish.judge.trace import Trace
from burnish.pipeline import Options as RaceOptions
from burnish.pipeline.example import Example
from burnish.pipeline.race import baselines

T = TypeVar("T")

SEED = 42  # KernelBench's


class Instance:
    def __init__(self, example: Example, construction: Construction | None = None, backward: bool = False) -> None:
        self.example, self.construction, self.backward = example, construction, backward
        self.unfit: dict[str, str | None] = {}  # for each rival that has been judged, why it does not count
        self._compiled: dict[str, Function] = {}

    @staticmethod
    def build(
        source: Source, sizes: Mapping[str, int], device: Device, is_eval: bool, backward: bool = False
    ) -> Instance:
        """Tensors are made on the device, unless the problem's code only works on a CPU."""
        if device.kind == "cuda":
            with suppress(files.UserCodeError):
                return Instance._built(source, sizes, device, str(device), is_eval, backward)
        return Instance._built(source, sizes, device, "cpu", is_eval, backward)

    @staticmethod
    def _built(
        source: Source, sizes: Mapping[str, int], device: Device, where: str, is_eval: bool, backward: bool
    ) -> Instance:
        with seeded(SEED, device, where):
            definition = source.define(sizes)
        with seeded(SEED, device, where):
            init_inputs = tuple(definition.get_init_inputs())
        with seeded(SEED, device, where):
            model = definition.model(*copy.deepcopy(init_inputs))
        if isinstance(model, nn.Module):
            model.to(str(device))
            model = model.eval() if is_eval else model
        args = draw(definition, SEED + 1, device, where, backward)  # another seed, or they would repeat the weights
        _sendable(list(Flat(args).classes.values()), source)
        example = Example(model, args, None)
        example.device = device  # even if it has no tensor there
        shapes = {name: tuple(weight.shape) for name, weight in weights_of(model).items()}
        return Instance(example, Construction(_sendable(init_inputs, source), SEED, where, is_eval, shapes), backward)

    @property
    def is_training(self) -> bool:
        return any(module.training for module in modules_of(self.example.model))

    def with_arguments(self, change: Callable[[Tensor], Tensor]) -> Instance:
        args, kwargs = _changed((self.example.args, self.example.kwargs), change, self.backward)
        example = Example(self.example.model, args, kwargs)
        example.device = self.example.device
        return Instance(example, self.construction, self.backward)

    @cached_property
    def rehearsal(self) -> Rehearsal | None:
        """Of the backward pass, if that is checked. The example must be borrowed."""
        return Rehearsal.of(self.example) if self.backward else None

    def reference(self, step: TrainingStep | None, redrawn: Collection[str] = ()) -> Reference:
        example = self.example
        if not (step and self.rehearsal):
            return Reference(example.reference, example.args, example.kwargs, redrawn, keeps_triangles=True)
        arguments = example.args, example.kwargs, self.rehearsal.incoming
        return Reference(MethodType(step.run, example.reference), arguments, {}, redrawn, keeps_triangles=True)

    def compiled(self, frozen: bool) -> dict[str, Function]:
        """The modes of `torch.compile` that make up best PyTorch. Each compiles in its first call."""
        example = self.example
        modes = baselines(example, RaceOptions(frozen=frozen and not self.backward))
        for mode in modes:
            if mode.name not in self._compiled:
                lend = partial(released, example.device)
                bare = capture.compiled(example.model, mode.mode, mode.freezing, bare=True, compiling=lend)
                self._compiled[mode.name] = partial(_call_compiled, bare)
        return {mode.name: self._compiled[mode.name] for mode in modes}

    @cached_property
    def operators(self) -> tuple[str, ...]:
        if self.rehearsal:
            return self.rehearsal.operators
        return tuple(dict.fromkeys(step.name for step in self._traced()[0].steps))

    def gives_what(self, other: Instance) -> bool:
        """Whether the two references return the same for their examples."""
        ours, theirs = self._traced()[1], other._traced()[1]
        return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)

    def _traced(self) -> tuple[Trace, dict[str, Tensor]]:
        example = self.example
        subject = Reference(example.reference, example.args, example.kwargs).subject
        with subject.traced() as trace, trace:
            return trace, outcome.values(subject.call())

    @cached_property
    def work(self) -> Work:
        return self.rehearsal.work(self._forward_work()) if self.rehearsal else self._forward_work()

    def _forward_work(self) -> Work:
        """Of a model that cannot be traced whole, only the bytes that go in and come out are known."""
        example = self.example
        with suppress(capture.Inexpressible), released(example.device):
            return roofline.work(capture.export(example.model, example.args, example.kwargs, example.results).plan)
        given = [*Flat((example.args, example.kwargs)).tensors, *weights_of(example.model).values()]
        return Work(sum(tensor.nbytes for tensor in given) + self.result_bytes, 0)

    @property
    def result_bytes(self) -> int:
        specs = [node.spec for node in self.example.results.walk() if node.spec]
        return sum(torch.Size(map(int, spec.shape)).numel() * spec.dtype.itemsize for spec in specs)


def draw(definition: Definition, seed: int, device: Device, where: str, keeps_marks: bool = False) -> tuple[Any, ...]:
    with seeded(seed, device, where):
        args = tuple(definition.get_inputs())
    return _changed(args, lambda tensor: tensor.detach().to(str(device)), keeps_marks)


def _changed(tree: T, change: Callable[[Tensor], Tensor], keeps_marks: bool) -> T:
    """With `keeps_marks`, the tensors that needed gradients still do."""
    tensors = Flat(tree).tensors
    return copy.deepcopy(
        tree, {id(old): change(old).requires_grad_(keeps_marks and old.requires_grad) for old in tensors}
    )


@contextmanager
def seeded(seed: int, device: Device, where: str) -> Iterator[None]:
    cards = [device.index] if device.kind == "cuda" else []
    with torch.random.fork_rng(cards), torch.device(where), torch.no_grad():
        seed_generators(seed, cards)
        yield


def _call_compiled(bare: capture.Interceptor, /, *args: Any, **kwargs: Any) -> Any:
    """Where compiling fails, eager runs. That would be timed under the wrong name."""
    misses: list[str] = []
    returned = bare(args, kwargs, misses.append)
    if misses:
        raise BurnishError(misses[0])
    return returned


def _sendable(values: Sequence[Any], source: Source) -> tuple[Any, ...]:
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if files.MODULE_PREFIX.encode() not in pickle.dumps(values):
            return tuple(values)
    raise BurnishError(
        f"{source.name} gives its model an argument that only it can make, and a solution never sees that file. "
        "Use tensors, numbers, strings, and lists or dicts of them."
    )
