"""Replays a training step as CUDA graphs. What its forward pass saves stays where the backward one will read it.

So the graphs serve one step at a time. A call that they cannot serve runs the same plans launch by launch.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from burnish.core.device import Device
from burnish.core.plan import Call, Plan
from burnish.engines.runner import Runner
from burnish.runtime import internals, operators
from burnish.runtime.graphs import RECORDING, Recorder, count_in, has_separate_outputs, is_dense, stays_on_the_card
from burnish.runtime.memory import fill

_MOST_RECORDINGS = 8  # of a forward pass, for inputs that keep moving


def can_record(plan: Plan, results: int | None) -> bool:
    """A forward plan, whose first outputs are the `results`; or a backward one, which has none.

    What is copied out must lie as a copy of it would.
    """
    handed_out = replace(plan, outputs=plan.outputs[:results])
    is_apart = results is None or has_separate_outputs(handed_out)
    is_copyable = all(name in plan.specs and is_dense(plan.specs[name]) for name in handed_out.outputs)
    return is_apart and is_copyable and stays_on_the_card(plan, may_draw=True)


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]  # as the graph reads them
    copied: Collection[int]  # the places of those that are its own, and are filled at each call
    replay: Callable[[], Sequence[Tensor]]

    @staticmethod
    def of(run: Runner, inputs: Sequence[Tensor], copied: Collection[int], recorder: Recorder) -> _Recording:
        own = [_blank_like(each) if at in copied else each for at, each in enumerate(inputs)]
        return _Recording(own, copied, recorder(lambda: run(list(own))))

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for at in self.copied:
            fill(self.inputs[at], inputs[at])
        return self.replay()


@dataclass(frozen=True)
class _Graphs:
    """They share a pool. What one leaves there, beside the saved values, is copied out before the next runs."""

    places: tuple[int, ...]  # the stream, and the addresses of the inputs that are used where they lie
    recorder: Recorder
    forward: _Recording
    backward: dict[Runner, _Recording | None] = field(default_factory=dict)  # None where memory was short


class Step:
    """A forward pass that was replayed. While this lives, the graphs serve no other."""

    def __init__(self, graphs: _Graphs, values: Sequence[Tensor]) -> None:
        self._graphs, self.values = graphs, values  # the plan's inputs and outputs

    def gradients(self, run: Runner, inputs: list[Tensor], tangents: Collection[int]) -> Sequence[Tensor] | None:
        """Of a backward plan that has run before, and whose other inputs are among the `values`. None lacks memory."""
        recordings = self._graphs.backward
        if run not in recordings:
            try:
                recordings[run] = _Recording.of(run, inputs, tangents, self._graphs.recorder)
            except torch.OutOfMemoryError:
                recordings[run] = None
        return _copies(recording(inputs)) if (recording := recordings[run]) else None


class Steps:
    """It records once two calls in a row have the same stream and addresses, so the plan has run before."""

    def __init__(self, plan: Plan, results: int, run: Runner, device: Device) -> None:
        self._results, self._run, self._device = results, run, torch.device(str(device))
        self._written = list(map(plan.inputs.index, _written(plan)))
        self._kept = [at for at, name in enumerate(plan.inputs) if name in plan.weight_set or at in self._written]
        self._copied = {*range(len(plan.inputs))}.difference(self._kept)
        self._lock, self._stream = threading.Lock(), internals.stream_getter()
        self._graphs: _Graphs | None = None
        self._latest: tuple[int, ...] = ()  # the last call's places
        self._step: Callable[[], Step | None] = lambda: None
        self._recordings_left = _MOST_RECORDINGS
        count_in(self)

    @property
    def kept_bytes(self) -> int:
        recordings = [self._graphs.forward, *self._graphs.backward.values()] if self._graphs else []
        return sum(each.inputs[at].nbytes for each in recordings if each for at in each.copied)

    def start(self, inputs: Sequence[Tensor]) -> tuple[Step, list[Tensor]] | None:
        """With copies of the results. None if the plan must run launch by launch."""
        if torch.cuda.is_current_stream_capturing() or internals.hooks_saved_tensors():
            return None
        with self._lock:
            if self._step() or not (graphs := self._graphs_for(inputs)):
                return None
            made = graphs.forward(inputs)
            torch.autograd.graph.increment_version([inputs[at] for at in self._written])
            self._step = weakref.ref(step := Step(graphs, [*graphs.forward.inputs, *made]))
        return step, _copies(made[: self._results])

    def _graphs_for(self, inputs: Sequence[Tensor]) -> _Graphs | None:
        if self._graphs and None in self._graphs.backward.values():  # its pool keeps all that the attempt took
            self._recordings_left = 0
            self._forget()
        places = self._stream(self._device.index), *[inputs[at].data_ptr() for at in self._kept]
        is_steady, self._latest = places == self._latest, places
        if self._graphs and self._graphs.places == places:
            return self._graphs
        if not is_steady or not (self._recordings_left or self._graphs):
            return None
        self._forget()
        if self._recordings_left:
            self._record(inputs, places)
        return self._graphs

    def _record(self, inputs: Sequence[Tensor], places: tuple[int, ...]) -> None:
        self._recordings_left, recorder = self._recordings_left - 1, Recorder(self._device)
        try:
            forward = _Recording.of(self._run, [each.detach() for each in inputs], self._copied, recorder)
            self._graphs = _Graphs(places, recorder, forward)
        except torch.OutOfMemoryError:
            self._recordings_left = 0

    def _forget(self) -> None:
        with RECORDING:
            self._graphs = None
            torch.cuda.empty_cache()  # a recording cannot reclaim what earlier steps have left there


def _written(plan: Plan) -> set[str]:
    return {name for step in plan.steps if isinstance(step, Call) for name in operators.mutated(step)}


def _blank_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies
