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
from burnish.runtime.graphs import Recorder, has_separate_outputs, is_dense, stays_on_the_card
from burnish.runtime.memory import fill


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

    def __init__(self, graphs: _Graphs, values: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._graphs = graphs
        self.values, self.results = values, results  # the plan's inputs and outputs; and copies of the first outputs

    def gradients(self, run: Runner, inputs: list[Tensor], tangents: Collection[int]) -> Sequence[Tensor]:
        """Of a backward plan that has run before. Apart from the `tangents`, its inputs are among the `values`."""
        recordings = self._graphs.backward
        if run not in recordings:
            try:
                recordings[run] = _Recording.of(run, inputs, tangents, self._graphs.recorder)
            except torch.OutOfMemoryError:
                recordings[run] = None
        recording = recordings[run]
        return _copies(recording(inputs)) if recording else run(inputs)


class Steps:
    """It records once two calls in a row have the same stream and weights, so the plan has run before."""

    def __init__(self, plan: Plan, results: int, run: Runner, device: Device) -> None:
        self._results, self._run, self._device = results, run, torch.device(str(device))
        self._copied, self._written = _arguments(plan), _written(plan)
        self._kept = sorted({*range(len(plan.inputs))} - self._copied)
        self._lock, self._stream = threading.Lock(), internals.stream_getter()
        self._graphs: _Graphs | None = None
        self._latest: tuple[int, ...] = ()  # the last call's places
        self._step: Callable[[], Step | None] = lambda: None
        self._has_room = True

    def start(self, inputs: Sequence[Tensor]) -> Step | None:
        """None if the plan must run launch by launch."""
        if torch.cuda.is_current_stream_capturing() or internals.hooks_saved_tensors():
            return None
        with self._lock:
            if self._step() or not (graphs := self._graphs_for(inputs)):
                return None
            made = graphs.forward(inputs)
            torch.autograd.graph.increment_version([inputs[at] for at in self._written])
            step = Step(graphs, [*graphs.forward.inputs, *made], _copies(made[: self._results]))
            self._step = weakref.ref(step)
        return step

    def _graphs_for(self, inputs: Sequence[Tensor]) -> _Graphs | None:
        places = self._stream(self._device.index), *[inputs[at].data_ptr() for at in self._kept]
        is_steady, self._latest = places == self._latest, places
        if self._graphs and self._graphs.places == places:
            return self._graphs
        if not (is_steady and self._has_room):
            return None
        self._graphs, recorder = None, Recorder(self._device)
        torch.cuda.empty_cache()  # a recording cannot reclaim what earlier steps have left there
        try:
            forward = _Recording.of(self._run, [each.detach() for each in inputs], self._copied, recorder)
            self._graphs = _Graphs(places, recorder, forward)
        except torch.OutOfMemoryError:
            self._has_room = False
        return self._graphs


def _written(plan: Plan) -> set[int]:
    names = {name for step in plan.steps if isinstance(step, Call) for name in operators.mutated(step)}
    return {at for at, name in enumerate(plan.inputs) if name in names}


def _arguments(plan: Plan) -> set[int]:
    """The places of the inputs that may lie elsewhere at each call."""
    return {at for at, name in enumerate(plan.inputs) if name not in plan.weight_set} - _written(plan)


def _blank_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies
