"""The judge as the search sees it: plans go in, timings and verdicts come out, and no fault gets through."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from burnish.core.assessment import Activity, Isolation, Launched, Limits
from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem
from burnish.core.verdict import Finding, Timing, Verdict
from burnish.judge import memory, operators
from burnish.judge.breakdown import completed
from burnish.judge.builders import Builders, built
from burnish.judge.examiner import Examiner
from burnish.judge.fault import SLOWEST, Fault
from burnish.judge.lock import hold, in_company, make_way
from burnish.judge.memory import Layout
from burnish.judge.piecewise import scores_of
from burnish.judge.runner import Runner, Way
from burnish.judge.sandbox import Sandbox
from burnish.judge.settings import Settings
from burnish.judge.shared import Shared
from burnish.judge.timing import synchronize
from burnish.judge.worker import Worker
from burnish.runtime.memory import span

T = TypeVar("T")

_TRUSTED_SECONDS = 3600  # for work in which no candidate has a part
_BUILD_PATIENCE = 4  # times the patience, for all of a plan's kernels to compile in a sandbox
_CALLS_TO_PROFILE = 3
_CALLS_TO_TIME = 12  # for each plan, however short the time allowed


class Judge:
    """Warm workers for one device. `patience` is the seconds that even the smallest candidate may take.

    An `isolated` judge is for kernels that we did not write: it builds and runs them only in a sandbox.
    """

    def __init__(self, device: Device | torch.device | str, patience: float = 30.0, isolated: bool = False) -> None:
        self.device = device if isinstance(device, Device) else Device.of(device)
        self.patience, self.is_isolated = patience, isolated
        self._sandbox = sandbox = Sandbox(Limits(patience, _BUILD_PATIENCE * patience)) if isolated else None
        self.isolation = sandbox.isolation if sandbox else Isolation("none")
        self._builders = Builders(sandbox) if sandbox else None
        self.examiner, self.runner = Worker(Examiner, self.device), Worker(Runner, self.device, sandbox, restarts=True)
        self._numbers = itertools.count()
        self.built: set[tuple[str, Device]] = set()  # since a trial last closed, and so still in the cache on disk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.examiner.stop()
        self.runner.stop()
        if self._sandbox and self._builders:
            self._builders.close()
            self._sandbox.close(keep_builds=False)

    def build(self, plan: Plan, device: Device | None = None) -> tuple[Launched, ...]:
        """The plan's kernels, with their resources where known. Raises BuildError. Threads may call it at once.

        `device` may be a card that this machine does not have.
        """
        kernels = (self._builders.build if self._builders else built)(plan, device or self.device)
        self.built.add((plan.key, device or self.device))
        return kernels

    def trial(self, problem: Problem, inputs: Sequence[Tensor]) -> Trial:
        """`inputs` are the values of all the reference's inputs. They are only ever read."""
        return Trial(self, next(self._numbers), problem, tuple(inputs))

    def wait_until_ready(self) -> None:
        self.examiner.start()
        self.runner.wait_until_ready()
        self.examiner.wait_until_ready()


class Trial:
    """The workers keep only what can be made again from here, so a trial outlives their crashes."""

    def __init__(self, judge: Judge, number: int, problem: Problem, inputs: tuple[Tensor, ...]) -> None:
        self.problem = problem
        self._judge, self._number, self._inputs = judge, number, inputs
        self._runner, self._examiner = judge.runner, judge.examiner
        self._reference_seconds: float | None = None
        self._outputs: Sequence[Layout] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._judge.built.clear()
        if self._runner.is_ready:
            with suppress(Fault):
                self._runner.ask(Runner.close_bench, self._number, seconds=self._judge.patience)

    def time(self, plans: Sequence[Plan], seconds: float, drops_losers: bool = False) -> list[Timing | Verdict]:
        """Interleaved, for about `seconds` in all. A plan that cannot be timed gets a verdict that says why.

        With `drops_losers`, a plan after the first that is far behind may get a single sample.
        """
        results: dict[str, Timing | Verdict] = {plan.key: unfit for plan in plans if (unfit := self._unfit(plan))}
        batch = {plan.key: plan for plan in plans if plan.key not in results}
        screened: set[str] = set()
        while batch:
            try:
                results |= self._time_together(list(batch.values()), seconds, drops_losers)
                break
            except _Blamed as blamed:
                failed = self._find_culprits(batch, blamed, screened)
            results |= failed
            batch = {key: plan for key, plan in batch.items() if key not in failed}
        return [results[plan.key] for plan in plans]

    def check(self, plan: Plan) -> Verdict:
        """On the user's inputs, then on fresh draws of arguments and weights."""
        if unfit := self._unfit(plan):
            return unfit
        if self._judge.is_isolated:  # another's kernel may never leave the card
            with hold(self._judge.device):
                return self._check(plan)
        work, most_bytes = partial(self._check, plan), _bytes_to_check(self.problem.reference)
        return in_company(self._judge.device, most_bytes, work, lambda found: found.reason == memory.TOO_LITTLE_MEMORY)

    def _check(self, plan: Plan) -> Verdict:
        try:
            if self._reference_seconds is None:
                with hold(self._judge.device):  # it times the reference
                    self._open_bench()
            with self._checking(plan):
                self._examine(plan)
                return self._ask_examiner(Examiner.verdict)
        except Fault as fault:
            reason = memory.TOO_LITTLE_MEMORY if fault.cause == "memory" else f"The check itself {fault.account}."
            return Verdict("inconclusive", reason)

    def activity(self, plan: Plan) -> Activity | None:
        """What one call launches, and how long each takes. None for a plan that does not build or run."""
        if self._unfit(plan):
            return None
        try:
            self._open_bench()
            seen = self._runner.ask(Runner.activity, self._number, plan, seconds=_CALLS_TO_PROFILE * self._deadline)
        except Fault:
            return None
        return replace(seen, kernels=completed(seen.kernels, self._judge.build(plan, self.problem.device)))

    @property
    def _deadline(self) -> float:
        return self._judge.patience + SLOWEST * (self._reference_seconds or 0.0)

    def _unfit(self, plan: Plan) -> Verdict | None:
        """Kernels are built here, so that no compiler's time counts as a hang. Mostly they are in the cache."""
        if len(plan.inputs) != len(self._inputs):
            reason = f"It takes {len(plan.inputs)} inputs, and the reference {len(self._inputs)}."
            return Verdict("rejected", reason, finding=Finding("form"))
        try:
            if (plan.key, self.problem.device) not in self._judge.built:
                self._judge.build(plan, self.problem.device)
        except BuildError as error:
            return Verdict("rejected", str(error), finding=Finding("build"))
        return None

    def _time_together(
        self, plans: Sequence[Plan], seconds: float, drops_losers: bool = False
    ) -> dict[str, Timing | Verdict]:
        keys, running = [plan.key for plan in plans], None
        try:
            self._open_bench()
        except Fault as fault:
            reason = memory.TOO_LITTLE_MEMORY if fault.cause == "memory" else f"The reference {fault.account}."
            return dict.fromkeys(keys, Verdict("inconclusive", reason))
        try:
            for plan in plans:
                running = plan.key
                self._runner.ask(Runner.prepare, self._number, plan, keys, seconds=self._deadline)
            running = None
            calls = _CALLS_TO_TIME * len(plans) * (self._deadline - self._judge.patience)
            timings = self._runner.ask(
                Runner.time, self._number, keys, seconds, drops_losers, seconds=2 * seconds + self._deadline + calls
            )
        except Fault as fault:
            raise _Blamed(fault, running) from None
        return dict(zip(keys, timings, strict=True))

    def _find_culprits(self, batch: dict[str, Plan], blamed: _Blamed, screened: set[str]) -> dict[str, Verdict]:
        """A crash may be the work of a plan that ran earlier, so it counts only once it has happened to one alone."""
        if blamed.key and (blamed.fault.cause != "crashed" or blamed.key in screened):
            return {blamed.key: _verdict(blamed.fault)}
        if screened.issuperset(batch):
            return dict.fromkeys(
                batch, Verdict("inconclusive", f"Timed together with others, it {blamed.fault.account}.")
            )
        for key in sorted(batch.keys() - screened, key=lambda key: key != blamed.key):
            screened.add(key)
            try:
                self._time_together([batch[key]], 0.0)
            except _Blamed as alone:
                return {key: _verdict(alone.fault)}
        return {}

    def _open_bench(self) -> None:
        self._judge.wait_until_ready()
        ask = self._ask_runner
        if not ask(Runner.has_bench, self._number, Settings.current(self.problem.precision)):
            ask(Runner.open_bench, self._number, self.problem, self._share(()))
        self._reference_seconds, self._outputs = ask(Runner.measures, self._number)

    @contextmanager
    def _checking(self, plan: Plan) -> Iterator[None]:
        self._judge.wait_until_ready()
        settings = Settings.current(self.problem.precision)
        try:
            shared = self._share(self._outputs)
            self._ask_examiner(Examiner.begin, self.problem, settings, shared)
            self._ask_runner(Runner.begin, self.problem, plan, settings, shared)
            yield
        finally:
            with suppress(Fault):
                self._ask_examiner(Examiner.end)
            with suppress(Fault):
                self._ask_runner(Runner.end)

    def _examine(self, plan: Plan) -> None:
        while self._ask_examiner(Examiner.advance):
            if self._stands("banded"):
                self._stands("repeated")
            make_way()
        was_timed = self._runner.is_ready and self._ask_runner(Runner.has_timed, self._number, plan.key)
        if was_timed and self._ask_examiner(Examiner.advance_to_timed):
            self._stands("timed")

    def _stands(self, way: Way) -> bool:
        try:
            run = self._runner.ask(Runner.run, self._number, way, seconds=self._deadline)
        except Fault as fault:
            if fault.cause == "memory":
                raise
            self._ask_examiner(Examiner.reject, way, f"it {fault.account}", fault.check)
            return False
        return self._ask_examiner(Examiner.grade, way, run)

    def _share(self, outputs: Sequence[Layout]) -> Shared:
        """A copy of the inputs, and room for outputs."""
        layouts = [*map(Layout.of, self._inputs), *outputs]
        memory.release()
        self._ask_runner(Runner.expect, sum(layout.nbytes for layout in layouts))
        try:
            shared = Shared(layouts, memory.skew(self._judge.device))
        except MemoryError:
            raise Fault("memory", "found too little memory") from None
        for target, tensor in zip(shared.tensors, self._inputs, strict=False):
            memory.fill(target, tensor)
        synchronize(self._judge.device)
        return shared

    def _ask_runner(self, method: Callable[..., T], *args: Any) -> T:
        return self._runner.ask(method, *args, seconds=_TRUSTED_SECONDS)

    def _ask_examiner(self, method: Callable[..., T], *args: Any) -> T:
        return self._examiner.ask(method, *args, seconds=_TRUSTED_SECONDS)


class _Blamed(Exception):
    """A fault, with the key of the plan that was running, if one alone was."""

    def __init__(self, fault: Fault, key: str | None) -> None:
        self.fault, self.key = fault, key


def _bytes_to_check(reference: Plan) -> int:
    specs, calls = reference.specs, [step for step in reference.steps if isinstance(step, Call)]
    made = [name for call in calls if not call.is_view for name in call.writes]
    held = sum(span(specs[name]) for name in (*reference.inputs, *made) if name in specs)
    results = [specs[name] for name in reference.outputs if name in specs]
    elements = sum(span(spec) // spec.dtype.itemsize for spec in results)
    attentions = (call.given for call in calls if operators.is_fused_attention(call.operator))
    scores = sum(scores_of(specs[given["query"].name], specs[given["key"].name]) for given in attentions)
    return memory.bytes_to_judge(held, elements + scores)


def _verdict(fault: Fault) -> Verdict:
    if fault.cause == "memory":
        return Verdict("inconclusive", memory.TOO_LITTLE_MEMORY)
    return Verdict("rejected", f"It {fault.account}.", finding=Finding(fault.check))
