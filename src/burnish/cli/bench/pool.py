"""Long-lived worker processes that share devices.

A job stays on one device from start to end. While one problem holds a device, the others there trace and compile. A
problem is admitted when its estimated memory fits beside those that are running, in the order of asking, so that a
large one cannot starve. Those that need a whole device come last, with one worker left on it. The jobs of one group go
to one worker, one after another, so that what it compiled for the first serves the rest.
"""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import connection
from typing import Any

from burnish.cli.bench.job import Answer, Outcome, Task
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.search.places import Local, Place, stop_all

_POLL_SECONDS = 0.5

Job = Task[Any]


@dataclass(frozen=True)
class Limits:
    workers: int  # on each device
    memory: float  # bytes for all of a device's running problems together
    seconds: float  # for one job


class Worker:
    def __init__(self, place: Place, command: Sequence[str], environment: dict[str, str]) -> None:
        self.place, self.process = place, place.start(command, environment)
        self.job: Job | None = None
        self.deadline = math.inf
        self.had_company = False

    def give(self, job: Job, seconds: float) -> None:
        self.job, self.deadline, self.had_company = job, time.monotonic() + seconds, False
        with suppress(OSError):  # if it has died, `answer` says so
            self.process.pipe.send(job.at(self.place))

    def answer(self) -> Answer | float | None:
        """The job's outcome, or its memory, or None while it works."""
        assert self.job
        with suppress(EOFError, OSError):
            if self.process.pipe.poll():
                return self.process.pipe.recv()
            if self.process.is_alive:
                if time.monotonic() < self.deadline:
                    return None
                # It may only have waited for one that hangs with the device in its hands.
                return Answer(self.job.failed("It did not end in time; see --timeout."), crowded=True, spent=True)
        death = self.process.death()
        return Answer(self.job.failed(death.account), spent=True, is_lost=death.is_loss)


class Pool:
    def __init__(self, command: Sequence[str], limits: Limits, places: Sequence[Place] | None = None) -> None:
        self._command, self._limits = command, limits
        self._places = [Local(Device.of("cpu"))] if places is None else places
        self._workers: list[Worker] = []
        self._queue: deque[Job] = deque()  # the next job of each group
        self._later: dict[object, deque[Job]] = {}  # the rest, by group
        self._sized: dict[Worker, Job] = {}  # waiting for memory, oldest first
        self._lonely: deque[Job] = deque()  # waiting for a device on which all the others have ended

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *failure: object) -> None:
        stop_all({worker.process: bool(worker.job) for worker in self._workers})

    def run(self, jobs: Sequence[Task[Outcome]]) -> Iterator[Outcome]:
        """Results in the order in which they end."""
        for job in jobs:
            self._later.setdefault(job.group, deque()).append(job)
        memory = None if self._limits.workers > 1 else math.inf
        self._queue.extend(self._next(group, memory) for group, later in self._later.items() if later)
        while self._queue or self._sized or self._lonely or self._busy():
            self._hand_out()
            for place in self._places:
                self._admit(place)
            connection.wait([worker.process.pipe for worker in self._busy()], _POLL_SECONDS)
            for worker in self._busy():
                if (answer := worker.answer()) is not None and (result := self._settle(worker, answer)):
                    yield result

    def _next(self, group: object, memory: float | None) -> Job:
        job = self._later[group].popleft()
        return replace(job, memory=memory, is_last=not self._later[group])

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.job]

    def _on(self, place: Place) -> list[Worker]:
        return [worker for worker in self._workers if worker.place is place]

    def _engaged(self, place: Place) -> list[Job]:
        return [job for worker in self._on(place) if (job := worker.job or self._sized.get(worker))]

    def _live_places(self) -> list[Place]:
        """What waited on a lost one goes back in line. What ran there does so when its worker is heard of."""
        for worker in [worker for worker in self._workers if worker.place.is_lost and not worker.job]:
            self._queue.extendleft([self._sized.pop(worker)] if worker in self._sized else [])
            self._dismiss(worker)
        live = [place for place in self._places if not place.is_lost]
        if not (live or self._busy()):
            raise BurnishError("Every node was lost. The results so far are saved, and the same command goes on.")
        return live

    def _dismiss(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.process.stop()

    def _hand_out(self) -> None:
        """Each job goes to the device with the fewest."""
        places = self._live_places()
        while self._queue and (roomy := [place for place in places if self._has_room(place)]):
            self._assign(self._queue.popleft(), min(roomy, key=lambda place: len(self._engaged(place))))
        for place in places:
            if self._lonely and not self._engaged(place):
                for worker in self._on(place)[1:]:  # even an idle one has memory on the device
                    self._dismiss(worker)
                self._assign(self._lonely.popleft(), place)

    def _has_room(self, place: Place) -> bool:
        jobs = self._engaged(place)
        return len(jobs) < self._limits.workers and all(job.memory != math.inf for job in jobs)

    def _assign(self, job: Job, place: Place) -> None:
        worker = next((each for each in self._on(place) if not each.job and each not in self._sized), None)
        if worker is None:
            self._workers.append(worker := Worker(place, self._command, self._environment(place)))
        if job.memory is None:
            worker.give(job, self._limits.seconds)
        else:
            self._sized[worker] = job

    def _environment(self, place: Place) -> dict[str, str]:
        # Inductor would start a process for each core in every worker.
        threads = os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, place.cores // self._limits.workers)))
        return {"TORCHINDUCTOR_COMPILE_THREADS": threads}

    def _admit(self, place: Place) -> None:
        for worker in [worker for worker in self._sized if worker.place is place]:
            running = [*self._running(place).values()]
            if running and _peak([*running, self._sized[worker]]) > self._limits.memory:
                return
            self._start(worker, self._sized.pop(worker))

    def _running(self, place: Place) -> dict[Worker, Job]:
        return {each: each.job for each in self._on(place) if each.job and each.job.memory is not None}

    def _start(self, worker: Worker, job: Job) -> None:
        running = self._running(worker.place)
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
            self._dismiss(worker)
        if answer.is_lost and not job.was_lost:
            line = self._lonely if job.memory == math.inf and self._limits.workers > 1 else self._queue
            line.appendleft(replace(job, was_lost=True))
            return None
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
