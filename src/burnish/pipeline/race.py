"""The last check against the user's own model, and the race against best PyTorch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

from burnish.capture import Interceptor, Scope, autocast, compiled
from burnish.core.errors import BurnishError, first_line
from burnish.core.precision import Precision
from burnish.core.report import BatchReport, Contender
from burnish.core.sizes import volume
from burnish.core.verdict import Speedup, Timing, Verdict
from burnish.engines import baseline_engine, baseline_model
from burnish.judge import TOO_LITTLE_MEMORY, check_callables, in_company, interleave, released, speedup
from burnish.pipeline import peaks
from burnish.pipeline.entrants import Entrant, Fault, autotuning
from burnish.pipeline.entrants import baselines as baselines
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.measure import Pace
from burnish.pipeline.options import Options
from burnish.pipeline.unpadding import Unpadding
from burnish.runtime.graphs import held_bytes
from burnish.runtime.optimized import Engine, Guarded
from burnish.runtime.recipe import Baseline, Recipe
from burnish.runtime.skipping import SkippingEngine

BURNISH, EAGER = "burnish", "eager"
# Where agents' solutions are in the plan, the compiler's own plan races too. Whichever is kept is called BURNISH.
UNAIDED, AIDED = "burnish without solutions", "burnish with solutions"
UNREWRITTEN = "burnish without rewrites"  # for benchmarks; it cannot win
_WARM_UP_CALLS = 3  # Inductor's CUDA graphs run once, record once, and only then replay
_DRAWN_BATCHES = 2
_RACE_SECONDS = {"cpu": 1.0, "cuda": 0.3}


class Race:
    """`recipe` is that of eager PyTorch, which has always entered.

    Where sizes vary, all are checked on the example and on the `checked` batches, and timed on the `sampled` ones or
    else on those.
    """

    def __init__(
        self,
        example: Example,
        options: Options,
        recipe: Recipe,
        checked: Sequence[Batch] = (),
        sampled: Sequence[Batch] = (),
        unpadding: Unpadding | None = None,
    ) -> None:
        self.entrants = {EAGER: Entrant(example.model, recipe, None)}
        self.faults: dict[str, Fault] = {}  # of those that are not used
        self.is_aided = False  # whether the plan with solutions was kept
        self._example, self._options, self._recipe = example, options, recipe
        self._unpadding, self._checked = unpadding, checked
        self._own = Batch(example.args, example.kwargs)
        self._batches, self._timed = (
            [self._own, *checked, *sampled, *example.other_calls],
            list(sampled or checked or [self._own]),
        )
        self._mean = statistics.fmean if sampled else statistics.geometric_mean
        self._notes: list[str] = []
        # Fresh draws cost the float64 model a run each, so they are for the example and the smallest of the others.
        self._drawn = [self._own, *sorted(checked, key=lambda batch: volume(batch.sizes))[:_DRAWN_BATCHES]]
        if recipe.granted.tf32_matmul:  # if eager wins, the user must get it with the flags that it raced under
            self._enter_baseline(example.model, Baseline("eager"))

    def enter(self, name: str, recipe: Recipe, engine: Engine, batches: Sequence[Batch] = ()) -> None:
        """It takes the place of any other of that name."""
        guarded = Guarded(self._example.model, recipe, engine, "count")
        entrant = Entrant(guarded, recipe, engine, guarded.misses)
        self._warm_up(name, entrant, batches or self._batches, calls=1 + _records_later(recipe))

    def withdraw(self, name: str, entrant: Entrant | None, fault: Fault) -> None:
        """Puts back one that has failed, for the report."""
        self.faults[name] = fault
        self.entrants.pop(name, None)
        self.entrants |= {name: entrant} if entrant else {}

    def enter_baseline(self, baseline: Baseline) -> None:
        """PyTorch would unpack low-bit weights at every call, so the rival of those is the model at full size."""
        full_size = self._options.full_size
        self._enter_baseline(self._example.model if full_size is None else full_size, baseline)

    def _enter_baseline(self, model: Callable[..., Any], baseline: Baseline) -> None:
        recipe, is_full_size = replace(self._recipe, baseline=baseline), model is not self._example.model
        # Most of Inductor's autotuning waits for the first run, but max-autotune measures while it compiles.
        compiling: Scope = nullcontext if baseline.mode == "max-autotune" else partial(released, self._example.device)
        engine = baseline_engine(model, recipe, compiling)
        guarded = Guarded(model, recipe, engine, "count")
        entrant = Entrant(guarded, recipe, engine, guarded.misses, is_full_size=is_full_size)
        if self._options.bare_baselines and not self._unpadding:
            call = baseline_model(model, recipe)
            if baseline.mode != EAGER:
                bare = compiled(call, baseline.mode, baseline.freezing, True, compiling, recipe.contract.specs)
                call = partial(_call, bare, entrant.misses.record)
            entrant = replace(entrant, call=call, is_bare=True)
        shares_card = baseline.mode == "max-autotune" and entrant.is_bare
        # Inductor chooses its kernels for the sizes that it meets first, so those must not be the extremes.
        middle = sorted(self._timed, key=lambda batch: volume(batch.sizes))[len(self._timed) * 2 // 3]
        batches = list(dict.fromkeys([middle, *self._batches]))
        first: Scope = partial(autotuning, self._example.device) if shares_card else nullcontext
        self._warm_up(baseline.name + " at full size" * is_full_size, entrant, batches, _WARM_UP_CALLS, first)

    def check(self, names: Collection[str] = (), batches: Sequence[Batch] = ()) -> None:
        """By default of all entrants, on all batches."""
        example = self._example
        standing = {name: each for name, each in self.entrants.items() if name != EAGER and name in (names or [name])}
        standing = {name: each for name, each in standing.items() if not each.is_full_size}
        reference = self._unpadding.reference if self._unpadding else example.reference
        under_autocast = MethodType(partial(_autocast_call, example.device.kind), reference)
        for batch in batches or self._batches:
            # Autocast also stores bfloat16, which Burnish may not. In a benchmark that must not cost PyTorch its place.
            excused = {name: entrant for name, entrant in standing.items() if entrant.is_bare and entrant.autocasts}
            others = {name: entrant for name, entrant in standing.items() if name not in excused}
            verdicts = self._verdicts(reference, others, batch) | self._verdicts(under_autocast, excused, batch)
            for name, verdict in verdicts.items():
                self._hear(name, verdict, batch)
            standing = {name: entrant for name, entrant in standing.items() if entrant.counts}
        verdicts = {name: entrant.verdict for name, entrant in self.entrants.items() if entrant.verdict}
        if verdicts:
            error = next((one.reference_error for one in verdicts.values() if one.reference_error is not None), None)
            self.entrants[EAGER].verdict = Verdict("passed", error=error, reference_error=error)
        example.restore()
        example.free_memory()

    def run(self) -> None:
        example, device = self._example, self._example.device
        running = {name: entrant for name, entrant in self.entrants.items() if entrant.is_worth_timing}
        seconds = _RACE_SECONDS[device.kind] * (1 if self._options.races else 0.05) / math.sqrt(len(self._timed))
        for entrant in running.values():
            entrant.misses.counts.clear()  # fresh draws may have taken branches that the example does not
        heats = [
            interleave(
                {name: partial(example.call, each.call, batch) for name, each in running.items()}, device, seconds
            )
            for batch in self._timed
        ]
        for name, entrant in running.items():
            if reason := next(iter(entrant.misses.counts), None):
                where = "in the race" if self._own not in self._timed else "on the example itself"
                self.faults[name] = Fault(f"is not used: {where}, {reason}.")
                continue
            entrant.heats = [heat[name] for heat in heats]
            rounds = zip(*(timing.samples for timing in entrant.heats), strict=False)
            entrant.timing = Timing(tuple(map(self._mean, rounds))) if len(heats) > 1 else entrant.heats[0]
            entrant.peak_bytes = self.peak(name)
            entrant.packed_bytes = min(entrant.peak_bytes or 0, peaks.packed_bytes(entrant.recipe))
        if self.entrants.keys() & {AIDED, UNAIDED}:
            self._keep_the_better_plan()
        if self.winner == BURNISH:
            self._notes += filter(None, [peaks.excess(self.entrants[BURNISH], self.entrants[EAGER])])

    def require_winner(self) -> None:
        if not self._fits(self.winner):
            eligible = (each for each in self.entrants.values() if each.counts and not each.is_full_size)
            least = min(each.peak_bytes for each in eligible if each.peak_bytes)
            limit = f"The memory limit is {peaks.shown(self._options.most_bytes or 0)}"
            unit, other = ("step", ", or checkpoint the model's layers") if self._options.train else ("call", "")
            account = (
                f"{limit}, and the leanest {unit} holds {peaks.shown(least)}. Raise it, or use a smaller batch{other}."
            )
            raise BurnishError(" ".join([account, *self.notes]))

    @property
    def is_lost_to_more_memory(self) -> bool:
        """Whether Burnish's plan is right, but slower than a baseline that holds more than eager or has CUDA graphs.

        Inductor's modes share a pool, so that shows in only one of their peaks.
        """
        winner, eagers = self.entrants[self.winner], self.entrants[EAGER].peak_bytes or math.inf
        has_graphs = bool(winner.recipe.baseline and winner.recipe.baseline.mode not in (EAGER, "default"))
        is_slower = self.winner != BURNISH and self.speedup is not None
        return is_slower and (has_graphs or (winner.peak_bytes or 0) > eagers)

    def _fits(self, name: str) -> bool:
        return (self.entrants[name].peak_bytes or 0) <= (self._options.most_bytes or math.inf)

    @property
    def notes(self) -> list[str]:
        return [*(f"{_subject(name)} {fault.predicate}" for name, fault in self.faults.items()), *self._notes]

    @property
    def batches(self) -> tuple[BatchReport, ...]:
        timed = {name: entrant.heats for name, entrant in self.entrants.items() if entrant.heats}
        return tuple(
            BatchReport(batch.label, {name: heats[number].seconds for name, heats in timed.items()})
            for number, batch in enumerate(self._timed)
            if batch.label
        )

    @property
    def best_pytorch(self) -> str:
        theirs = {name: each for name, each in self.entrants.items() if each.counts and not name.startswith(BURNISH)}
        timed = {name: each.seconds for name, each in theirs.items() if each.seconds}
        return min(timed, key=lambda name: (not theirs[name].is_full_size, not self._fits(name), timed[name]))

    @property
    def speedup(self) -> Speedup | None:
        return self._speedup_over(self.best_pytorch)

    def _speedup_over(self, name: str) -> Speedup | None:
        ours, theirs = None if name == BURNISH else self.entrants.get(BURNISH), self.entrants[name]
        return speedup(theirs.timing, ours.timing) if ours and ours.timing and theirs.timing else None

    @property
    def winner(self) -> str:
        ratio = self.speedup
        if self._options.full_size is not None:  # the user has asked for the smaller model
            return BURNISH if ratio else EAGER
        best = self.best_pytorch
        if ratio and self._fits(BURNISH) and (self._options.force or ratio.value > 1 or not self._fits(best)):
            return BURNISH
        return best

    @property
    def explanation(self) -> str:
        """Empty when Burnish has won."""
        if self.winner == BURNISH and not self._fits(self.best_pytorch):
            return "Only Burnish's plan keeps to the memory limit."
        if self.winner == BURNISH:
            is_slower = self.entrants[self.best_pytorch].is_full_size and self.speedup and self.speedup.value < 1
            return "Here low-bit weights only save memory: PyTorch is faster at full size." if is_slower else ""
        cause = "PyTorch is faster than Burnish's plan here, so you" if self.speedup else "You"
        if self.speedup and not self._fits(BURNISH):
            cause = "Burnish's plan is over the memory limit, so you"
        return f"{cause} get {'eager PyTorch' if self.winner == EAGER else self.winner}."

    @property
    def contenders(self) -> tuple[Contender, ...]:
        names = sorted(self.entrants, key=lambda name: (name.startswith(BURNISH), name == BURNISH))
        entrants = [(name, self.entrants[name]) for name in names]
        return tuple(
            Contender(name, each.seconds, each.verdict, each.peak_bytes, each.packed_bytes, self._speedup_over(name))
            for name, each in entrants
        )

    def _hear(self, name: str, verdict: Verdict, batch: Batch) -> None:
        """The errors that are reported are those on the example."""
        entrant = self.entrants[name]
        if verdict.passed:
            entrant.verdict = entrant.verdict or verdict
            return
        reason = f"At {batch.label}: {verdict.reason}" if batch.label else verdict.reason
        entrant.verdict = replace(verdict, reason=reason)
        is_wrong = verdict.status == "rejected"
        predicate = f"{'failed' if is_wrong else 'could not be judged in'} the last check, and is not used: {reason}"
        self.faults[name] = Fault(predicate, reason * is_wrong, batch)

    def _verdicts(
        self, reference: Callable[..., Any], entrants: Mapping[str, Entrant], batch: Batch
    ) -> dict[str, Verdict]:
        if not entrants:
            return {}
        example = self._example
        calls = {name: example.examined(example.repeatable(each.call), batch) for name, each in entrants.items()}
        bare = [name for name, entrant in entrants.items() if entrant.is_bare]  # only their values must be right
        undrawn = bare if batch in self._drawn else list(entrants)
        precision = Precision.permitted(self._options.precision, example.device.kind)

        def check() -> dict[str, Verdict]:
            example.restore()
            return check_callables(
                example.examined(reference, batch),
                calls,
                batch.args,
                batch.kwargs,
                own_inputs_only=undrawn,
                any_layout=bare,
                precision=precision,
                own_floats=self._options.own_floats,
            )

        try:
            return in_company(example.device, peaks.of_check(example, batch), check, _lacked_memory)
        except Exception as error:  # the model is known to run, but not every one does under the judge's eye
            return dict.fromkeys(calls, Verdict("inconclusive", f"it stopped with {first_line(error)}."))

    def _keep_the_better_plan(self) -> None:
        aided, unaided = (self.entrants[name].seconds if name in self.entrants else None for name in (AIDED, UNAIDED))
        is_too_large = bool(aided and unaided) and self._fits(UNAIDED) and not self._fits(AIDED)
        self.is_aided = bool(aided and (self._options.force or not unaided or aided <= unaided)) and not is_too_large
        if kept := self.entrants.pop(AIDED if self.is_aided else UNAIDED, None):
            self.entrants[BURNISH] = kept
        if aided and not self.is_aided:
            gain = "keeps to the memory limit only" if is_too_large else "is faster"
            self._notes.append(f"The agents' solutions are not used: the whole model {gain} without them.")

    def _warm_up(
        self, name: str, entrant: Entrant, batches: Sequence[Batch], calls: int, first: Scope = nullcontext
    ) -> None:
        """Whatever goes wrong here costs only this entrant: the model itself is known to run."""
        example = self._example
        self.faults.pop(name, None)
        self.entrants.pop(name, None)
        example.restore()
        pooled = self._pooled_bytes()
        for batch in batches:
            try:
                with first():
                    example.call(entrant.call, batch)
                for _ in range(calls - 1 + example.is_stateful):
                    example.call(entrant.call, batch)
                fault, evidence = next(iter(entrant.misses.counts), ""), ""
            except Exception as error:
                fault, evidence = f"it fails with {first_line(error)}", f"It raised {first_line(error)}."
            if fault:
                where = f"at {batch.label}" if batch.label else "on the example itself"
                self.faults[name] = Fault(f"is not used: {where}, {fault}.", evidence, batch)
                break
        else:
            entrant.pooled_bytes = max(0, self._pooled_bytes() - pooled)
            self.entrants[name] = entrant if name == EAGER else self._skipping(entrant)
        example.free_memory()

    def _skipping(self, entrant: Entrant) -> Entrant:
        """The same with padding skipped, if that was asked for."""
        if not (self._unpadding and entrant.engine):
            return entrant
        skipping = self._unpadding.fitted(entrant.call, self._checked)
        recipe = replace(entrant.recipe, skipping=skipping)
        engine = SkippingEngine(entrant.engine, recipe.contract, skipping)
        guarded = Guarded(self._example.model, recipe, engine, "count")
        return replace(entrant, call=guarded, recipe=recipe, engine=engine, misses=guarded.misses)

    def peak(self, name: str) -> int | None:
        peak = peaks.peak_of(self._example, self.entrants[name].call) if name in self.entrants else None
        return None if peak is None else peak + self.entrants[name].pooled_bytes

    def pace(self, name: str) -> Pace:
        if name not in self.entrants:
            return Pace(math.inf, math.inf)
        call, device = partial(self._example.call, self.entrants[name].call), self._example.device
        return Pace.of(call, device, _RACE_SECONDS[device.kind])

    def _pooled_bytes(self) -> int:
        """Once the pools of graphs that are gone have been given back."""
        self._example.free_memory()
        return held_bytes() if self._example.device.kind == "cuda" else 0


def _lacked_memory(verdicts: Mapping[str, Verdict]) -> bool:
    return any(verdict.reason == TOO_LITTLE_MEMORY for verdict in verdicts.values())


def _records_later(recipe: Recipe) -> bool:
    """At the second call with the same sizes, or the second step."""
    return any(graph.cuda_graph and (graph.variant or recipe.contract.trains) for graph in recipe.graphs.values())


def _call(interceptor: Interceptor, miss: Callable[[str], None], /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(args, kwargs, miss)


def _autocast_call(device_type: str, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return autocast(model, device_type)(*args, **kwargs)


def _subject(name: str) -> str:
    plans = {BURNISH: "Burnish's plan", AIDED: "The plan with solutions", UNAIDED: "The compiler's own plan"}
    return (plans | {UNREWRITTEN: "The plan without rewrites"}).get(name, name)
