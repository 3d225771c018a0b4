"""The trusted worker. It owns the truth and compares, and no candidate's code ever runs in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, get_args

import torch

from burnish.core.device import Device
from burnish.core.errors import is_out_of_memory
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.verdict import Check, Verdict
from burnish.judge import memory, outcome
from burnish.judge.examination import Examination
from burnish.judge.runner import Run, Way
from burnish.judge.settings import Settings
from burnish.judge.shared import Shared
from burnish.judge.subject import Subject
from burnish.judge.warming import warm_up_checks
from burnish.runtime import Executable

_SEED = 1
_CHEAP_BYTES = 1 << 28  # of inputs, up to which the example is kept to draw others like it
_SPARE_BYTES = 8 << 30  # cached memory beyond this goes back between draws, since the runner needs room too
_CRASH = "an access out of bounds, or a load or store that needs more alignment than the 16 bytes that tensors have"
# What it means when values are wrong in a later run, after being right in the first.
_LATER_FAULTS: dict[Way, tuple[Check, str]] = {
    "repeated": ("values", "a race, or state that is left from the call before"),
    "timed": ("timed values", "a cached result, or work that a CUDA graph does not replay"),
}


class Examiner:
    """One check at a time: `begin`, then `advance` and `grade` in turn, then `end`."""

    # Its idle threads must not spin on the cores that the runner is being timed on.
    environment: ClassVar = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}

    _shared: Shared
    _examination: Examination
    _draws: Iterator[None]
    _results: dict[str, torch.Tensor]
    _examples: list[torch.Tensor]

    def __init__(self, device: Device) -> None:
        self._device = torch.device(str(device))
        if device.kind == "cuda":
            warm_up_checks(device)
        else:
            self._warm_up()

    def begin(self, problem: Problem, settings: Settings, shared: Shared) -> None:
        """`shared` has the inputs, with the user's values, and then room for the outputs."""
        settings.apply()
        plan, self._shared = problem.reference, shared
        tensors = shared.tensors[: len(plan.inputs)]
        subject = Subject(
            call=partial(Executable(plan, problem.device), *tensors),
            inputs=tensors,
            weights=frozenset(map(plan.inputs.index, plan.weights)),
            precision=problem.precision if self._device.type == "cuda" else Precision(bf16=problem.precision.bf16),
            block=memory.block_size(self._device),
            room=memory.available(self._device),
        )
        is_cheap = sum(tensor.nbytes for tensor in tensors) <= _CHEAP_BYTES
        self._examples = [memory.copy(tensor) for tensor in tensors] if is_cheap else []
        self._examination = Examination(subject, _SEED)
        self._draws = self._examination.draws()
        self._results = outcome.values(shared.tensors[len(plan.inputs) :])

    def advance(self) -> bool:
        """Puts the next draw into the inputs. False when there is none, or no need of one."""
        has_next = self._is_open and any(True for _ in self._draws)
        if self._device.type == "cuda" and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES:
            memory.release()
        return has_next

    def advance_to_timed(self) -> bool:
        """Puts in new arguments like the user's, and the user's weights. False when that is not to be done."""
        if not (self._is_open and self._examples):
            return False
        self._examination.fill_like_example(self._examples, _SEED)
        try:
            self._examination.expect("new inputs for the call that was timed", _SEED)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            return False
        return True

    def grade(self, way: Way, run: Run) -> bool:
        """Whether the candidate still stands."""
        if run.trespass:
            self.reject(way, f"it {run.trespass}", "bounds")
        elif (index := self._shared.trespass()) is not None:
            self.reject(way, f"it wrote just outside input {index}", "bounds")
        elif not (way == "repeated" and run.is_like_last) or self._examination.expectation.changed_input() is not None:
            self._examination.grade(way, run.form, self._results)
        return self._is_open

    def reject(self, way: Way, fault: str, check: Check) -> None:
        self._examination.reject(way, fault, check, _CRASH if check == "crash" else "")

    def verdict(self) -> Verdict:
        for way, (check, likely) in _LATER_FAULTS.items():
            verdict = self._examination.verdict(way, needs_controls=False)
            if verdict.finding and verdict.finding.check == "values":
                return replace(verdict, finding=replace(verdict.finding, check=check, likely=likely))
            if not verdict.passed:
                return verdict
        return self._examination.verdict("banded")

    def end(self) -> None:
        for name in ("_draws", "_examination", "_results", "_examples", "_shared"):
            vars(self).pop(name, None)
        memory.release()

    @property
    def _is_open(self) -> bool:
        return all(map(self._examination.is_open, get_args(Way)))

    def _warm_up(self) -> None:
        """What PyTorch imports on first use, while the parent is still capturing."""
        x = torch.randn(32, 32, device=self._device)
        subject = Subject(lambda: torch.nn.functional.layer_norm(x @ x, (32,)).softmax(1), [x])
        examination = Examination(subject, _SEED)
        next(examination.draws())
        expectation = examination.expectation
        expectation.grade(expectation.form, {name: value * 2 for name, value in expectation.results.items()})
