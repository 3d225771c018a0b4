"""capture -> regions -> search -> assemble -> last check -> race -> report"""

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
from burnish.compiler import Compiler
from burnish.core.report import Listener, Progress, Report
from burnish.engines import DynamoEngine, ExportEngine, hand_over
from burnish.judge import Judge, released
from burnish.pipeline import measure
from burnish.pipeline.capturing import Captured, capture
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.pipeline.race import BURNISH, Race, baselines
from burnish.pipeline.tuning import Cut, left_to_pytorch, region_report, tasks_of
from burnish.runtime.guards import Contract
from burnish.runtime.optimized import Engine, Optimized
from burnish.runtime.recipe import Export, Recipe
from burnish.search import Outcome, Store, search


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
        if judge is None and not no_toolchain:
            judge = searching.enter_context(Judge(device))  # its workers start while the model is captured
        borrowing.enter_context(example.borrowed())
        eager = _eager_recipe(example, options)

        tell(Progress("capture"))
        captured = capture(example, frozen)
        cuts = [Cut.of(site, device) for site in captured.sites.values()]
        tasks = tasks_of(cuts, device, frozen)

        tell(Progress("search", f"{len(tasks)} distinct regions", 0.0))
        start = time.perf_counter()
        if judge is None:
            outcomes = {task.problem.key: Outcome(None, reason="No kernel can be built here.") for task in tasks}
        else:
            outcomes = search(tasks, [Compiler()], judge, store, options.seconds, options.force, listener)
        search_seconds = time.perf_counter() - start
        tuned = [(cut.site, cut.assembled(tasks, outcomes)) for cut in cuts]
        regions = tuple(region_report(task, outcomes[task.problem.key]) for task in tasks)
        tasks.clear()  # with the intermediate values that they hold
        with released(device):
            searching.close()
            runtime.warm_up(device)

        tell(Progress("check", "assembling"))
        race = Race(example, options, eager)
        if tuned:
            graphs = {site.plan.key: measure.with_best_launch(plan, site, device, frozen) for site, plan in tuned}
            race.enter(BURNISH, *_assembled(example, captured, replace(eager, graphs=graphs)))
        for baseline in baselines(example, options) if options.races and not no_toolchain else ():
            tell(Progress("check", f"compiling the baseline {baseline.name}"))
            race.enter_baseline(baseline)
        tell(Progress("check", "comparing with the original model"))
        race.check()

        tell(Progress("race"))
        race.run()
        winner = race.entrants[race.winner]
        has_kernels = bool(winner.recipe.kernels)
        report = Report(
            device=device.name,
            versions=versions(),
            frozen=frozen,
            winner=race.winner,
            contenders=race.contenders,
            best_pytorch=race.best_pytorch if options.races else None,
            speedup=race.speedup if options.races else None,
            kernels=winner.recipe.kernels,
            kernel_share=measure.kernel_share(tuned, device, frozen, winner.seconds or 0.0) if has_kernels else 0.0,
            regions=regions,
            left_to_pytorch=left_to_pytorch(cuts),
            search_seconds=search_seconds,
            notes=tuple(filter(None, [no_toolchain, *captured.notes, *race.notes, race.explanation])),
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
    return Recipe(example.device, options.frozen, options.on_miss, contract, State(example.model).outline())


def _assembled(example: Example, captured: Captured, recipe: Recipe) -> tuple[Recipe, Engine]:
    example.restore()
    if captured.exported is None:
        recipe = replace(recipe, obstacles=tuple(dict.fromkeys(captured.obstacles)))
        return recipe, DynamoEngine(example.model, recipe, captured.pieces)
    export = Export(captured.exported.held, example.results, State(example.model).fingerprint())
    recipe = replace(recipe, export=export)
    return recipe, ExportEngine(example.model, recipe, captured.exported.classes)
