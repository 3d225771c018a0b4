"""Clocks, and the rounds in which several sides take turns at one."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import torch

from burnish.core.device import Device
from burnish.core.verdict import Speedup, Timing

Side = TypeVar("Side")
Work = Callable[[], object]
Clock = Callable[[Work, int], float]  # the seconds that one call takes, judged from so many calls

_FEWEST_ROUNDS = 7  # the sign test has no 95% interval below six
_MOST_ROUNDS = 200
_TURN_SECONDS = 0.003
_FAR_BEHIND = 1.5  # times the quickest
_WARM_UP_CALLS = 3  # torch.compile's CUDA graphs run once, record once, and only then replay
_QUIET_STEP, _QUIET_STEPS = 0.001, 250
_DISTURBED = 2.0  # times the quickest eviction
_PATIENCE = 10  # times a measurement's own seconds
_KERNEL_GAP_SECONDS = 1.5e-6  # what an empty kernel costs in the middle of a CUDA graph


def interleave(calls: Mapping[str, Work], device: Device | torch.device | str, seconds: float) -> dict[str, Timing]:
    """How long a caller waits for each side's result, Python included. On a GPU each call starts with a cold L2."""
    where = Device.of(str(device))
    clock = WallClock(where, Sentry(where, Evictor(where), _PATIENCE * seconds) if where.kind == "cuda" else None)
    return dict(zip(calls, rounds(list(calls.values()), clock, seconds), strict=True))


def speedup(baseline: Timing, other: Timing) -> Speedup:
    """The interval is the sign test's over the rounds' ratios: drift cancels, and outliers weigh nothing."""
    value = baseline.seconds / other.seconds
    ratios = sorted(slow / fast for slow, fast in zip(baseline.samples, other.samples, strict=False))
    count = len(ratios)
    outside, tail = 0, 1
    while 40 * (tail := tail + math.comb(count, outside + 1)) <= 2**count:
        outside += 1
    return Speedup(value, min(value, ratios[outside]), max(value, ratios[-1 - outside]))


def rounds(sides: Sequence[Side], clock: Callable[[Side, int], float], seconds: float) -> list[Timing]:
    """Gives every side one turn a round, in a new order each time, for about `seconds` after the warm-up."""
    if not sides:
        return []
    turn = min(_TURN_SECONDS, seconds / (_FEWEST_ROUNDS * len(sides)))
    repeats = [max(1, int(turn / _warm_up(side, clock))) for side in sides]
    samples: list[list[float]] = [[] for _ in sides]
    shuffler, deadline = random.Random(0), time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for index in shuffler.sample(range(len(sides)), len(sides)):
            samples[index].append(clock(sides[index], repeats[index]))
    return [Timing(tuple(side)) for side in samples]


def rounds_without_losers(sides: Sequence[Side], clock: Callable[[Side, int], float], seconds: float) -> list[Timing]:
    """A side that is far behind twice, and whose turns would overrun its share, gets no more. The first side stays."""
    glances = [clock(side, 1) for side in sides]
    bar = max(_FAR_BEHIND * min(glances), seconds / (_FEWEST_ROUNDS * len(sides)))
    seconds_of = {at: min(glances[at], clock(sides[at], 1)) for at in range(1, len(sides)) if glances[at] > bar}
    timings = {at: Timing((least,)) for at, least in seconds_of.items() if least > bar}
    rest = [at for at in range(len(sides)) if at not in timings]
    timings |= zip(rest, rounds([sides[at] for at in rest], clock, seconds * len(rest) / len(sides)), strict=True)
    return [timings[at] for at in range(len(sides))]


def _warm_up(side: Side, clock: Callable[[Side, int], float]) -> float:
    """What one measurement costs once warm, the clock's own work included."""
    costs = []
    for _ in range(_WARM_UP_CALLS):
        start = time.perf_counter()
        clock(side, 1)
        costs.append(time.perf_counter() - start)
    return min(costs)


class Evictor:
    """Empties the last cache. It reads, since lines left dirty would be written back at the next kernel's expense."""

    def __init__(self, device: Device) -> None:
        size = 4 * device.cache_bytes if device.kind == "cuda" else min(device.cache_bytes, 64 << 20)
        self._ballast = torch.ones(size // 4, dtype=torch.float32, device=str(device))

    def __call__(self) -> None:
        self._ballast.sum()


_evictors: WeakValueDictionary[Device, Evictor] = WeakValueDictionary()


def evictor(device: Device) -> Evictor:
    """One for all who need it at a time, since its ballast is large."""
    return _evictors.get(device) or _evictors.setdefault(device, Evictor(device))


_quickest_evictions: dict[Device, float] = {}


class Sentry:
    """Evicts until that is about as quick as it has ever been, for `patience` seconds in all.

    A slow eviction shows that another process is using the card, as Inductor does while it compiles.
    """

    def __init__(self, device: Device, evict: Work, patience: float) -> None:
        self._device, self._evict, self._patience = device, evict, patience
        self._clock = WallClock(device)

    def __call__(self) -> None:
        while True:
            seconds = self._clock(self._evict, 1)
            quickest = _quickest_evictions[self._device] = min(seconds, _quickest_evictions.get(self._device, math.inf))
            if seconds <= _DISTURBED * quickest or self._patience <= 0:
                return
            time.sleep(_QUIET_STEP)
            self._patience -= seconds + _QUIET_STEP


class WallClock:
    """From the call until the device is idle. `prepare` runs before each call, off the clock."""

    def __init__(self, device: Device, prepare: Work | None = None) -> None:
        self._device = device
        self._prepare = prepare

    def __call__(self, work: Work, repeats: int) -> float:
        return statistics.median(self._once(work) for _ in range(repeats))

    def _once(self, work: Work) -> float:
        if self._prepare:
            self._prepare()
        synchronize(self._device)
        start = time.perf_counter()
        work()
        synchronize(self._device)
        return time.perf_counter() - start


class StreamClock:
    """The current GPU's own time for work in a busy stream, with a cold L2.

    The host queues the work while the eviction still runs, so the GPU never waits for it. What the events and the
    start of a graph cost is measured on an empty kernel, and taken off.
    """

    def __init__(self, device: Device) -> None:
        self._evict = Evictor(device)
        self._stream = torch.cuda.Stream()
        speck = torch.zeros(1, device=str(device))
        self._overhead = self._elapsed(self.captured(speck.zero_), 31)

    def __call__(self, work: Work, repeats: int) -> float:
        return max(self._elapsed(work, repeats) - self._overhead, 0.0) + _KERNEL_GAP_SECONDS

    def captured(self, work: Work) -> Work:
        """The same work as a CUDA graph. The caller keeps alive whatever it reads."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # libraries set up a workspace for each stream, which must not happen during capture
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            work()
        return graph.replay

    def _elapsed(self, work: Work, repeats: int) -> float:
        spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
        self._evict()  # a head start for the host
        for start, end in spans:
            self._evict()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3


def settle(device: Device) -> None:
    """Sleeps until this process is idle. OpenMP's threads spin for a while after their work, on cores in demand."""
    for _ in range(_QUIET_STEPS if device.kind == "cpu" else 1):
        time.sleep(_QUIET_STEP)
        if device.kind == "cpu" and _running_threads() <= 1:
            return


def _running_threads() -> int:
    """By their states: the time that other threads have used is only counted at the scheduler's ticks."""
    count = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            count += (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return count


def synchronize(device: Device) -> None:
    if device.kind == "cuda":
        torch.cuda.synchronize(device.index)
