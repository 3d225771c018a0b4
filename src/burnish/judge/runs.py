"""The oracle's runs of a function on one draw, whole or a slice at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property

import psutil
import torch
from torch import Tensor

from burnish.judge import internals, memory, operators, outcome, slices, widened
from burnish.judge.noise import Noise
from burnish.judge.oracle import Oracle
from burnish.judge.patches import Patch
from burnish.judge.rounding import Rounding
from burnish.judge.slices import Replay
from burnish.judge.spans import Span, cut, cuts_along
from burnish.judge.subject import Subject
from burnish.judge.sweep import Sweep
from burnish.judge.trace import Trace, Value

Truths = Mapping[str, Tensor | Patch | None]

TRUTH, PERMITTED = -1, -2  # the noisy runs count from 0
NOISY_RUNS = 20

# A run's opposite turns a near tie the other way, but moves all else just as far. So most of those come last.
_ORDER = (0, 2, 1, 3, *range(4, NOISY_RUNS, 2), *range(5, NOISY_RUNS, 2))
_FINER = 4  # a slice that costs only its share is this much smaller than a block, so that it can have noise cheaply
_ALWAYS_KEPT = 2  # noisy runs
_KEPT_BLOCKS = 8  # of noisy runs that were computed whole, or of slices that several candidates need


class Runs:
    """Each is made when it is first asked for. `written` is the state that the function writes to, by name."""

    def __init__(self, subject: Subject, trace: Trace, results: dict[str, Tensor], written: dict[str, Tensor]) -> None:
        self._subject, self._trace, self._results, self._written = subject, trace, results, written
        self._block = block = subject.block
        self._values = {name: trace.value(tensor) for name, tensor in results.items()}
        self._pieces = slices.pieces(trace, block // _FINER)
        self._apart = self._independent_spans()
        if self._apart:
            self._block = block // _FINER
        else:
            self._pieces = slices.pieces(trace, block)
        fused = [step for step in trace.steps if operators.is_recurrences_backward(step.op)]
        self._unfuses = bool(fused) and not any(operators.is_random(step.op, step.arguments) for step in fused)
        self._noise = Noise()
        self._whole: dict[int, Truths] = {}
        self._replays: dict[int, tuple[Oracle, Rounding | None, Replay]] = {}
        self._parts: dict[tuple[int, str, Span | None], Tensor] = {}
        self._bytes_for_parts = _KEPT_BLOCKS * subject.block * torch.float64.itemsize if subject.is_shared else 0

    @property
    def is_separable(self) -> bool:
        """Whether the truth of a slice costs only its share."""
        return bool(self._apart)

    def spans(self, name: str, finely: bool) -> list[Span | None]:
        """A small result is best judged in one piece, however large the tensors behind it, unless `finely`."""
        result = self._results[name]
        if self._apart and (finely or result.numel() > self._block):
            return [*self._apart[name]]
        if result.numel() <= self._block:
            return [None]
        if self._pieces > 1:
            return [*slices.spans(self._values[name], self._pieces)] or [None]
        dim = max(range(max(1, result.ndim - 1)), key=result.size)
        return [*cuts_along(dim, result.size(dim), math.ceil(result.numel() / self._block))]

    def result(self, run: int, name: str, span: Span | None) -> Tensor:
        if self._pieces > 1:
            return self._replayed(run, name, span)
        truth = self._whole_result(run, name)
        if isinstance(truth, Patch):
            return truth.on(self._results[name], span)
        if truth is None or truth.shape != self._results[name].shape:  # it hangs on a choice that fell otherwise
            truth = self._results[name].detach()
        return cut(truth, span).to(self._results[name].device)

    def _whole_result(self, run: int, name: str) -> Tensor | Patch | None:
        """The run is kept as far as it has room. Or else it is made again for each result, and for each slice."""
        if name in self._whole.get(run, ()):
            return self._whole[run][name]
        found = self._run_whole(self._rounding(run))
        truths = {each: found.get(each) for each in self._results}
        if run < _ALWAYS_KEPT or run * _bytes_of(truths) <= _KEPT_BLOCKS * self._block * torch.float64.itemsize:
            self._whole[run] = truths
        elif kept := next(
            (x for x in (truths, {name: truths[name]}) if self._has_room_on_host(run * _bytes_of(x))), {}
        ):
            self._whole[run] = {each: None if truth is None else truth.cpu() for each, truth in kept.items()}
        return truths[name]

    def _run_whole(self, rounding: Rounding | None) -> Truths:
        oracle = Oracle(rounding, self._block, self._is_short_of_memory)

        def truth(name: str, tensor: Tensor) -> Tensor | Patch:
            with internals.unwatched():
                found = oracle.truth(tensor)
                if name in self._written and (patch := Patch.of(found, self._results[name])):
                    return patch
                if rounding and tensor.dtype in (torch.bfloat16, torch.float16):
                    found = found.float()  # half the room, and still far finer than any error that counts
                if self._is_short_of_memory and found.is_cuda:
                    return memory.on_host(found)
                return found.clone() if self._written else found

        with self._subject.traced() as trace, widened.recurrences_step_by_step() if self._unfuses else nullcontext():
            with oracle, trace:
                if self._is_short_of_memory and self._can_sweep:
                    with internals.without_autocast():  # its casts are among the steps
                        made = self._sweep.run(rounding.rewind if rounding else lambda step: None)
                        truths = {name: truth(name, tensor) for name, tensor in made}
                    return truths | {name: truth(name, tensor) for name, tensor in self._written.items()}
                returned = self._subject.call()
            return {name: truth(name, tensor) for name, tensor in (self._written | outcome.values(returned)).items()}

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._trace, self._returned, self._subject.room)

    @cached_property
    def _can_sweep(self) -> bool:
        """What passes outside the steps, as a Python float does, has a truth only when the function itself runs."""
        steps = self._trace.steps
        read = (value for step in steps if step.name == "_local_scalar_dense" for value in step.operands)
        if not self._trace.is_repeatable or any(each.dtype.is_floating_point or each.dtype.is_complex for each in read):
            return False
        known = {*map(self._trace.value, self._subject.inputs), *(value for step in steps for value in step.operands)}
        return all(value.step or value in known for value in self._returned.values())

    @property
    def _returned(self) -> dict[str, Value]:
        return {name: value for name, value in self._values.items() if name not in self._written}

    @cached_property
    def _is_short_of_memory(self) -> bool:
        """Then large operators run in pieces, activations are made again, and the runs' results wait on the host."""
        return self._sweep.plain_bytes + (_ALWAYS_KEPT + 2) * self._result_bytes > self._subject.room

    @cached_property
    def _result_bytes(self) -> int:
        return sum(result.numel() for result in self._results.values()) * torch.float64.itemsize

    def _has_room_on_host(self, held: int) -> bool:
        """Beside the truth, the permitted run and the next one. Other checks may be using that memory too."""
        is_on_card = any(result.is_cuda for result in self._results.values())
        needed = 3 * self._result_bytes + (0 if is_on_card else self._sweep.plain_bytes)
        room = memory.available(torch.device("cpu")) if is_on_card else self._subject.room
        return held + needed <= room and needed <= psutil.virtual_memory().available

    def _replayed(self, run: int, name: str, span: Span | None) -> Tensor:
        if (run, name, span) in self._parts:
            return self._parts[run, name, span]
        if run not in self._replays:
            rounding = self._rounding(run)
            oracle = Oracle(rounding, self._subject.block, is_short=False)
            self._replays[run] = oracle, rounding, Replay(self._pieces, self._block)
        oracle, rounding, replay = self._replays[run]
        if rounding:
            rounding.rewind()
        with torch.no_grad(), oracle:
            part = replay.part(self._values[name], span)
        truth = oracle.truth(part)
        if (size := truth.untyped_storage().nbytes()) <= self._bytes_for_parts:
            self._parts[run, name, span], self._bytes_for_parts = truth, self._bytes_for_parts - size
        return truth

    def _independent_spans(self) -> dict[str, list[Span]]:
        if self._pieces == 1:
            return {}
        small = self._block // _FINER // _FINER
        found = {name: slices.independent_spans(value, self._pieces, small) for name, value in self._values.items()}
        return found if all(found.values()) else {}

    def _rounding(self, run: int) -> Rounding | None:
        if run == TRUTH:
            return None
        number = None if run == PERMITTED else _ORDER[run]
        return Rounding(self._subject.precision, number, self._noise, self._has_nan)

    @cached_property
    def _has_nan(self) -> bool:
        arguments = [tensor for index, tensor in enumerate(self._subject.inputs) if index not in self._subject.weights]
        return any(operators.is_plain(tensor) and bool(tensor.isnan().any()) for tensor in arguments)


def _bytes_of(truths: Truths) -> int:
    return sum(truth.nbytes for truth in truths.values() if truth is not None)
