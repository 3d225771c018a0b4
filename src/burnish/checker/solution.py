"""A solution, kept ready through the sittings of one check."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from pathlib import Path

from burnish.core.assessment import Isolation
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.verdict import Verdict
from burnish.judge.fault import Fault
from burnish.judge.reference import Function, weights_of
from burnish.judge.solutions import Construction, Decided, Guest, Host, Resident, verdict_on, weights
from burnish.judge.solutions.weights import Holdings

_WANTS_A_GPU = re.compile(r"cuda|nvidia|nvrtc|active driver|InterpreterError.*(implemented|supported)", re.IGNORECASE)
_SLIP = re.compile(r"AttributeError|NameError|SyntaxError|IndentationError")


class FileSolution:
    """After a crash it is loaded again in another guest."""

    entrant: Guest

    def __init__(self, path: Path, new_guest: Callable[[], Guest], problem: bytes | str = "") -> None:
        """`problem` is the source of the problem's file."""
        self.path, self.problem, self._new_guest = path, problem, new_guest
        self.entrant, self._is_loaded = new_guest(), False
        self.load_seconds = 0.0

    @property
    def isolation(self) -> Isolation:
        return self.entrant.isolation

    def built(self, construction: Construction | None) -> Holdings:
        """Raises Decided."""
        if self._is_loaded and not self.entrant.worker.is_ready:
            self.entrant.close()
            self.entrant, self._is_loaded = self._new_guest(), False
        self.entrant.worker.wait_until_ready()
        try:
            if not self._is_loaded:
                self._load()
            return self.entrant.ask(Host.build, construction, seconds=self.entrant.limits.build_seconds)
        except Fault as fault:
            raise Decided(verdict_on(fault, "While it was being built, it", raised="build")) from None

    def close(self) -> None:
        self.entrant.close()

    def _load(self) -> None:
        start, self._is_loaded = time.perf_counter(), True
        try:
            missing = self.entrant.load(self.path, self.problem)
        except Fault:
            self.entrant.worker.stop()
            raise
        finally:
            self.load_seconds += time.perf_counter() - start
        if missing:
            self.entrant.worker.stop()
            raise Decided(Verdict("inconclusive", f"It imports {missing!r}, which is neither installed nor beside it."))


class LiveSolution:
    """A callable of the user's. It gets its own weights back, and the process its flags."""

    load_seconds = 0.0
    isolation = Resident.isolation

    def __init__(self, model: Function, device: Device) -> None:
        if not callable(model) or isinstance(model, type):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
            raise BurnishError(f"The candidate is {what}. Give a module, a function, or the path of a solution file.")
        self.entrant = Resident(model, device)
        self._weights = [(weight, weight.detach().clone()) for weight in weights_of(model, with_unsaved=True).values()]
        self._model = model

    def built(self, construction: Construction | None) -> Holdings:
        self._restore()
        return Holdings.of(self._model)

    def close(self) -> None:
        self.entrant.ask(Host.release, seconds=0)
        self._restore()

    def _restore(self) -> None:
        weights.load(self._model, self._weights, is_announced=True)


Solution = FileSolution | LiveSolution


def excused(verdict: Verdict, device: Device) -> Verdict:
    """A solution that fails for want of a GPU may be right on one."""
    has_raised = verdict.finding and verdict.finding.check in ("build", "exception")
    error = verdict.reason.partition(" (line ")[0]  # the file's name says nothing
    if device.kind == "cpu" and has_raised and _WANTS_A_GPU.search(error) and not _SLIP.search(error):
        return Verdict("inconclusive", f"{verdict.reason} It may need a GPU: check it with --device cuda.")
    return verdict
