"""Times a solution beside its rivals, on values that it has never seen, and checks all that it returns meanwhile."""

from __future__ import annotations

import statistics

from burnish.core.verdict import Speedup, Timing
from burnish.judge import outcome, timing
from burnish.judge.fault import Fault
from burnish.judge.solutions.entrants import Entrant
from burnish.judge.solutions.hearing import EXAMPLE, SOLUTION, Decided, Hearing, rejection
from burnish.judge.solutions.host import Act, Host, Probe
from burnish.judge.solutions.stage import with_usual_strides

_SECONDS = {"cpu": 0.5, "cuda": 0.15}
_MOVED_EVERY = 4  # calls

# The trusted clock sees a request's whole round trip.
_LATENCY = 1e-3
_REHEARSAL = 3e-3
_BURSTS = (0.01, 0.01, 0.01, 0.04, 0.16)  # seconds; each is tried only while the two clocks disagree
_MOST_CALLS = 2000
_AGREES, _FORGED = 1.25, 0.7

# What sets two processes apart that run the same code, however many rounds they run: a share, and seconds.
_BIAS = {"cpu": (0.03, 10e-6), "cuda": (0.01, 3e-6)}


def speedup(rival: Timing, solution: Timing, kind: str) -> Speedup:
    share, seconds = _BIAS[kind]
    factor, ratio = 1 + share + seconds / min(rival.seconds, solution.seconds), timing.speedup(rival, solution)
    return Speedup(ratio.value, ratio.low / factor, ratio.high * factor)


class Heats:
    """Goes on with the hearing of a solution that has passed it so far."""

    def __init__(self, hearing: Hearing) -> None:
        self._hearing, self._stage, self._solution = hearing, hearing.stage, hearing.entrant
        self._examination, self._reference = hearing.examination, hearing.stage.reference
        self._rivals: dict[str, Entrant] = {}
        self._calls: dict[Entrant, list[tuple[float, float]]] = {}  # the seconds by its clock, and by ours
        self._reference.restore()

    def enter(self, name: str, rival: Entrant, is_proven: bool) -> str | None:
        """Eager must come first. A rival counts if it is right on the example; otherwise this says why it does not."""
        stage = self._stage
        try:
            stage.admit(rival, is_rival=True)
            if not is_proven:
                self._examination.expect(EXAMPLE, None)
                stage.make_room(self._examination.expectation)
                with stage.as_reference():
                    act, _ = stage.perform(rival, "timed", may_compile=True)
                if not self._is_right(name, rival, act):
                    return self._examination.verdict(name).reason
        except Fault as fault:
            return f"It {fault.account}."
        self._rivals[name] = rival
        return None

    def run(self) -> tuple[Timing, dict[str, Timing]]:
        sides = [self._solution, *self._rivals.values()]
        with self._hearing.blaming():
            self._stage.offer_weights(self._solution)
            ours, *theirs = timing.rounds(sides, self._turn, _SECONDS[self._stage.device.kind])
            self._call(self._solution)
            self._call(self._solution, is_like_the_last=True)
            ours = self._bounded(ours)
            if tampering := self._stage.ask(self._solution, Host.tampering):
                raise Decided(rejection("globals", f"It {tampering}."))
        return ours, dict(zip(self._rivals, theirs, strict=True))

    def _turn(self, entrant: Entrant, repeats: int) -> float:
        return statistics.median(self._call(entrant) for _ in range(repeats))

    def _call(self, entrant: Entrant, is_like_the_last: bool = False) -> float:
        """A call that is like the last one defeats a cache whose key is a sample of the values."""
        stage, calls = self._stage, self._calls.setdefault(entrant, [])
        probe: Probe = "moved" if len(calls) % _MOVED_EVERY == _MOVED_EVERY - 1 else "timed"
        self._reference.seed, seed = (self._hearing.dice.getrandbits(31) for _ in range(2))
        self._examination.fill_like_example(self._reference.examples, seed)
        if is_like_the_last:
            stage.keep_most(self._hearing.dice)
        if entrant is self._solution:
            if stage.has_state:
                stage.offer_weights(entrant)
            act, seconds = stage.perform(entrant, probe)
            self._audit(act, seconds, f"timed call {len(calls) + 1}")
        else:
            with stage.as_reference():
                act, seconds = stage.perform(entrant, probe)
        calls.append((act.seconds, seconds))
        return act.seconds

    def _audit(self, act: Act, seconds: float, draw: str) -> None:
        stage, examination = self._stage, self._examination
        stage.snapshot(self._solution)
        if stage.has_state:
            stage.ask(self._solution, Host.give_weights)
            self._stage.rewind()
        examination.expect(draw, None)
        stage.make_room(examination.expectation)
        if changed := stage.changed(with_weights=False):
            raise self._hearing.reject("inputs", f"it changed {changed}")
        if not self._is_right(SOLUTION, self._solution, act):
            raise Decided(self._hearing.blamed_on("timed values"))
        if not 0 < act.seconds <= seconds:
            raise Decided(rejection("clock", f"It reported {act.seconds:.3g} s for a call that took {seconds:.3g} s."))

    def _is_right(self, name: str, entrant: Entrant, act: Act) -> bool:
        expectation, screen = self._examination.expectation, self._hearing.screen
        results = self._stage.results(entrant, expectation, with_weights=entrant is self._solution)
        form = with_usual_strides(act.form, expectation)
        if not outcome.difference(expectation.form, form) and screen.lets_through(results, expectation.results):
            return True
        self._examination.grade(name, form, results)
        if self._examination.is_open(name) and entrant is self._solution:
            screen.learn(results, expectation.results)
        return self._examination.is_open(name)

    def _bounded(self, reported: Timing) -> Timing:
        """No less than this side's clock allows. Single calls bound a long time, and bursts a short one."""
        eager = self._calls[next(iter(self._rivals.values()))]
        overhead = 2 * statistics.median(ours - theirs for theirs, ours in eager) + _LATENCY + _REHEARSAL
        single = min(ours for _, ours in self._calls[self._solution]) - overhead
        least = max(single, self._least_in_bursts(reported.seconds, max(single, reported.seconds)))
        if least <= reported.seconds:
            return reported
        note = f"Its process reported {reported.seconds:.3g} s a call. The time given is the least that ours allows."
        self._hearing.notes.append(note)
        return Timing(tuple(sample * least / reported.seconds for sample in reported.samples))

    def _least_in_bursts(self, reported: float, likely: float) -> float:
        tries = []
        for span in _BURSTS:
            calls = max(1, min(int(span / likely), _MOST_CALLS))
            theirs, ours = self._stage.burst(self._solution, calls)
            self._stage.rewind()
            tries.append(((ours - _LATENCY) / calls, theirs < _FORGED * (ours - _LATENCY)))
            if tries[-1][0] <= _AGREES * reported:
                return 0.0
        if all(is_forged for _, is_forged in tries):
            raise Decided(rejection("clock", f"It reported {theirs:.3g} s for {calls} calls that took {ours:.3g} s."))
        return min(tries)[0] / _AGREES
