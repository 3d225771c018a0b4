"""A check from its arguments to its assessment."""

from __future__ import annotations

import importlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from burnish.checker import allclose, replay
from burnish.checker.inquiry import Inquiry
from burnish.checker.instance import Instance
from burnish.checker.options import Options
from burnish.checker.problem import ProblemFile, locate
from burnish.checker.solution import FileSolution, LiveSolution, Solution
from burnish.checker.source import Source
from burnish.checker.spares import Spares
from burnish.core import files
from burnish.core.assessment import Assessment
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.judge import hold
from burnish.judge.reference import Function
from burnish.judge.solutions import Construction, sanitizer, surroundings
from burnish.pipeline.example import Example

Problem = str | os.PathLike[str] | Source
Candidate = str | os.PathLike[str] | Function


class Checker:
    """For many checks on one device. It keeps `spares` processes ready, and the last problem's compiled baselines."""

    def __init__(self, device: Device | torch.device | str | None = None, spares: int = 1) -> None:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.device = device if isinstance(device, Device) else Device.of(device)
        self._spares = Spares(self.device, spares)
        self._last: tuple[tuple[Source, bool, bool], Instance, dict[str, Any]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.forget()
        self._spares.close()

    def wait_until_ready(self) -> None:
        """Until the next check need not wait for a process to start."""
        self._spares.wait_until_ready()

    def forget(self) -> None:
        """Frees the last problem's memory."""
        self._last = None

    def check(self, problem: Problem, solution: Candidate, options: Options | None = None) -> Assessment:
        """Of a problem file, or a FlashInfer-Bench definition."""
        options = options or Options()
        if options.backward and options.mode == "either":  # gradients are for training
            options = replace(options, mode="train")
        return self._assess(locate(problem), solution, options)

    def check_model(
        self,
        model: Function,
        solution: Candidate,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        options: Options | None = None,
    ) -> Assessment:
        """Of a module or a function of this process, in the mode that it is in."""
        options = options or Options()
        if options.shapes or options.allclose or options.mode != "either":
            raise BurnishError(
                "shapes, mode and allclose are for problem files. Check a model on each example instead."
            )
        example = Example(model, args, kwargs)
        if example.device.kind != self.device.kind:
            raise BurnishError(f"The model is on {example.device}, and the check on {self.device}. Use one device.")
        instance = Instance(example, backward=options.backward)
        instance.construction = Construction((), 0, "cpu", is_eval=not instance.is_training)
        return self._assess(instance, solution, options)

    def _assess(self, given: Source | Instance, candidate: Candidate, options: Options) -> Assessment:
        start, source = time.perf_counter(), None if isinstance(given, Instance) else given
        options = replace(options, seed=secrets.randbits(31) if options.seed is None else options.seed)
        path = Path(candidate) if isinstance(candidate, str | os.PathLike) else None
        self._refuse_the_impossible(path, options)
        with closing(self._solution(candidate, source, options)) as solution:
            importlib.import_module("torch._dynamo")  # takes seconds: while the guest starts, and the card is free
            with self._borrowed():
                instance = given if isinstance(given, Instance) else self._instance(given, options)
                assessment = Inquiry(source, solution, options, self._spares.paused).run(instance)
        seconds = time.perf_counter() - start
        if source and options.allclose:
            with closing(self._solution(candidate, source, options)) as unspoilt, self._borrowed():
                passes = allclose.passes(source, unspoilt, self.device, options.limits)
            assessment = replace(assessment, passes_allclose=passes)
        return replace(
            assessment,
            seed=options.seed,
            replay=replay.command(source, path, self.device, options),
            device=self.device.name,
            frozen=options.frozen,
            isolation=solution.isolation,
            printed=solution.entrant.printed,
            seconds=seconds,
            compile_seconds=assessment.compile_seconds + solution.load_seconds,
        )

    def _instance(self, source: Source, options: Options) -> Instance:
        is_eval = options.mode != "train"
        if self._last is None or self._last[0] != (source, is_eval, options.backward):
            self.forget()
            instance = Instance.build(source, {}, self.device, is_eval, options.backward)
            self._last = (source, is_eval, options.backward), instance, surroundings.flags()
        surroundings.set_flags(self._last[2])  # a problem file may set some
        return self._last[1]

    def _solution(self, candidate: Candidate, source: Source | None, options: Options) -> Solution:
        if isinstance(candidate, str | os.PathLike):
            problem = source.source if isinstance(source, ProblemFile) else ""
            return FileSolution(Path(candidate), partial(self._spares.take, options.limits), problem)
        return LiveSolution(candidate, self.device)

    def _refuse_the_impossible(self, path: Path | None, options: Options) -> None:
        if path:
            files.read(path, "A solution is a Python file that defines ModelNew.")
        if options.sanitize and not (path and self.device.kind == "cuda" and sanitizer.sanitizer("memcheck")):
            raise BurnishError("sanitize needs a solution file, a GPU, and compute-sanitizer from the CUDA toolkit.")

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        flags = surroundings.flags()
        try:
            with (
                hold(self.device),
                torch.cuda.device(self.device.index) if self.device.kind == "cuda" else nullcontext(),
            ):
                yield
        finally:
            surroundings.set_flags(flags)


def check_once(
    reference: Problem | Function,
    candidate: Candidate,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    device: str | None,
    options: Options,
) -> Assessment:
    if not callable(reference) and not isinstance(reference, str | os.PathLike):
        raise BurnishError(f"The reference is a {type(reference).__name__}. Give a module, a function, or a path.")
    if not callable(reference):
        if args is not None or kwargs is not None:
            raise BurnishError("A problem file makes its own inputs. Leave out `args` and `kwargs`.")
        with Checker(device, spares=0) as checker:
            return checker.check(reference, candidate, options)
    if args is None and kwargs is None:
        raise BurnishError("A model needs an example. Give `args`, such as (x,).")
    args = () if args is None else args
    with Checker(device or Example(reference, args, kwargs).device, spares=0) as checker:
        return checker.check_model(reference, candidate, args, kwargs, options)
