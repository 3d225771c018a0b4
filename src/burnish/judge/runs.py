"""The oracle's runs of a function on one draw, whole or a slice at a time."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from burnish.judge import operators, outcome, slices, widened
from burnish.judge.noise import Noise
from burnish.judge.oracle import Oracle
from burnish.judge.rounding import Rounding
from burnish.judge.slices import Replay
from burnish.judge.spans import Span, cut, cuts_along
from burnish.judge.subject import Subject
from burnish.judge.trace import Trace

TRUTH, PERMITTED = -1, -2  # the noisy runs count from 0

_FINER = 4  # a slice that costs only its share is this much smaller than a block, so that it can have noise cheaply
_KEPT_BLOCKS = 8  # of noisy runs that were computed whole, or of slices that several candidates need


class Runs:
    """Each is made when it is first asked for. `written` is the state that the function writes to, by name."""

    def __init__(self, subject: Subject, trace: Trace, results: dict[str, Tensor], written: dict[str, Tensor]) -> None:
        self._subject, self._results, self._written = subject, results, written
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
        self._whole: dict[int, dict[str, Tensor]] = {}
        self._replays: dict[int, tuple[Oracle, Rounding | None, Replay]] = {}
        self._parts: dict[tuple[int, str, Span | None], Tensor] = {}
        self._room = _KEPT_BLOCKS * subject.block * torch.float64.itemsize if subject.is_shared else 0  # bytes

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
        truths = self._whole.get(run) or self._run_whole(Oracle(self._rounding(run)))
        if run < 2 or run * sum(truth.numel() for truth in truths.values()) <= _KEPT_BLOCKS * self._block:
            self._whole[run] = truths
        truth = truths.get(name)
        if truth is None or truth.shape != self._results[name].shape:  # it hangs on a choice that fell otherwise
            truth = self._results[name].detach()
        return cut(truth, span)

    def _run_whole(self, oracle: Oracle) -> dict[str, Tensor]:
        with self._subject.traced() as trace, widened.recurrences_step_by_step() if self._unfuses else nullcontext():
            with oracle, trace:
                returned = self._subject.call()
            truths = {name: oracle.truth(tensor) for name, tensor in (self._written | outcome.values(returned)).items()}
            return {name: truth.clone() for name, truth in truths.items()} if self._written else truths

    def _replayed(self, run: int, name: str, span: Span | None) -> Tensor:
        if (run, name, span) in self._parts:
            return self._parts[run, name, span]
        if run not in self._replays:
            rounding = self._rounding(run)
            self._replays[run] = Oracle(rounding), rounding, Replay(self._pieces, self._block)
        oracle, rounding, replay = self._replays[run]
        if rounding:
            rounding.rewind()
        with torch.no_grad(), oracle:
            part = replay.part(self._values[name], span)
        truth = oracle.truth(part)
        if (size := truth.untyped_storage().nbytes()) <= self._room:
            self._parts[run, name, span], self._room = truth, self._room - size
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
        return Rounding(self._subject.precision, None if run == PERMITTED else run, self._noise, self._has_nan)

    @cached_property
    def _has_nan(self) -> bool:
        arguments = [tensor for index, tensor in enumerate(self._subject.inputs) if index not in self._subject.weights]
        return any(operators.is_plain(tensor) and bool(tensor.isnan().any()) for tensor in arguments)
