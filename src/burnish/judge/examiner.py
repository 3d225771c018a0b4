"""The trusted worker. It owns the truth and compares, and no candidate's code ever runs in it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch

from burnish.core.device import Device
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.verdict import Check, Verdict
from burnish.judge import memory, outcome
from burnish.judge.examination import Examination
from burnish.judge.expectation import Subject
from burnish.judge.outcome import Form
from burnish.judge.settings import Settings
from burnish.judge.shared import Shared
from burnish.runtime import Executable

_SEED = 1
_NAME = "candidate"
_SPARE_BYTES = 8 << 30  # cached memory beyond this goes back between draws, since the runner needs room too


class Examiner:
    """One check at a time: `begin`, then `advance` and `grade` in turn, then `end`."""

    # Its idle threads must not spin on the cores that the runner is being timed on.
    environment: ClassVar = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}

    _shared: Shared
    _examination: Examination
    _draws: Iterator[None]
    _results: dict[str, torch.Tensor]

    def __init__(self, device: Device) -> None:
        self._device = torch.device(str(device))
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
            precision=problem.precision if self._device.type == "cuda" else Precision(),
            block=memory.block_size(self._device),
        )
        self._examination = Examination(subject, _SEED)
        self._draws = self._examination.draws()
        self._results = outcome.values(shared.tensors[len(plan.inputs) :])

    def advance(self) -> bool:
        """Puts the next draw into the inputs. False when there is none, or no need of one."""
        has_next = self._examination.is_open(_NAME) and any(True for _ in self._draws)
        if self._device.type == "cuda" and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES:
            memory.release()
        return has_next

    def grade(self, form: Form) -> None:
        if (index := self._shared.trespass()) is not None:
            return self.reject(f"it wrote next to input {index}", "bounds")
        self._examination.grade(_NAME, form, self._results)

    def reject(self, fault: str, check: Check) -> None:
        self._examination.reject(_NAME, fault, check)

    def verdict(self) -> Verdict:
        return self._examination.verdict(_NAME)

    def end(self) -> None:
        for name in ("_draws", "_examination", "_results", "_shared"):
            vars(self).pop(name, None)
        memory.release()

    def _warm_up(self) -> None:
        """PyTorch imports much and loads its kernels on first use. That is best over before the card is held."""
        x = torch.randn(32, 32, device=self._device)
        subject = Subject(lambda: torch.nn.functional.layer_norm(x @ x, (32,)).softmax(1), [x])
        examination = Examination(subject, _SEED)
        next(examination.draws())
        expectation = examination.expectation
        expectation.grade(expectation.form, {name: value * 2 for name, value in expectation.results.items()})
