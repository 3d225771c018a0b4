"""Long-lived worker processes that share one device.

While one problem holds the device, the others trace and compile. A problem is admitted when its estimated memory
fits beside those that are running, in the order of asking, so that a large one cannot starve. Those that need the
whole device come last, with one worker left. The jobs of one group go to one worker, one after another, so that what
it compiled for the first serves the rest.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing import connection
from typing import Any

from burnish.cli.bench.job import Answer, Outcome, Task
from burnish.runtime.triton_pool import cores

_POLL_SECONDS = 0.5
_SECONDS_TO_LEAVE = 5

Job = Task[Any]


@dataclass(frozen=True)
class Limits:
    workers: int
    memory: float  # bytes for all running problems together
    seconds: float  # for one job


class Worker:
    """It leads a process group, so that its own helpers end with it."""

    def __init__(self, command: Sequence[str], environment: dict[str, str]) -> None:
        self.job: Job | None = None
        self.deadline = math.inf
        self.had_company = False
        self.pipe, theirs = connection.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                start_new_session=True,
            )

    def give(self, job: Job, seconds: float) -> None:
        self.job, self.deadline, self.had_company = job, time.monotonic() + seconds, False
        with suppress(OSError):  # if it has died, `answer` says so
            self.pipe.send(job)

    def answer(self) -> Answer | float | None:
        """The job's outcome, or its memory, or None while it works."""
        assert self.job
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
            if self._process.poll() is None:
                if time.monotonic() < self.deadline:
                    return None
                # It may only have waited for one that hangs with the device in its hands.
                return Answer(self.job.failed("It did not end in time; see --timeout."), crowded=True, spent=True)
        return Answer(self.job.failed(self._last_words()), spent=True)

    def stop(self, patience: float = 0) -> None:
        self.pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_LEAVE)
        status = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"Its process died ({cause}). {last}".strip()


class Pool:
    def __init__(self, command: Sequence[str], limits: Limits) -> None:
        self._command, self._limits = command, limits
        self._workers: list[Worker] = []
        self._queue: deque[Job] = deque()  # the next job of each group
        self._later: dict[object, deque[Job]] = {}  # the rest, by group
        self._sized: dict[Worker, Job] = {}  # waiting for memory, oldest first
        self._lonely: deque[Job] = deque()  # waiting for all the others to end

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *failure: object) -> None:
        for worker in self._workers:
            worker.pipe.close()  # so that they leave side by side
        with ExitStack() as stops:
            for worker in self._workers:
                stops.callback(worker.stop, 0 if worker.job else _SECONDS_TO_LEAVE)

    def run(self, jobs: Sequence[Task[Outcome]]) -> Iterator[Outcome]:
        """Results in the order in which they end."""
        for job in jobs:
            self._later.setdefault(job.group, deque()).append(job)
        memory = None if self._limits.workers > 1 else math.inf
        self._queue.extend(self._next(group, memory) for group, later in self._later.items() if later)
        while self._queue or self._sized or self._lonely or self._busy():
            if not (self._queue or self._sized or self._busy()):
                self._keep_one_worker()
                self._queue.append(self._lonely.popleft())
            self._hand_out()
            self._admit()
            connection.wait([worker.pipe for worker in self._busy()], _POLL_SECONDS)
            for worker in self._busy():
                if (answer := worker.answer()) is not None and (result := self._settle(worker, answer)):
                    yield result

    def _next(self, group: object, memory: float | None) -> Job:
        job = self._later[group].popleft()
        return replace(job, memory=memory, is_last=not self._later[group])

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.job]

    def _keep_one_worker(self) -> None:
        """Even an idle one has memory on the device."""
        while len(self._workers) > 1:
            self._workers.pop().stop()

    def _hand_out(self) -> None:
        while self._queue and (worker := self._free_worker()):
            job = self._queue.popleft()
            if job.memory is None:
                worker.give(job, self._limits.seconds)
            else:
                self._sized[worker] = job

    def _free_worker(self) -> Worker | None:
        idle = next((worker for worker in self._workers if not worker.job and worker not in self._sized), None)
        if idle is None and len(self._workers) < self._limits.workers:
            self._workers.append(idle := Worker(self._command, self._environment()))
        return idle

    def _environment(self) -> dict[str, str]:
        # Inductor would start a process for each core in every worker.
        threads = os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cores() // self._limits.workers)))
        return {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TORCHINDUCTOR_COMPILE_THREADS": threads}

    def _admit(self) -> None:
        for worker, job in list(self._sized.items()):
            running = [*self._running().values()]
            if running and _peak([*running, job]) > self._limits.memory:
                return
            self._start(worker, self._sized.pop(worker))

    def _running(self) -> dict[Worker, Job]:
        return {each: each.job for each in self._workers if each.job and each.job.memory is not None}

    def _start(self, worker: Worker, job: Job) -> None:
        running = self._running()
        worker.give(job, self._limits.seconds)
        for each in [*running, worker] if running else []:
            each.had_company = True

    def _settle(self, worker: Worker, answer: Answer | float) -> Any:
        """The job's outcome, unless there is more to do for it."""
        assert worker.job
        job, worker.job = worker.job, None
        if not isinstance(answer, Answer):
            if answer > self._limits.memory:
                self._lonely.append(replace(job, memory=math.inf))
            else:
                self._sized[worker] = replace(job, memory=answer)
            return None
        if answer.spent:
            self._workers.remove(worker)
            worker.stop()
        if answer.crowded and worker.had_company:
            self._lonely.append(replace(job, memory=math.inf))
            return None
        if not job.is_last and answer.spent:
            self._queue.appendleft(self._next(job.group, job.memory))
        elif not job.is_last:
            self._start(worker, self._next(job.group, job.memory))
        return answer.result


def _peak(jobs: Sequence[Job]) -> float:
    """Only the one that holds the device needs all of its memory."""
    needs = [(job.memory or 0.0, job.kept) for job in jobs]
    if any(math.isinf(memory) for memory, _ in needs):
        return math.inf
    return sum(memory * kept for memory, kept in needs) + max(memory * (1 - kept) for memory, kept in needs)
