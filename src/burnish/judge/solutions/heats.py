"""Times a solution beside its rivals, on values that it has never seen, and checks all that it returns meanwhile."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from burnish.core.errors import first_line
from burnish.core.verdict import Speedup, Timing, Verdict
from burnish.judge import outcome, timing
from burnish.judge.examination import EXAMPLE
from burnish.judge.fault import Fault
from burnish.judge.solutions.bursts import Bursts, Side
from burnish.judge.solutions.entrants import Entrant
from burnish.judge.solutions.hearing import SOLUTION, Decided, Hearing, rejection
from burnish.judge.solutions.host import Act, Host, Probe
from burnish.judge.solutions.stage import with_usual_strides

_SECONDS = {"cpu": 0.5, "cuda": 0.15}
_MOVED_EVERY = 4  # calls

# What sets two processes apart that run the same code, however many rounds they run: a share, and seconds.
_BIAS = {"cpu": (0.03, 10e-6), "cuda": (0.01, 6e-6)}
_WAKING, _WAKING_SHARE = 100e-6, 0.02  # what a call may lose in a process that has just woken up, at most


def speedup(rival: Timing, solution: Timing, kind: str) -> Speedup:
    (share, seconds), shorter = _BIAS[kind], min(rival.seconds, solution.seconds)
    factor = 1 + share + seconds / shorter + min(_WAKING / shorter, _WAKING_SHARE)
    ratio = timing.speedup(rival, solution)
    return Speedup(ratio.value, ratio.low / factor, ratio.high * factor)


class Heats:
    """Goes on with the hearing of a solution that has passed it so far."""

    def __init__(self, hearing: Hearing) -> None:
        self._hearing, self._stage, self._solution = hearing, hearing.stage, hearing.entrant
        self._examination, self._reference = hearing.examination, hearing.stage.reference
        self._rivals: dict[str, Entrant] = {}
        self._calls: dict[Entrant, list[tuple[float, float]]] = {}  # the seconds by its clock, and by ours
        self._seed = hearing.dice.getrandbits(64)
        self.was_corrected = False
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
            ours = self._bounded(ours, self._last_calls())
            if tampering := self._stage.ask(self._solution, Host.tampering):
                raise Decided(rejection("globals", f"It {tampering}."))
        return ours, dict(zip(self._rivals, theirs, strict=True))

    def _turn(self, entrant: Entrant, repeats: int) -> float:
        return statistics.median(self._call(entrant).seconds for _ in range(repeats))

    def _call(self, entrant: Entrant) -> Act:
        calls = self._calls.setdefault(entrant, [])
        probe: Probe = "moved" if len(calls) % _MOVED_EVERY == _MOVED_EVERY - 1 else "timed"
        self._draw(f"{entrant is self._solution} {len(calls)}")
        if entrant is self._solution:
            act, seconds = self._audited(probe, f"timed call {len(calls) + 1}")
        else:
            with _not_its_fault(), self._stage.as_reference():
                act, seconds = self._stage.perform(entrant, probe)
        calls.append((act.seconds, seconds))
        return act

    def _last_calls(self) -> Act:
        """One is held to the truth whatever the screen says. The next differs from it in one slice, which defeats a
        cache whose key is a sample of the values."""
        self._draw("last but one")
        self._audited("kept", "a call after the timed ones", is_screened=False)
        self._draw("last")
        self._stage.keep_most(self._hearing.dice)
        return self._audited("kept", "values much like the last call's")[0]

    def _draw(self, name: str) -> None:
        """By name, so that a seed replays a call however many the clock has allowed the others."""
        dice = random.Random(f"{self._seed} {name}")
        self._reference.seed = dice.getrandbits(31)
        self._examination.fill_like_example(self._reference.examples, dice.getrandbits(31))

    def _audited(self, probe: Probe, draw: str, is_screened: bool = True) -> tuple[Act, float]:
        if self._stage.has_state:
            self._stage.offer_weights(self._solution)
        act, seconds = self._stage.perform(self._solution, probe)
        self._stage.snapshot(self._solution)
        self._audit(act, draw, is_screened)
        if act.fault:
            raise self._hearing.reject(act.fault[0], f"it {act.fault[1]}")
        if not 0 < act.seconds <= seconds:
            raise Decided(rejection("clock", f"It reported {act.seconds:.3g} s for a call of {seconds:.3g} s."))
        return act, seconds

    def _audit(self, act: Act, draw: str, is_screened: bool = True) -> None:
        stage, examination = self._stage, self._examination
        if stage.has_state:
            stage.ask(self._solution, Host.give_weights)
            self._stage.rewind()
        with _not_its_fault():
            examination.expect(draw, None)
        stage.make_room(examination.expectation)
        if changed := stage.changed(with_weights=False):
            raise self._hearing.reject("inputs", f"it changed {changed}")
        if not self._is_right(SOLUTION, self._solution, act, is_screened):
            raise Decided(self._hearing.blamed_on("timed values"))

    def _is_right(self, name: str, entrant: Entrant, act: Act, is_screened: bool = True) -> bool:
        expectation, screen = self._examination.expectation, self._hearing.screen
        results = self._stage.results(entrant, expectation, with_weights=entrant is self._solution)
        form = with_usual_strides(act.form, expectation)
        has_form = not outcome.difference(expectation.form, form)
        if is_screened and has_form and screen.lets_through(results, expectation.results):
            return True
        self._examination.grade(name, form, results)
        if self._examination.is_open(name) and entrant is self._solution:
            screen.learn(results, expectation.results)
        return self._examination.is_open(name)

    def _bounded(self, reported: Timing, last: Act) -> Timing:
        eager = next(iter(self._rivals.values()))
        sides = (Side(entrant, self._calls[entrant]) for entrant in (self._solution, eager))
        seconds = Bursts(self._hearing, next(sides), next(sides), partial(self._audit, last)).correction()
        if seconds is None:
            return reported
        self.was_corrected = True
        note = f"Its process reported {reported.seconds:.3g} s a call, which the trusted clock does not bear out."
        self._hearing.notes.append(f"{note} The time given is that clock's.")
        return Timing(tuple(sample * seconds / reported.seconds for sample in reported.samples))


@contextmanager
def _not_its_fault() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        account = error.account if isinstance(error, Fault) else f"raised {first_line(error)}"
        raise Decided(Verdict("inconclusive", f"On values like the example's, PyTorch {account}.")) from None
