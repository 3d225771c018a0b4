"""The candidates' worker. It sees inputs and makes outputs, and never learns what they should be."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from burnish.core.assessment import Activity
from burnish.core.device import Device
from burnish.core.plan import Launch, Plan
from burnish.core.problem import Problem
from burnish.core.verdict import Timing
from burnish.judge import memory, outcome, timing
from burnish.judge.bands import Bands
from burnish.judge.breakdown import breakdown
from burnish.judge.memory import Layout
from burnish.judge.outcome import Form
from burnish.judge.settings import Settings, unchanged
from burnish.judge.shared import Shared
from burnish.judge.warming import warm_up_eager
from burnish.runtime import Executable, warm_up
from burnish.runtime.reuse import written_back

Work = Callable[[], tuple[Tensor, ...]]
# How a plan is run for a check:
#   banded    every tensor that a kernel writes is one of its own, and starts as NaN between guard bands
#   repeated  once more, as it will run for the user
#   timed     by the very call that was timed, with new values at the old addresses
Way = Literal["banded", "repeated", "timed"]

_KEPT_PLANS = 16  # for each trial
_GRAPH_SECONDS = 1e-3  # longer work keeps the host ahead by itself, and a graph would pin its large outputs
_MODEST_BYTES = 1 << 29  # of a card: not worth asking the driver, after each run, whether others need them
_COLD_BYTES = 1 << 18  # weights of this size and more will have left a CPU's cache by the time a model needs them again


@dataclass
class _Bench:
    """What one trial's timings share."""

    problem: Problem
    inputs: list[Tensor]
    reference_seconds: float
    outputs: list[Layout]
    ready: OrderedDict[str, tuple[Executable, Work]] = field(default_factory=OrderedDict)


@dataclass
class _Check:
    problem: Problem
    plan: Plan
    inputs: list[Tensor]
    outputs: list[Tensor]
    bands: Bands
    executables: dict[Way, Executable] = field(default_factory=dict)
    seen: object = None  # of the last run's results


@dataclass(frozen=True)
class Run:
    form: Form
    is_like_last: bool  # bit for bit
    trespass: str | None


class Runner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._benches: OrderedDict[int, _Bench] = OrderedDict()
        self._check: _Check | None = None
        warm_up(device)
        if device.kind == "cuda":
            warm_up_eager(device)

    def expect(self, size: int) -> None:
        """Makes room for work on so many bytes of shared tensors."""
        self._make_room(4 * size)

    # Timing

    def has_bench(self, trial: int, settings: Settings) -> bool:
        settings.apply()
        return trial in self._benches

    def open_bench(self, trial: int, problem: Problem, shared: Shared) -> None:
        inputs = [memory.copy(tensor) for tensor in shared.tensors]  # in the kind of pages that a real call has
        _, work = bound(problem, problem.reference, inputs)
        outputs = [Layout.of(output) for output in work()]
        self._benches[trial] = _Bench(problem, inputs, timing.WallClock(self._device)(work, 1), outputs)

    def measures(self, trial: int) -> tuple[float, list[Layout]]:
        """Roughly how long the reference takes, and what it returns."""
        self._benches.move_to_end(trial)
        return self._benches[trial].reference_seconds, self._benches[trial].outputs

    def prepare(self, trial: int, plan: Plan, batch: Sequence[str]) -> None:
        """Makes a plan ready to be timed together with those whose keys are in `batch`, and runs it."""
        bench = self._benches[trial]
        if plan.key not in bench.ready:
            size = sum(tensor.untyped_storage().nbytes() for tensor in bench.inputs)
            if self._make_room(4 * size, keep=trial) or len(bench.ready) >= _KEPT_PLANS:
                bench.ready = OrderedDict((key, item) for key, item in bench.ready.items() if key in batch)
            with unchanged(self._device):
                executable, work = bound(bench.problem, written_back(plan, bench.problem.reference), bench.inputs)
                work()
            if self._device.kind == "cuda" and bench.reference_seconds < _GRAPH_SECONDS and not _waits_for_device(work):
                work = self._captured(work)
            bench.ready[plan.key] = executable, work

    def time(self, trial: int, keys: Sequence[str], seconds: float, drops_losers: bool = False) -> list[Timing]:
        bench = self._benches[trial]
        rounds = timing.rounds_without_losers if drops_losers else timing.rounds
        timings = rounds([bench.ready[key][1] for key in keys], self._clock(bench), seconds)
        memory.release()
        return timings

    def activity(self, trial: int, plan: Plan) -> Activity:
        bench = self._benches[trial]
        with unchanged(self._device):
            seen = breakdown(plan, self._device, *_split(bench.problem, plan, bench.inputs))
        memory.release()
        return seen

    def close_bench(self, trial: int) -> None:
        self._benches.pop(trial, None)
        memory.release()

    # Checking

    def begin(self, problem: Problem, plan: Plan, settings: Settings, shared: Shared) -> None:
        settings.apply()
        tensors = shared.tensors
        inputs, outputs = tensors[: len(plan.inputs)], tensors[len(plan.inputs) :]
        self._check = _Check(problem, plan, inputs, outputs, Bands(memory.skew(self._device)))

    def has_timed(self, trial: int, key: str) -> bool:
        return trial in self._benches and key in self._benches[trial].ready

    def run(self, trial: int, way: Way) -> Run:
        """Runs the candidate on what the inputs now hold, and copies its results out at once."""
        check = self._check
        assert check is not None
        with unchanged(self._device):
            if way == "timed":
                bench = self._benches[trial]
                form = self._snapshot(_rerun(bench, check), bench.inputs, check)
            else:
                form = self._snapshot(_run_afresh(check, way), check.inputs, check)
        last, check.seen = check.seen, (form, [outcome.fingerprint(output) for output in check.outputs])
        run = Run(form, check.seen == last, check.bands.trespass())
        reserved = torch.cuda.memory_reserved() if self._device.kind == "cuda" else 0
        if reserved > _MODEST_BYTES and reserved > memory.available(self._where) // 4:
            memory.release()
        return run

    def end(self) -> None:
        self._check = None
        memory.release()

    def _captured(self, work: Work) -> Work:
        results: list[tuple[Tensor, ...]] = [()]

        def record() -> None:
            results[0] = work()

        def replay() -> tuple[Tensor, ...]:
            graph()
            return results[0]

        graph = self._stream_clock.captured(record)
        return replay

    def _snapshot(self, results: tuple[Tensor, ...], inputs: Sequence[Tensor], check: _Check) -> Form:
        timing.synchronize(self._device)
        for output, result in zip(check.outputs, results, strict=False):
            if isinstance(result, Tensor) and result.shape == output.shape:
                memory.fill(output, result)
        return outcome.form(results, inputs)

    @property
    def _where(self) -> torch.device:
        return torch.device(str(self._device))

    @cached_property
    def _stream_clock(self) -> timing.StreamClock:
        return timing.StreamClock(self._device)

    @cached_property
    def _evictor(self) -> timing.Evictor:
        return timing.Evictor(self._device)

    def _clock(self, bench: _Bench) -> timing.Clock:
        if self._device.kind == "cuda":
            return self._stream_clock
        plan = bench.problem.reference
        inputs = dict(zip(plan.inputs, bench.inputs, strict=True))
        if sum(inputs[name].nbytes for name in plan.weights) < _COLD_BYTES:
            return timing.WallClock(self._device)

        def cool_weights() -> None:
            self._evictor()
            for name in inputs.keys() - plan.weights:  # the step before has only just written these
                outcome.fingerprint(inputs[name])

        return timing.WallClock(self._device, cool_weights)

    def _make_room(self, size: int, keep: int | None = None) -> bool:
        """Closes the benches that were used longest ago. True when memory is short all the same."""
        for trial in [trial for trial in self._benches if trial != keep]:
            if not self._is_short(size):
                return False
            self.close_bench(trial)
        return self._is_short(size)

    def _is_short(self, size: int) -> bool:
        """A quarter of the memory is all that benches may keep: other processes need the card too."""
        free = memory.available(self._where)
        if self._device.kind == "cuda":
            kept = torch.cuda.memory_allocated()
        else:
            kept = sum(
                tensor.nbytes * (1 + len(bench.ready)) for bench in self._benches.values() for tensor in bench.inputs
            )
        return free < size or 4 * kept > free


def _run_afresh(check: _Check, way: Way) -> tuple[Tensor, ...]:
    weights, arguments = _split(check.problem, check.plan, check.inputs)
    allocator = check.bands.allocate if way == "banded" else None
    with memory.poisoned(() if allocator else _written(check.plan)):
        if way not in check.executables:
            check.executables[way] = Executable(check.plan, check.problem.device, weights, allocator=allocator)
        elif weights is not None:
            check.executables[way].refresh()
        return check.executables[way](*arguments)


def _rerun(bench: _Bench, check: _Check) -> tuple[Tensor, ...]:
    """The new arguments are much like the user's, so they may stay for later timings."""
    plan = bench.problem.reference
    for name, old, new in zip(plan.inputs, bench.inputs, check.inputs, strict=True):
        if name not in plan.weights:
            memory.fill(old, new)
    executable, work = bench.ready[check.plan.key]
    results = work()
    pairs = zip(results, executable.plan.outputs, check.plan.outputs, strict=False)
    return tuple(result if timed == own else result.clone() for result, timed, own in pairs)


def bound(problem: Problem, plan: Plan, inputs: Sequence[Tensor]) -> tuple[Executable, Work]:
    """The plan made ready, and its call on these inputs."""
    weights, arguments = _split(problem, plan, inputs)
    executable = Executable(plan, problem.device, weights)
    return executable, partial(executable.run, *arguments)


def _split(problem: Problem, plan: Plan, inputs: Sequence[Tensor]) -> tuple[list[Tensor] | None, list[Tensor]]:
    """Into the weights that an executable is made with, and the arguments that it is called with."""
    if not problem.frozen:
        return None, list(inputs)
    named = dict(zip(plan.inputs, inputs, strict=True))
    return [named[name] for name in plan.weights], [named[name] for name in plan.inputs if name not in plan.weights]


def _waits_for_device(work: Work) -> bool:
    """Such work cannot be captured, and a capture that fails half-way leaves the allocator unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _written(plan: Plan) -> list[Layout]:
    """A chain of resumed writes counts once, by its first value."""
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    resumed = dict(pair for launch in launches for pair in launch.resumed)
    names = dict.fromkeys([*(name for launch in launches for name in launch.writes), *resumed.values()])
    specs = [plan.specs[name] for name in names if name not in resumed]
    fixed = [spec for spec in specs if all(isinstance(size, int) for size in spec.shape + spec.strides)]
    return [Layout(spec.shape, spec.strides, spec.dtype, spec.device) for spec in fixed]  # type: ignore[arg-type]
