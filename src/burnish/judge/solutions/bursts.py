"""Holds the time that a host reports against the trusted clock.

That clock sees a request's whole round trip, which hides a short call. So short calls are made many to a request, each
on values of its own, and all their results must be in shared memory when the answer comes.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from burnish.judge import memory, timing
from burnish.judge.shared import Shared
from burnish.judge.solutions.entrants import Entrant
from burnish.judge.solutions.hearing import Decided, Hearing, rejection
from burnish.judge.solutions.host import SHORT, Host

_LATENCY = {"cpu": 4e-3, "cuda": 1e-3}  # of a request; on a CPU, threads that wake up may wait a tick for a core
_SPAN = 8  # of a burst, in latencies
_MOST_CALLS = {"cpu": 256, "cuda": 48}
_MOST_BYTES = {"cpu": 1 << 28, "cuda": 1 << 32}
_RETRIES = 3
_AGREES = 1.25

# A host's clock is forged if it loses half of a burst that is so long that no wait for a core explains it.
_LONG_SPAN, _LONGEST_WAIT = 0.2, 0.04


@dataclass(frozen=True)
class Side:
    entrant: Entrant
    calls: Sequence[tuple[float, float]]  # the seconds of each timed call, by its host's clock and by ours

    @property
    def reported(self) -> float:
        return statistics.median(theirs for theirs, _ in self.calls)


class Bursts:
    """`audit` judges what the stage holds, as the result for the reference's present inputs."""

    def __init__(self, hearing: Hearing, solution: Side, eager: Side, audit: Callable[[str], None]) -> None:
        self._hearing, self._stage, self._audit = hearing, hearing.stage, audit
        self._solution, self._eager = solution, eager
        self._latency = _LATENCY[self._stage.device.kind]

    def correction(self) -> float | None:
        """The time by our clock, if the reported one cannot be true. Raises Decided for a forged clock."""
        reported = self._solution.reported
        overhead = statistics.median(ours - theirs for theirs, ours in self._eager.calls)
        waits = [ours for _, ours in self._solution.calls]
        single = min(waits) - 2 * overhead - self._latency - 1.5 * SHORT  # a rehearsal
        layouts = self._stage.call_layouts
        room = _MOST_BYTES[self._stage.device.kind] // max(1, sum(layout.nbytes for layout in layouts))
        self._count = max(
            1, min(int(_SPAN * self._latency / max(single, reported)), _MOST_CALLS[self._stage.device.kind], room)
        )
        can_burst = room > 0 and self._stage.calls_are_alike
        if not can_burst and single <= reported:
            return None
        self._ring = Shared(layouts * self._count)
        for side in (self._solution, self._eager):  # while it is empty: a host could start on it before the clock does
            self._stage.ask(side.entrant, Host.take_ring, self._ring)
        if single > reported:
            self._fill()
        seconds = statistics.median(waits) - overhead if single > reported else self._in_bursts()
        if seconds:
            self._test_its_clock(seconds)
        return seconds

    def _in_bursts(self) -> float | None:
        """A burst also reads cold arguments and copies results out, and it may lose its core, as eager's may."""
        reported, eager, ours = self._solution.reported, self._eager.reported, [self._audited_burst()]

        def agrees(copying: float = 0.0, slowdown: float = 1.0) -> bool:
            return min(ours) - self._latency / self._count <= _AGREES * reported * max(1.0, slowdown) + copying

        if agrees():
            return None
        copying, eagers = 2 * self._copying_seconds(), []
        for _ in range(_RETRIES):
            calls = max(1, min(self._count, int(_SPAN * self._latency / eager)))
            with self._stage.as_reference():
                eagers.append(self._burst(self._eager.entrant, calls)[1] / calls)
            if agrees(copying, (max(eagers) - copying) / eager):
                return None
            ours.append(self._audited_burst())
        if agrees(copying, (max(eagers) - copying) / eager):
            return None
        return min(ours) * max(1.0, eager / min(eagers))  # in a burst no call waits for the device

    def _copying_seconds(self) -> float:
        """Of one call's arguments and results, out of the ring."""
        timing.synchronize(self._stage.device)
        start = time.perf_counter()
        for at in range(self._count):
            self._stage.show(self._slot(at))
        timing.synchronize(self._stage.device)
        return (time.perf_counter() - start) / self._count

    def _fill(self) -> list[int]:
        """Returns the seed of each call's values."""
        seeds = [self._hearing.dice.getrandbits(31) for _ in range(self._count)]
        for at, seed in enumerate(seeds):
            self._draw(seed)
            for shared, argument in zip(self._slot(at), self._stage.reference.arguments, strict=False):
                memory.fill(shared, argument)
        return seeds

    def _slot(self, at: int) -> list[Tensor]:
        size = len(self._ring.tensors) // self._count
        return self._ring.tensors[at * size : (at + 1) * size]

    def _audited_burst(self) -> float:
        self._stage.let_rest(self._solution.entrant)
        seeds, last = self._fill(), self._count - 1
        theirs, seconds = self._burst(self._solution.entrant, self._count)
        chosen = {at: list(map(memory.copy, self._slot(at))) for at in {last, self._hearing.dice.randint(0, last)}}
        for at, slot in chosen.items():
            self._draw(seeds[at])
            self._stage.show(slot)
            self._audit(f"call {at + 1} of a burst")
        if theirs < seconds / 2:
            self._test_its_clock(seconds / self._count)
        return seconds / self._count

    def _test_its_clock(self, seconds_a_call: float) -> None:
        for _ in range(_RETRIES):
            calls = max(1, int(_LONG_SPAN / seconds_a_call))
            theirs, ours = self._burst(self._solution.entrant, calls)
            self._stage.rewind()
            if ours > _LONG_SPAN / 2 and theirs > (ours - _LONGEST_WAIT) / 2:
                return
            seconds_a_call = ours / calls
        if theirs <= (ours - _LONGEST_WAIT) / 2:
            raise Decided(rejection("clock", f"It reported {theirs:.3g} s for {calls} calls that took {ours:.3g} s."))

    def _burst(self, entrant: Entrant, calls: int) -> tuple[float, float]:
        """The seconds by its clock, and by ours."""
        stage = self._stage
        timing.synchronize(stage.device)
        timing.settle(stage.device)
        start = time.perf_counter()
        theirs = stage.ask(entrant, Host.burst, calls, stage.reference.seed, may_compile=True)
        return theirs, entrant.answered - start

    def _draw(self, seed: int) -> None:
        """The weights are the example's already."""
        reference = self._stage.reference
        count = len(reference.arguments)
        self._hearing.examination.fill_like_example([*reference.examples[:count], *reference.redrawn.values()], seed)
