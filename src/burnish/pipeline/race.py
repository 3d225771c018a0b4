"""The last check against the user's own model, and the race against best PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType
from typing import Any

import torch

from burnish.capture import Interceptor, Scope, State, autocast, compiled
from burnish.capture.internals import measuring_inside
from burnish.core.errors import first_line
from burnish.core.precision import Precision
from burnish.core.report import Contender
from burnish.core.verdict import Speedup, Timing, Verdict
from burnish.engines import baseline_engine, baseline_model
from burnish.judge import check_callables, hold, interleave, released, speedup
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.runtime.misses import Misses
from burnish.runtime.optimized import Engine, Guarded
from burnish.runtime.recipe import Baseline, Recipe

BURNISH, EAGER = "burnish", "eager"
# Where agents' solutions are in the plan, the compiler's own plan races too. Whichever is kept is called BURNISH.
UNAIDED, AIDED = "burnish without solutions", "burnish with solutions"
UNREWRITTEN = "burnish without rewrites"  # for benchmarks; it cannot win
_WARM_UP_CALLS = 3  # Inductor's CUDA graphs run once, record once, and only then replay
_RACE_SECONDS = {"cpu": 1.0, "cuda": 0.3}


@dataclass
class Entrant:
    """What is raced, and what the user gets if it wins."""

    call: Callable[..., Any]
    recipe: Recipe
    engine: Engine | None
    misses: Misses = field(default_factory=lambda: Misses("count"))
    is_bare: bool = False
    verdict: Verdict | None = None
    timing: Timing | None = None

    @property
    def seconds(self) -> float | None:
        return self.timing.seconds if self.timing else None

    @property
    def counts(self) -> bool:
        return self.verdict is None or self.verdict.passed

    @property
    def autocasts(self) -> bool:
        return bool(self.recipe.baseline and self.recipe.baseline.autocast)

    @property
    def is_worth_timing(self) -> bool:
        """A baseline that is too coarse, or wrong only on a fresh draw, cannot win, but its time is of interest."""
        is_nearly_right = self.autocasts or (self.verdict and self.verdict.seed is not None)
        return self.counts or bool(self.recipe.baseline and is_nearly_right)


def baselines(example: Example, options: Options) -> list[Baseline]:
    modes: list[Any] = ["default"] + ["reduce-overhead"] * (example.device.kind == "cuda")
    modes += ["max-autotune"] * options.max_autotune
    can_freeze = options.frozen and bool(State(example.model).tensors)
    found = [Baseline(mode, freezing) for freezing in (False, True)[: 1 + can_freeze] for mode in modes]
    dtypes = {node.spec.dtype for node in example.results.walk() if node.spec}
    if options.precision == "bf16" and not dtypes & {torch.bfloat16, torch.float16}:
        found += [replace(baseline, autocast=True) for baseline in (Baseline("eager"), *found)]
    return found


class Race:
    """`recipe` is that of eager PyTorch, which has always entered."""

    def __init__(self, example: Example, options: Options, recipe: Recipe) -> None:
        self.entrants = {EAGER: Entrant(example.model, recipe, None)}
        self.notes: list[str] = []
        self.is_aided = False  # whether the plan with solutions was kept
        self._example, self._options, self._recipe = example, options, recipe
        if recipe.granted.tf32_matmul:  # if eager wins, the user must get it with the flags that it raced under
            self.enter_baseline(Baseline("eager"))

    def enter(self, name: str, recipe: Recipe, engine: Engine) -> None:
        guarded = Guarded(self._example.model, recipe, engine, "count")
        self._warm_up(name, Entrant(guarded, recipe, engine, guarded.misses), calls=1)

    def enter_baseline(self, baseline: Baseline) -> None:
        model, recipe = self._example.model, replace(self._recipe, baseline=baseline)
        # Most of Inductor's autotuning waits for the first run, but max-autotune measures while it compiles.
        scope = {} if baseline.mode == "max-autotune" else {"compiling": partial(released, self._example.device)}
        engine = baseline_engine(model, recipe, **scope)
        guarded = Guarded(model, recipe, engine, "count")
        entrant = Entrant(guarded, recipe, engine, guarded.misses)
        if self._options.bare_baselines:
            call = baseline_model(model, recipe)
            if baseline.mode != EAGER:
                bare = compiled(call, baseline.mode, baseline.freezing, bare=True, **scope)
                call = partial(_call, bare, entrant.misses.record)
            entrant = replace(entrant, call=call, is_bare=True)
        shares_card = baseline.mode == "max-autotune" and entrant.is_bare
        self._warm_up(baseline.name, entrant, _WARM_UP_CALLS, self._autotuning if shares_card else nullcontext)

    def check(self) -> None:
        example = self._example
        others = {name: entrant for name, entrant in self.entrants.items() if name != EAGER}
        if not others:
            return
        # Autocast also stores bfloat16, which Burnish may not. In a benchmark that must not cost PyTorch its place.
        excused = {name: entrant for name, entrant in others.items() if entrant.is_bare and entrant.autocasts}
        verdicts = self._verdicts(example.reference, {name: others[name] for name in others if name not in excused})
        under_autocast = MethodType(partial(_autocast_call, example.device.kind), example.reference)
        for name, verdict in (verdicts | self._verdicts(under_autocast, excused)).items():
            self.entrants[name].verdict = verdict
            if not verdict.passed:
                outcome = "failed" if verdict.status == "rejected" else "could not be judged in"
                self.notes.append(f"{_subject(name)} {outcome} the last check, and is not used: {verdict.reason}")
        eager_error = next((one.reference_error for one in verdicts.values() if one.reference_error is not None), None)
        self.entrants[EAGER].verdict = Verdict("passed", error=eager_error, reference_error=eager_error)
        example.restore()
        example.free_memory()

    def run(self) -> None:
        example = self._example
        running = {name: entrant for name, entrant in self.entrants.items() if entrant.is_worth_timing}
        calls = {name: partial(example.call, entrant.call) for name, entrant in running.items()}
        seconds = _RACE_SECONDS[example.device.kind] * (1 if self._options.races else 0.05)
        for entrant in running.values():
            entrant.misses.counts.clear()  # fresh draws may have taken branches that the example does not
        for name, timing in interleave(calls, example.device, seconds).items():
            if reason := next(iter(running[name].misses.counts), None):
                self.notes.append(f"{_subject(name)} is not used: on the example itself, {reason}.")
            else:
                running[name].timing = timing
        if self.entrants.keys() & {AIDED, UNAIDED}:
            self._keep_the_better_plan()

    @property
    def best_pytorch(self) -> str:
        theirs = {name: each for name, each in self.entrants.items() if each.counts and not name.startswith(BURNISH)}
        timed = {name: each.seconds for name, each in theirs.items() if each.seconds}
        return min(timed, key=timed.__getitem__)

    @property
    def speedup(self) -> Speedup | None:
        ours, theirs = self.entrants.get(BURNISH), self.entrants[self.best_pytorch]
        return speedup(theirs.timing, ours.timing) if ours and ours.timing and theirs.timing else None

    @property
    def winner(self) -> str:
        ratio = self.speedup
        return BURNISH if ratio and (self._options.force or ratio.value > 1) else self.best_pytorch

    @property
    def explanation(self) -> str:
        """Empty when Burnish has won."""
        if self.winner == BURNISH:
            return ""
        cause = "PyTorch is faster than Burnish's plan here, so you" if self.speedup else "You"
        return f"{cause} get {'eager PyTorch' if self.winner == EAGER else self.winner}."

    @property
    def contenders(self) -> tuple[Contender, ...]:
        names = sorted(self.entrants, key=lambda name: (name.startswith(BURNISH), name == BURNISH))
        return tuple(Contender(name, self.entrants[name].seconds, self.entrants[name].verdict) for name in names)

    def _verdicts(self, reference: Callable[..., Any], entrants: Mapping[str, Entrant]) -> dict[str, Verdict]:
        if not entrants:
            return {}
        example = self._example
        calls = {name: example.repeatable(entrant.call) for name, entrant in entrants.items()}
        bare = [name for name, entrant in entrants.items() if entrant.is_bare]
        precision = Precision.permitted(self._options.precision, example.device.kind)
        example.restore()
        try:
            return check_callables(
                reference, calls, example.args, example.kwargs, own_inputs_only=bare, precision=precision
            )
        except Exception as error:  # the model is known to run, but not every one does under the judge's eye
            return dict.fromkeys(calls, Verdict("inconclusive", f"it stopped with {first_line(error)}."))

    def _keep_the_better_plan(self) -> None:
        aided, unaided = (self.entrants[name].seconds if name in self.entrants else None for name in (AIDED, UNAIDED))
        self.is_aided = bool(aided and (self._options.force or not unaided or aided <= unaided))
        if kept := self.entrants.pop(AIDED if self.is_aided else UNAIDED, None):
            self.entrants[BURNISH] = kept
        if aided and not self.is_aided:
            self.notes.append("The agents' solutions are not used: the whole model is faster without them.")

    @contextmanager
    def _autotuning(self) -> Iterator[None]:
        """Most of it is compiling, for which the other problems of a benchmark should not wait."""
        device = self._example.device
        with released(device), measuring_inside(partial(hold, device), partial(released, device)):
            yield

    def _warm_up(self, name: str, entrant: Entrant, calls: int, first: Scope = nullcontext) -> None:
        """Whatever goes wrong here costs only this entrant: the model itself is known to run."""
        self._example.restore()
        try:
            with first():
                self._example.call(entrant.call)
            for _ in range(calls - 1 + self._example.is_stateful):
                self._example.call(entrant.call)
            fault = next(iter(entrant.misses.counts), None)
        except Exception as error:
            fault = f"it fails with {first_line(error)}"
        if fault:
            self.notes.append(f"{_subject(name)} is not used: on the example itself, {fault}.")
        else:
            self.entrants[name] = entrant
        self._example.free_memory()


def _call(interceptor: Interceptor, miss: Callable[[str], None], /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(args, kwargs, miss)


def _autocast_call(device_type: str, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return autocast(model, device_type)(*args, **kwargs)


def _subject(name: str) -> str:
    plans = {BURNISH: "Burnish's plan", AIDED: "The plan with solutions", UNAIDED: "The compiler's own plan"}
    return (plans | {UNREWRITTEN: "The plan without rewrites"}).get(name, name)
