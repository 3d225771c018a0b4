"""One of the pool's processes: `python -m burnish.cli.bench.worker DEVICE PIPE`."""

from __future__ import annotations

import gc
import math
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from burnish import judge
from burnish.checker import Checker
from burnish.cli.bench.job import Answer, Check, Job
from burnish.cli.bench.measure import measure
from burnish.cli.bench.steps import saved_bytes
from burnish.cli.failures import explain
from burnish.cli.targets.memory import footprint
from burnish.core.device import Device
from burnish.core.errors import BurnishError, is_out_of_memory
from burnish.core.precision import Precision
from burnish.report.scoring import Sample
from burnish.report.suite import Result
from burnish.runtime.triton_pool import pool
from burnish.search.places import attach

# Draws, float64 truth, and the outputs of every contender.
_COPIES = 8
_COMPILERS_NICENESS = 10  # all workers wait for the one that holds the card, so its Python comes first


class Bench:
    """Starts the judge or the checker when a job first needs it, and keeps it warm."""

    def __init__(self, device: Device, closing: ExitStack) -> None:
        self._device, self._closing = device, closing

    @cached_property
    def _judge(self) -> judge.Judge:
        started = self._closing.enter_context(judge.Judge(self._device))
        if self._device.kind == "cuda":  # or the first problem would hold the card for it
            judge.warm_up_checks(self._device)
            torch.compile(lambda: None)  # for its imports
        return started

    @cached_property
    def _checker(self) -> Checker:
        return self._closing.enter_context(Checker(self._device))

    def attempt(self, job: Job | Check) -> Answer[Any]:
        start = time.monotonic()
        try:
            result, crowded = self._check(job) if isinstance(job, Check) else self._optimize(job)
        except (Exception, SystemExit) as error:
            result, crowded = job.failed(explain(error) + _place(error, job.path)), is_out_of_memory(error)
        return Answer(replace(result, wall_seconds=time.monotonic() - start), crowded)

    def tidy(self, forgets: bool) -> bool:
        """Gives back what a job held, or all that its problem did. False if it has broken the CUDA context."""
        try:
            if forgets and "_checker" in vars(self):
                self._checker.forget()
            if forgets:
                torch.compiler.reset()
                gc.collect()
            if self._device.kind == "cuda":
                torch.cuda.synchronize()
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True

    def _optimize(self, job: Job) -> tuple[Result, bool]:
        return measure(job, self._device, self._judge)

    def _check(self, job: Check) -> tuple[Sample, bool]:
        assessment = self._checker.check(job.path.absolute(), job.file.absolute(), job.options)
        is_crowded = assessment.status == "inconclusive" and is_out_of_memory(assessment.reason)
        return job.failed("").assessed(assessment), is_crowded


def serve(device: Device, pipe: Connection) -> None:
    if device.kind == "cuda":
        torch.cuda.set_device(device.index)
        pool().niceness = _COMPILERS_NICENESS
    flags = _flags()
    with ExitStack() as closing, suppress(EOFError):
        bench = Bench(device, closing)
        while True:
            job = pipe.recv()
            if job.memory is None:
                pipe.send(_memory(job))
            else:
                answer = bench.attempt(job)
                forgets = isinstance(job, Job) or job.is_last or answer.crowded
                pipe.send(replace(answer, spent=not bench.tidy(forgets) or _flags() != flags))


def _memory(job: Job | Check) -> float:
    """One that was sized too small runs again, alone."""
    size = footprint(job.path, guesses=True)
    saved = saved_bytes(job.path) if isinstance(job, Job) and job.options.train else 0
    return math.inf if size is None or saved is None else _COPIES * (size + saved)


def _place(error: BaseException, problem: Path) -> str:
    """Stands in for the traceback of a fault in Burnish, which nobody would see."""
    package = Path(judge.__file__).parent.parent
    stack = traceback.extract_tb(error.__traceback__)
    frames = [each for each in stack if Path(each.filename).is_relative_to(package)]
    is_the_users = isinstance(error, BurnishError) or any(Path(each.filename).name == problem.name for each in stack)
    places = [f"{Path(frame.filename).relative_to(package)}:{frame.lineno}" for frame in frames[-3:]]
    return "" if is_the_users else f" (at {', '.join(places)})"


def _flags() -> object:
    """What a problem file might set, and the next problem must not inherit."""
    modes = torch.is_grad_enabled(), torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    return Precision.current(), torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(), modes


if __name__ == "__main__":
    serve(Device.of(sys.argv[1]), attach(sys.argv[2]))
