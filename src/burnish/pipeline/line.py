"""capture -> regions -> search -> agents -> assemble -> last check -> race -> report"""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch

from burnish import runtime
from burnish.capture import State
from burnish.core.precision import Precision
from burnish.core.report import Listener, Progress, Report
from burnish.engines import DynamoEngine, ExportEngine, hand_over
from burnish.judge import Judge, released
from burnish.pipeline import measure
from burnish.pipeline.capturing import Captured, capture
from burnish.pipeline.consulting import Consultation
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.pipeline.race import AIDED, BURNISH, UNAIDED, UNREWRITTEN, Race, baselines
from burnish.pipeline.tuning import Tuning, left_to_pytorch, tune, without_rewrites
from burnish.runtime.guards import Contract
from burnish.runtime.optimized import Engine, Optimized
from burnish.runtime.recipe import Export, Recipe
from burnish.search import Store, ceilings

_NO_TF32 = "A CPU has no TF32, so nothing is rounded to it."


def run(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    listener: Listener | None = None,
    judge: Judge | None = None,
) -> Optimized:
    """Optimises a model. Given a `judge` for its device, it uses those warm workers and leaves them running."""
    example = Example(model, args, kwargs)
    device, frozen, tell = example.device, options.frozen, listener or (lambda _: None)
    no_toolchain = runtime.missing_toolchain(device)
    with ExitStack() as borrowing, ExitStack() as searching:
        store = searching.enter_context(Store())
        agents = searching.enter_context(Consultation(example, options, store, tell))
        if judge is None and not no_toolchain:
            judge = searching.enter_context(Judge(device))  # its workers start while the model is captured
        borrowing.enter_context(example.borrowed(options.precision))
        eager = _eager_recipe(example, options)

        tell(Progress("capture"))
        captured = capture(example, frozen)
        agents.prepare(captured.sites.values())
        start = time.perf_counter()
        unaided = tune(captured.sites.values(), device, options, judge, store, tell)
        aided = agents.improve(unaided, judge) if judge and not no_toolchain else None
        search_seconds = time.perf_counter() - start
        unrewritten = without_rewrites(unaided, device, options, judge, store, tell) if options.ablates else None
        permitted = Precision.permitted(options.precision, device.kind)
        floor = measure.floor(captured.sites.values(), permitted, ceilings(device, store)) if options.studies else None
        with released(device):
            searching.close()
            runtime.warm_up(device)

        tell(Progress("check", "assembling"))
        race = Race(example, options, eager)
        if unaided.cuts:
            race.enter(UNAIDED if aided else BURNISH, *_assembled(example, captured, eager, unaided))
        if aided:
            with agents.guarded("The agents' solutions cannot be assembled"):
                race.enter(AIDED, *_assembled(example, replace(captured, pieces=None), eager, aided))
        if unrewritten:
            race.enter(UNREWRITTEN, *_assembled(example, replace(captured, pieces=None), eager, unrewritten))
        for baseline in baselines(example, options) if options.races and not no_toolchain else ():
            tell(Progress("check", f"compiling the baseline {baseline.name}"))
            race.enter_baseline(baseline)
        tell(Progress("check", "comparing with the original model"))
        race.check()

        tell(Progress("race"))
        race.run()
        winner = race.entrants[race.winner]
        tuning = aided if aided and race.is_aided else unaided
        share = (
            measure.kernel_share(tuning.plans, device, frozen, winner.seconds or 0.0) if winner.recipe.kernels else 0.0
        )
        notes = [no_toolchain, _NO_TF32 * ((options.precision, device.kind) == ("tf32", "cpu")), *captured.notes]
        report = Report(
            device=device.name,
            versions=versions(),
            frozen=frozen,
            winner=race.winner,
            contenders=race.contenders,
            best_pytorch=race.best_pytorch if options.races else None,
            speedup=race.speedup if options.races else None,
            kernels=winner.recipe.kernels,
            kernel_share=share,
            regions=tuning.regions,
            left_to_pytorch=left_to_pytorch(tuning.cuts),
            search_seconds=search_seconds,
            notes=tuple(filter(None, [*notes, *agents.notes, *race.notes, race.explanation])),
            agent=agents.report,
            precision=options.precision,
            floor=floor,
            is_rewritten=unrewritten is not None if options.ablates else None,
        )
        del race  # and with it the losers' memory, before the device goes back
    return hand_over(example.model, winner.recipe, report, winner.engine)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("burnish", "triton"):
        if distribution := next(iter(metadata.distributions(name=package)), None):
            found[package] = distribution.version
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _eager_recipe(example: Example, options: Options) -> Recipe:
    contract = Contract.of(example.args, example.kwargs, example.device.kind)
    granted = Precision.granted(options.precision, example.device.kind)
    if options.precision != "match":  # each call sets the flags that it needs
        contract = replace(contract, precision=Precision())
    outline = State(example.model).outline()
    return Recipe(example.device, options.frozen, options.on_miss, contract, outline, granted=granted)


def _assembled(example: Example, captured: Captured, recipe: Recipe, tuning: Tuning) -> tuple[Recipe, Engine]:
    device, frozen = recipe.device, recipe.frozen
    graphs = {site.plan.key: measure.with_best_launch(plan, site, device, frozen) for site, plan in tuning.plans}
    recipe = replace(recipe, graphs=graphs)
    example.restore()
    if captured.exported is None:
        recipe = replace(recipe, obstacles=tuple(dict.fromkeys(captured.obstacles)))
        return recipe, DynamoEngine(example.model, recipe, captured.pieces)
    export = Export(captured.exported.held, example.results, State(example.model).fingerprint())
    recipe = replace(recipe, export=export)
    return recipe, ExportEngine(example.model, recipe, captured.exported.classes)
