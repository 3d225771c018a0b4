"""The memory that a solution can see, and the trusted side's copies to hold it against."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from burnish.core.assessment import Limits
from burnish.core.device import Device
from burnish.judge import memory, operators, outcome, timing
from burnish.judge.expectation import Expectation
from burnish.judge.fault import SLOWEST
from burnish.judge.memory import Layout
from burnish.judge.outcome import Form
from burnish.judge.reference import Reference, weights_of
from burnish.judge.shared import Shared
from burnish.judge.solutions.entrants import Entrant, Resident
from burnish.judge.solutions.host import Act, Host, Probe, Setting
from burnish.judge.solutions.step import TrainingStep

T = TypeVar("T")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Conditions:
    frozen: bool = True
    has_state: bool = False  # a call of the reference changes its Python state
    misaligned: bool = False  # the arguments start one element past an aligned address
    side_stream: bool = False
    step: TrainingStep | None = None  # the reference's, if a call includes the backward pass


class Stage:
    """`weights` gives the solution's name for each of the reference's weights that it holds."""

    def __init__(
        self, reference: Reference, weights: Mapping[str, str], conditions: Conditions, device: Device, limits: Limits
    ) -> None:
        self.reference, self.device, self._conditions, self._limits = reference, device, conditions, limits
        self._own_names, self.is_backward = weights, conditions.step is not None
        held = weights_of(reference.model)
        order = sorted(weights, key=lambda name: name not in reference.redrawn)
        self._weights = tuple(weights[name] for name in order)
        self._count = len(reference.arguments)
        self._redrawn = tuple(weights.get(name, "") for name in reference.redrawn)
        self._names = [*reference.subject.names[: self._count], *order]
        self._private = [*reference.arguments, *(held[name] for name in order)]
        layouts = [replace(Layout.of(tensor), offset=0) for tensor in self._private]
        layouts[: self._count] = [replace(each, offset=int(conditions.misaligned)) for each in layouts[: self._count]]
        self._inputs, self._argument_layouts, self._rooms_made = Shared(layouts), layouts[: self._count], 0
        self._outputs = Shared([])
        self._output_layouts: dict[str, Layout] = {}
        self._delivering: set[Entrant] = set()
        self._snapshot: dict[str, Tensor] | None = None
        self._written: set[UntypedStorage] = set()
        self._state: list[tuple[UntypedStorage, UntypedStorage]] = []
        self.has_state = conditions.has_state
        self.reference_seconds = 0.0

    def expect(self, expectation: Expectation) -> None:
        """Learns from the example what a call writes to."""
        self._written = {tensor.untyped_storage() for tensor in expectation.written.values()}
        state = self._written - {tensor.untyped_storage() for tensor in self.reference.arguments}
        self._state = [(storage, storage.clone()) for storage in state]
        self.has_state |= bool(state)

    def unseen_state(self) -> list[str]:
        """The floating-point weights that eager updates and the solution holds under no known name."""
        unseen = self._written - {tensor.untyped_storage() for tensor in self._private}
        held = weights_of(self.reference.model).items()
        return [name for name, weight in held if weight.is_floating_point() and weight.untyped_storage() in unseen]

    def rewind(self) -> None:
        """Puts the example's state back into the reference, after a call of anything that shares its tensors."""
        for storage, before in self._state:
            storage.copy_(before)

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """A rival is the reference's own modules, and changes what they would."""
        try:
            with self.reference.subject.isolated():
                yield
        finally:
            self.rewind()

    def admit(self, entrant: Entrant, is_rival: bool = False) -> None:
        """A rival is the reference itself, compiled or not, so it has the weights already."""
        conditions, weights, rewinds = (
            self._conditions,
            () if is_rival else self._weights,
            self.has_state and not is_rival,
        )
        redrawn = tuple(self.reference.redrawn.values()) if is_rival else self._redrawn
        step = conditions.step if is_rival else self._step_of(entrant)
        setting = Setting(
            self.reference.signature, weights, redrawn, conditions.frozen, rewinds, conditions.side_stream, step
        )
        self.ask(entrant, Host.attach, setting, self._inputs)

    def ask(self, entrant: Entrant, method: Callable[..., T], *args: Any, may_compile: bool = False) -> T:
        seconds = self._limits.seconds + SLOWEST * self.reference_seconds + self._limits.build_seconds * may_compile
        timing.synchronize(self.device)
        return entrant.ask(method, *args, seconds=seconds)

    def offer_arguments(self) -> None:
        self._copy(slice(self._count))

    def offer_weights(self, entrant: Entrant) -> None:
        self._copy(slice(self._count, None))
        self.ask(entrant, Host.take_weights)

    def let_rest(self, entrant: Entrant) -> None:
        """Before it is offered values to be timed on. Threads that were stopped while spinning would spin on."""
        if self.device.kind == "cpu":
            self.ask(entrant, Host.rest)

    def perform(self, entrant: Entrant, probe: Probe, may_compile: bool = False) -> tuple[Act, float]:
        """One call on the reference's present arguments, and the seconds until the answer by this side's clock."""
        is_timed = probe in ("timed", "moved")
        if is_timed:
            self.let_rest(entrant)
        self.offer_arguments()
        if entrant not in self._delivering:
            self._point(entrant)
        timing.synchronize(self.device)
        if is_timed:  # for a rival too: a guest always starts from sleep, which slows what follows
            timing.settle(self.device)
        start = time.perf_counter()
        act = self.ask(entrant, Host.run, probe, self.reference.seed, may_compile=may_compile)
        return act, entrant.answered - start

    @property
    def call_layouts(self) -> list[Layout]:
        """Of one call's arguments, then of its results."""
        return [*self._argument_layouts, *self._output_layouts.values()]

    @property
    def calls_are_alike(self) -> bool:
        """Whether a call depends on no earlier one, and its results always had the same shapes."""
        return not self.has_state and self._rooms_made <= 1

    def show(self, tensors: Sequence[Tensor]) -> None:
        """Takes the arguments and results of a call that was made elsewhere as those of the last call."""
        for shared, tensor in zip([*self._inputs.tensors[: self._count], *self._outputs.tensors], tensors, strict=True):
            memory.fill(shared, tensor)

    def make_room(self, expectation: Expectation) -> None:
        self.make_room_for(
            {name: like for name, like in expectation.results.items() if name not in expectation.written}
        )

    def make_room_for(self, results: Mapping[str, Tensor]) -> None:
        """Their shapes may depend on the data. A host holds back results that do not fit, until there is room."""
        layouts = {name: _dense(tensor) for name, tensor in results.items()}
        if layouts != self._output_layouts:
            self._delivering.clear()
            self._rooms_made += 1
            self._outputs, self._output_layouts, self._snapshot = Shared(list(layouts.values())), layouts, None

    def snapshot(self, entrant: Entrant) -> None:
        """Fixes the next `outputs` as they are now: work that a GPU finishes after the answer must not count."""
        self._snapshot = {name: tensor.clone() for name, tensor in self.outputs(entrant).items()}

    def outputs(self, entrant: Entrant) -> dict[str, Tensor]:
        if entrant not in self._delivering:
            self._point(entrant)
        snapshot, self._snapshot = self._snapshot, None
        return snapshot or dict(zip(self._output_layouts, self._outputs.tensors, strict=True))

    def results(self, entrant: Entrant, expectation: Expectation, with_weights: bool = True) -> dict[str, Tensor]:
        """With what it left where eager writes. State that it holds under no known name cannot be compared."""
        found = self.outputs(entrant)
        pairs = list(zip(self._private, self._inputs.tensors, strict=True))[: None if with_weights else self._count]
        twins = {private.untyped_storage(): shared for private, shared in pairs}
        for name, tensor in expectation.written.items():
            eager = expectation.results[name]
            twin = twins.get(tensor.untyped_storage(), eager)
            found[name] = twin.reshape(eager.shape) if twin.numel() == eager.numel() else eager
        return found

    def keep_most(self, dice: random.Random) -> None:
        """Takes the last call's arguments back, but for one inner slice of each that is made of floats."""
        for private, shared in zip(self.reference.arguments, self._inputs.tensors, strict=False):
            private, shared = operators.distinct(private), operators.distinct(shared)
            if private.is_floating_point() and private.numel() > 1:
                dim = max(range(private.ndim), key=private.size)
                at = dice.randint(private.size(dim) // 4, private.size(dim) * 3 // 4)
                shared.select(dim, at).copy_(private.select(dim, at))
            private.copy_(shared)

    def changed(self, with_weights: bool = True) -> str | None:
        """The name of an input that the entrant has changed, and that eager does not write to."""
        names = self._names[: None if with_weights else self._count]
        for name, private, shared in zip(names, self._private, self._inputs.tensors, strict=False):
            if private.untyped_storage() not in self._written and not torch.equal(_bits(private), _bits(shared)):
                return name
        return None

    def trespass(self) -> str | None:
        """The name of an input next to which the entrant has written."""
        at = self._inputs.trespass()
        return None if at is None else self._names[at]

    def _step_of(self, solution: Entrant) -> TrainingStep | None:
        """A function of this process may use the reference's very weights."""
        if (step := self._conditions.step) is None:
            return None
        others = step.weights if isinstance(solution, Resident) else {}
        return replace(step, weights={name: self._own_names.get(name, others.get(name)) for name in step.weights})

    def _point(self, entrant: Entrant) -> None:
        self.ask(entrant, Host.deliver_to, self._outputs, list(self._output_layouts))
        self._delivering.add(entrant)

    def _copy(self, part: slice) -> None:
        for shared, private in zip(self._inputs.tensors[part], self._private[part], strict=True):
            memory.fill(shared, private)


def with_usual_strides(form: Form, expectation: Expectation) -> Form:
    """A contiguous result serves wherever eager's would, so it counts as having eager's strides."""
    expected, results = expectation.form, expectation.results
    contiguous = {name: outcome.strides(torch.empty(like.shape, device="meta")) for name, like in results.items()}
    return {
        name: facts | {"strides": expected[name]["strides"]}
        if "strides" in expected.get(name, {}) and facts.get("strides") == contiguous.get(name)
        else facts
        for name, facts in form.items()
    }


def _dense(tensor: Tensor) -> Layout:
    strides = torch.empty_like(tensor.detach(), device="meta").stride()
    return Layout(tuple(tensor.shape), strides, tensor.dtype, str(tensor.device))


def _bits(tensor: Tensor) -> Tensor:
    """So that NaN equals itself."""
    tensor = operators.distinct(tensor)
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])
