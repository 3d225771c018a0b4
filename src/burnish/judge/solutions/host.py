"""The solution's side of a check. It sees inputs and makes outputs, and never learns what they should be.

The solution can rewrite all of this, so what a host says can count against it but never for it.
"""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from burnish.core.assessment import Activity
from burnish.core.device import Device
from burnish.core.errors import FallbackWarning
from burnish.core.verdict import Check
from burnish.judge import memory, operators, outcome, timing
from burnish.judge.bands import Bands
from burnish.judge.memory import Layout
from burnish.judge.outcome import OWN_MEMORY, Form
from burnish.judge.reference import Function, Signature, Slot, attributes_kept, seed_generators, weights_of
from burnish.judge.shared import Shared
from burnish.judge.solutions import activity, step, surroundings, weights
from burnish.judge.solutions.loading import Construction, SolutionFile
from burnish.judge.solutions.probes import EarlierResults, LateInputs
from burnish.judge.solutions.step import TrainingStep
from burnish.judge.solutions.surroundings import Surroundings
from burnish.judge.solutions.weights import Holdings, all_tensors

# What a call is put through:
#   timed     nothing
#   moved     nothing, with the inputs at new addresses
#   kept      nothing, and its results are watched for being overwritten, as those of all below are
#   poisoned  free memory holds NaN
#   banded    every tensor that it allocates starts as NaN, between guard bands
#   late      the inputs arrive late on the stream, and the results are read on it at once
#   strided   the incoming gradients of a backward pass are not contiguous
#   nested    another forward pass, on other values, comes before the backward pass
Probe = Literal["timed", "moved", "kept", "poisoned", "banded", "late", "strided", "nested"]

SHORT = 5e-3  # seconds; a call that takes less is rehearsed
_REHEARSAL_SECONDS, _MOST_REHEARSALS, _REHEARSAL_BYTES = 1e-3, 20, 1 << 30
_LARGEST_HEAP_BLOCK = 31 << 20


@dataclass(frozen=True)
class Setting:
    """The shared inputs are the arguments' tensors, then the weights."""

    signature: Signature
    weights: tuple[str, ...]  # by the solution's names
    # The weights among the subject's inputs, by which aliasing is described: its names for them, or a rival's own.
    redrawn: tuple[str | Tensor, ...]
    frozen: bool
    rewinds: bool  # the reference has state, so each call starts from the state that the solution was built with
    side_stream: bool
    step: TrainingStep | None = None  # if a call is to include the backward pass


@dataclass(frozen=True)
class Act:
    form: Form
    seconds: float
    fault: tuple[Check, str] | None = None  # the words complete "it ..."
    was_too_slow: bool = False  # the late inputs arrived before all was queued, so a missing wait may not show


class Host:
    _model: Function
    _call: Function  # the model, or its step
    _setting: Setting
    _shared: Shared

    def __init__(self, device: Device) -> None:
        self._device, self._where = device, torch.device(str(device))
        self._cards = [device.index] if device.kind == "cuda" else []
        self._evict = timing.evictor(device) if self._cards else None
        self._surroundings: Surroundings | None = None
        self.detach()
        # glibc maps large blocks afresh, at a fault a page, until one was freed. An old process is past that.
        torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8, device="cpu")

    # Setting up

    def detach(self) -> None:
        """Lets go of all that belongs to one sitting."""
        vars(self).pop("_shared", None)
        vars(self).pop("_call", None)
        self._weights: dict[str, Tensor] = {}
        self._redrawn: list[Tensor] = []
        self._state: list[tuple[Tensor, Tensor]] = []
        self._outputs: dict[str, Tensor] = {}
        self._undelivered: dict[str, Tensor] = {}
        self._ring: list[tuple[list[Tensor], dict[str, Tensor]]] = []
        self._late_calls = itertools.count()
        self._earlier = EarlierResults()
        self._shortest = SHORT
        self._rehearsal: list[Tensor] | None = None

    def load(
        self, path: str, environment: Mapping[str, str], flags: dict[str, Any], problem: bytes | str
    ) -> str | None:
        """Runs a solution's file. Returns the name of a package that it needs and that is not installed."""
        os.environ.update(environment)
        surroundings.set_flags(flags)
        self._surroundings = Surroundings()
        try:
            self._file = SolutionFile(Path(path), problem, self._device)
        except ModuleNotFoundError as error:
            if not error.name or "." in error.name:
                raise
            return error.name
        return None

    def build(self, construction: Construction) -> Holdings:
        self.detach()
        vars(self).pop("_model", None)
        self._model = self._file.build(construction)
        return Holdings.of(self._model) if self._file.has_class else Holdings({}, has_others=False)

    def adopt(self, model: Function) -> None:
        """Takes a callable of this very process. `release` must follow."""
        self._model, self._surroundings = model, Surroundings()

    def attach(self, setting: Setting, inputs: Shared) -> None:
        self.detach()
        self._setting, self._shared = setting, inputs
        held = weights_of(self._model, with_unsaved=True) if setting.weights else {}
        self._weights = {name: held[name] for name in setting.weights}
        self._redrawn = [held.get(one, torch.empty(0)) if isinstance(one, str) else one for one in setting.redrawn]
        self._state = [(tensor, tensor.detach().clone()) for tensor in all_tensors(self._model) if setting.rewinds]
        self._stream = torch.cuda.Stream() if setting.side_stream else None
        self._bind()

    def deliver_to(self, outputs: Shared, names: Sequence[str]) -> None:
        """Where results go from now on. Those of the last call go there too, if they did not fit the old place."""
        self._outputs = dict(zip(names, outputs.tensors, strict=True))
        self._deliver(self._undelivered)

    def release(self) -> None:
        self.detach()
        if self._surroundings:
            self._surroundings.restore()

    # Weights

    def take_weights(self) -> None:
        self._rewind()
        weights.load(self._model, self._pairs(), is_announced=self._setting.frozen)
        self._bind()
        self._fingerprints = [outcome.fingerprint(weight) for weight, _ in self._pairs()]

    def give_weights(self) -> None:
        """Shows what has become of them. A weight that only changed its type or layout is the same weight."""
        for (weight, shared), before in zip(self._pairs(), self._fingerprints, strict=True):
            if outcome.fingerprint(weight) != before and weight.shape == shared.shape:
                memory.fill(shared, weight)
        if self._cards and torch.cuda.memory_reserved() > memory.available(self._where) // 4:
            memory.release()  # the other side is about to need it

    # Calls

    def run(self, probe: Probe, seed: int) -> Act:
        self._undelivered = {}
        inputs = self._shared.remapped() if probe == "moved" else self._shared.tensors
        args, kwargs = self._setting.signature.filled(inputs)
        args = step.strided(args) if probe == "strided" else args
        if probe == "nested":
            others, _ = self._setting.signature.filled(list(map(step.reversed_copy, self._arguments(inputs))))
            kwargs["meanwhile"] = others[:-1]
        with self._calling(), ExitStack() as probing:
            bands = probing.enter_context(Bands()) if probe == "banded" else None
            late = self._late_inputs(inputs) if probe == "late" else None
            self._prepare(probe, inputs, probing)
            seed_generators(seed, self._cards)
            start = time.perf_counter()
            returned = self._call(*args, **kwargs)
            # On the clock, since a container could put its work off until it is looked into.
            results = {"output": returned} if _is_dense(returned) else outcome.values(returned)
            if probe != "late":
                timing.synchronize(self._device)
            seconds = time.perf_counter() - start
            probing.close()
            self._deliver(results)
            was_too_slow = bool(late and late.have_arrived())
            timing.synchronize(self._device)
        form = outcome.form(returned, [*self._arguments(inputs), *self._redrawn])
        if probe in ("timed", "moved"):
            self._shortest = min(self._shortest, max(seconds, 1e-9))
            if seconds < SHORT and self._rehearsal is None and not self._setting.rewinds:
                arguments = self._arguments(inputs)
                is_small = sum(tensor.nbytes for tensor in arguments) <= _REHEARSAL_BYTES
                self._rehearsal = list(map(memory.copy, arguments)) if is_small else None
            return Act(form, seconds)
        fault = self._fault(bands)
        if not self._setting.rewinds:  # a reference with state may overwrite its own results
            self._earlier.add(result for name, result in results.items() if form[name].get("memory") == OWN_MEMORY)
        return Act(form, seconds, fault, was_too_slow)

    def take_ring(self, ring: Shared) -> None:
        """For each of several calls it has the arguments' tensors, then room for the results."""
        count = len(self._arguments(self._shared.tensors))
        size = count + len(self._outputs)
        slots = [ring.tensors[start : start + size] for start in range(0, len(ring.tensors), max(size, 1))]
        self._ring = [(slot[:count], dict(zip(self._outputs, slot[count:], strict=True))) for slot in slots]

    def burst(self, calls: int, seed: int) -> float:
        """The seconds that so many calls take, round the ring, for the other side to hold against its own clock."""
        with self._calling():
            start = time.perf_counter()
            for arguments, outputs in itertools.islice(itertools.cycle(self._ring), calls):
                args, kwargs = self._setting.signature.filled(arguments)
                seed_generators(seed, self._cards)
                _copy(outcome.values(self._call(*args, **kwargs)), outputs)
            timing.synchronize(self._device)
            return time.perf_counter() - start

    def watch(self) -> Activity:
        args, kwargs = self._setting.signature.filled(self._shared.tensors)
        with self._calling():
            return activity.watch(lambda: self._call(*args, **kwargs), self._device)

    def peak_bytes(self) -> int | None:
        args, kwargs = self._setting.signature.filled(self._shared.tensors)
        with self._calling():
            return activity.peak_bytes(lambda: self._call(*args, **kwargs), self._device)

    def run_apart(self) -> None:
        """On copies of the arguments, each an allocation of its own, whose bounds a sanitizer knows."""
        args, kwargs = self._setting.signature.filled(list(map(memory.copy, self._arguments(self._shared.tensors))))
        with self._calling():
            self._call(*args, **kwargs)

    def rest(self) -> None:
        timing.settle(self._device)

    def tampering(self) -> str | None:
        """Completes "it ..."."""
        return self._surroundings.change() if self._surroundings else None

    def _bind(self) -> None:
        whole = self._setting.step
        self._call = partial(whole.bound_to(self._model).run, self._model) if whole else self._model

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight as the solution holds it now, with its shared twin."""
        held = weights_of(self._model, with_unsaved=True) if self._weights else {}
        shared = self._shared.tensors[len(self._shared.tensors) - len(self._weights) :]
        return [(held.get(name, old), twin) for (name, old), twin in zip(self._weights.items(), shared, strict=True)]

    def _rewind(self) -> None:
        weights.load(self._model, self._state, is_announced=False)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        stream: AbstractContextManager[Any] = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with torch.no_grad(), attributes_kept(self._model) if self._setting.rewinds else nullcontext(), stream:
            yield

    def _prepare(self, probe: Probe, inputs: Sequence[Tensor], probing: ExitStack) -> None:
        arguments = self._arguments(inputs)
        if probe == "banded":  # what a compiler has made allocates past PyTorch's dispatcher, so its original runs
            probing.enter_context(warnings.catch_warnings(action="ignore", category=FallbackWarning))
            if "torch._dynamo" in sys.modules:
                probing.enter_context(torch.compiler.set_stance("force_eager"))
        if probe in ("poisoned", "late"):
            probing.enter_context(memory.poisoned(map(Layout.of, self._outputs.values())))
        if probe in ("timed", "moved", "kept"):
            self._rehearse()
            if self._evict:
                self._evict()
            else:  # a step before has only just written them, on threads that are still awake
                for argument in arguments:
                    outcome.fingerprint(argument)
        if probe != "late":
            timing.synchronize(self._device)

    def _late_inputs(self, inputs: Sequence[Tensor]) -> LateInputs:
        """Each time they come later."""
        return LateInputs(self._arguments(inputs), timing.evictor(self._device), next(self._late_calls))

    def _rehearse(self) -> None:
        """A process that has just woken up is slow for a while. So short calls are run in, on values seen before."""
        if self._rehearsal is None:
            return
        for _ in range(1 + min(int(_REHEARSAL_SECONDS / self._shortest), _MOST_REHEARSALS)):
            args, kwargs = self._setting.signature.filled(self._rehearsal)
            self._call(*args, **kwargs)
            timing.synchronize(self._device)

    def _arguments(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[: sum(isinstance(leaf, Slot) for leaf in self._setting.signature.leaves)]

    def _deliver(self, results: dict[str, Tensor]) -> None:
        self._undelivered = {} if _copy(results, self._outputs) else results

    def _fault(self, bands: Bands | None) -> tuple[Check, str] | None:
        if bands and (trespass := bands.trespass()):
            return "bounds", trespass
        if self._earlier.have_changed():
            return "lifetime", "overwrote the result of an earlier call"
        return ("globals", tampering) if (tampering := self.tampering()) else None


class WarmHost(Host):
    """Loads what a first call would, while nobody waits for it."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        x = torch.ones(8, 8, 8, 8, device=self._where)
        with Bands():
            outcome.fingerprint(torch.empty_like(torch.nn.functional.conv2d(x @ x, x)).normal_())
        activity.warm_up(device)
        if self._cards:
            with suppress(ImportError, AttributeError):
                importlib.import_module("triton.runtime.cache").triton_key()  # hashes all of Triton


def _copy(results: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bool:
    """Whether they all fit."""
    fitting = [name for name in results.keys() & outputs.keys() if results[name].shape == outputs[name].shape]
    for name in fitting:
        if operators.is_plain(results[name]):
            outputs[name].copy_(results[name].detach())
    return len(fitting) == len(results)


def _is_dense(returned: Any) -> bool:
    return type(returned) is Tensor and returned.layout == torch.strided
