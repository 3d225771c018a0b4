"""capture -> regions -> search -> agents -> assemble -> last check -> race -> report"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from burnish import runtime
from burnish.capture import State
from burnish.core.precision import Precision
from burnish.core.report import LeftReport, Listener, Progress, Report
from burnish.core.tree import Flat
from burnish.core.versions import versions
from burnish.engines import ExportEngine, dynamo_engine, hand_over
from burnish.engines.samples import likeness
from burnish.judge import Judge, released
from burnish.pipeline import describing, measure, peaks
from burnish.pipeline.blaming import mended
from burnish.pipeline.capturing import Captured, capture
from burnish.pipeline.consulting import Consultation
from burnish.pipeline.covering import capture_ranges
from burnish.pipeline.entering import way_to_enter
from burnish.pipeline.example import Example
from burnish.pipeline.journal import Journal
from burnish.pipeline.options import Options
from burnish.pipeline.quantising import quantised
from burnish.pipeline.race import AIDED, BURNISH, UNAIDED, UNREWRITTEN, Race, baselines
from burnish.pipeline.ranges import Ranges
from burnish.pipeline.stepping import TrainingExample
from burnish.pipeline.training import Savings, pass_graph
from burnish.pipeline.tuning import Tuning, left_to_pytorch, tune, without_rewrites
from burnish.pipeline.unpadding import Unpadding
from burnish.runtime.guards import Contract
from burnish.runtime.optimized import Engine, Optimized
from burnish.runtime.recipe import Export, Graph, Recipe
from burnish.search import Store, ceilings, helpers
from burnish.search.thrift import PRICE

_NO_TF32 = "A CPU has no TF32, so nothing is rounded to it."
_NOT_AHEAD = "The backward pass computes the logits again. The plan that spared this failed the last check."
_PRICE_OF_EXCESS = 0.25  # the least gain for which a CUDA graph may take the peak above eager's


def run(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    listener: Listener | None = None,
    judge: Judge | None = None,
) -> Optimized:
    """Optimises a model. Given a `judge` for its device, it uses those warm workers and leaves them running."""
    if options.weights:
        model, options = quantised(model, args, kwargs, options, listener)
    example = (
        TrainingExample(model, args, kwargs, options.other_modes) if options.train else Example(model, args, kwargs)
    )
    unpadding = None if options.skip_padding is None else Unpadding(options.skip_padding, options.dynamic, example)
    ranges = unpadding.ranges if unpadding else None if options.dynamic is None else Ranges.of(options.dynamic, example)
    ranges = ranges and replace(ranges, most_volume=options.most_volume)
    device, frozen, name = example.device, options.frozen, describing.model_name(example.model)
    no_toolchain = runtime.missing_toolchain(device)
    with Journal(name, device.name, listener) as tell, ExitStack() as borrowing, ExitStack() as searching:
        store = searching.enter_context(Store())
        agents = searching.enter_context(Consultation(example, options, store, tell))
        if judge is None and not no_toolchain:
            judge = searching.enter_context(Judge(device))  # its workers start while the model is captured
        helping = searching.enter_context(ExitStack())
        others = () if no_toolchain else helping.enter_context(helpers(device, options.all_gpus, options.ray))
        borrowing.enter_context(example.borrowed(options.precision))
        flags, options = describing.flags(options, device), peaks.with_eagers(example, options)
        eager = eager_recipe(example, options, ranges)
        if unpadding:
            unpadding.examine(eager.contract)

        tell(Progress("capture"))
        captured = capture_ranges(example, frozen, ranges) if ranges else capture(example, frozen)
        agents.prepare(captured.sites.values())
        assemble = partial(assembled, example, captured, eager, is_limited=bool(options.most_bytes))
        savings = Savings(example, captured, options, partial(assemble, frugal=True))
        start = time.perf_counter()
        most_bytes = None if options.train else peaks.limit(example, options.most_bytes)
        unaided = savings.chosen(tune(savings.sites, device, options, judge, store, tell, most_bytes, others))
        helping.close()
        aided = agents.improve(unaided, judge) if judge and not (no_toolchain or options.train) else None
        search_seconds = time.perf_counter() - start
        unrewritten = without_rewrites(unaided, device, options, judge, store, tell) if options.ablates else None
        permitted = Precision.permitted(options.precision, device.kind)
        limits, floor, gaps = None, None, list[str]()
        with describing.dispensable("the roofline", gaps):  # the model may have left no room to measure it
            limits = None if no_toolchain else ceilings(device, store)
            floor = measure.floor(captured.sites.values(), permitted, limits) if limits and options.studies else None
        with released(device):
            searching.close()
            runtime.warm_up(device)

        tell(Progress("check", "assembling"))
        race = Race(example, options, eager, captured.checked, captured.sampled, unpadding)
        own = UNAIDED if aided else BURNISH
        enter = way_to_enter(options)
        frugal = bool(unaided.cuts) and enter(race, own, partial(assemble, unaided))
        if aided:
            with agents.guarded("The agents' solutions cannot be assembled"):
                race.enter(AIDED, *assembled(example, replace(captured, pieces=None), eager, aided))
        if unrewritten:
            race.enter(UNREWRITTEN, *assembled(example, replace(captured, pieces=None), eager, unrewritten, frugal))
        for baseline in baselines(example, options) if options.races and not no_toolchain else ():
            tell(Progress("check", f"compiling the baseline {baseline.name}"))
            race.enter_baseline(baseline)
        tell(Progress("check", "comparing with the original model"))
        race.check()
        if (fault := race.faults.get(own)) and fault.evidence and savings.stop_going_ahead():
            gaps.append(f"{_NOT_AHEAD} {fault.evidence}")
            with Store() as store, nullcontext() if no_toolchain else Judge(device) as judge:
                unaided = savings.chosen(tune(savings.sites, device, options, judge, store, tell))
            frugal = enter(race, own, partial(assemble, unaided))
            race.check([own])
        unaided, dropped = mended(race, own, unaided, partial(assemble, frugal=frugal), tell)
        if options.train and not frugal and (fault := race.faults.get(own)):  # bisecting has blamed no kernel
            race.enter(own, *assemble(unaided, frugal=True))
            race.check([own])
            dropped.append(f"With CUDA graphs, Burnish's plan {fault.predicate} It was checked again without.")

        tell(Progress("race"))
        race.run()
        if frugal and not (aided or options.train or options.most_bytes) and race.is_lost_to_more_memory:
            race.enter(own, *assemble(unaided))  # the user would get neither its speed nor its thrift
            race.check([own])
            race.run()
        race.require_winner()
        winner = race.entrants[race.winner]
        tuning = aided if aided and race.is_aided else unaided
        shown = tuning.around(ranges.example.sizes) if ranges else tuning
        whole_seconds = 0.0 if ranges else winner.seconds or 0.0
        share = measure.kernel_share(shown.plans, device, frozen, whole_seconds) if winner.recipe.kernels else 0.0
        left: tuple[LeftReport, ...] = ()
        with describing.dispensable("the operators that were left alone", gaps):
            example.restore()
            left = measure.left_alone(shown, device, frozen, timed=not (no_toolchain or options.studies))
        notes = [no_toolchain, _NO_TF32 * ((options.precision, device.kind) == ("tf32", "cpu")), *captured.notes]
        notes.append(describing.unjudged(tuning.regions))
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
            left_to_pytorch=left_to_pytorch(shown.cuts),
            search_seconds=search_seconds,
            notes=tuple(filter(None, [*notes, *agents.notes, *dropped, *gaps, *race.notes, race.explanation])),
            agent=agents.report,
            precision=options.precision,
            floor=floor,
            is_rewritten=unrewritten is not None if options.ablates else None,
            ranges=tuple(map(str, eager.contract.ranges)),
            batches=race.batches,
            is_sampled=bool(captured.sampled),
            model=name,
            arguments=describing.arguments(example),
            flags=flags,
            ceilings=limits,
            bucket=next((cut.site.bucket for cut in shown.cuts), ""),
            left=left,
            searches=(*unaided.searches, *agents.searches),
            quantisation=options.quantisation,
            training=savings.report if options.train else None,
        )
        del race  # and with it the losers' memory, before the device goes back
        borrowing.close()
        tell.conclude(report)
    return hand_over(example.model, winner.recipe, report, winner.engine)


def eager_recipe(example: Example, options: Options, ranges: Ranges | None) -> Recipe:
    contract = replace(Contract.of(example.args, example.kwargs, example.device.kind), trains=options.train)
    if ranges:
        contract = replace(contract, arguments=ranges.arguments, ranges=ranges.ranges)
    granted = Precision.granted(options.precision, example.device.kind)
    if options.precision != "match":  # each call sets the flags that it needs
        contract = replace(contract, precision=Precision())
    outline = State(example.model).outline()
    values = tuple(map(likeness, Flat((example.args, example.kwargs)).tensors))
    recipe = Recipe(example.device, options.frozen, options.on_miss, contract, outline)
    return replace(recipe, granted=granted, values=values, own_floats=options.own_floats)


def assembled(
    example: Example, captured: Captured, recipe: Recipe, tuning: Tuning, frugal: bool = False, is_limited: bool = False
) -> tuple[Recipe, Engine]:
    device, frozen = recipe.device, recipe.frozen
    price_of_excess = math.inf if is_limited else _PRICE_OF_EXCESS
    # Training never has an arena, which would still be full when the saved values are most.
    price = PRICE if recipe.contract.trains else price_of_excess if frugal else None
    graphs = {
        site.key: pass_graph(plan, site, device, frugal)
        if site.name
        else measure.with_best_launch(plan, site, device, frozen, price)
        for site, plan in tuning.plans
    }
    graphs |= {key: Graph(plan) for cut in tuning.cuts for key, plan in cut.site.untuned.items()}
    example.restore()
    exported = {key: site.exported for key, site in captured.sites.items() if site.exported}
    if not exported:
        recipe = replace(recipe, graphs=graphs, obstacles=(*dict.fromkeys(captured.obstacles), *captured.untraced))
        return recipe, dynamo_engine(example.model, recipe, captured.pieces)
    fingerprint = State(example.model).fingerprint()
    exports = {key: Export(each.held, each.results, fingerprint) for key, each in exported.items()}
    graphs = {key: replace(graph, export=exports[key]) if graph.variant else graph for key, graph in graphs.items()}
    recipe = replace(recipe, graphs=graphs, export=next(iter(exports.values())))
    classes = {name: cls for each in exported.values() for name, cls in each.classes.items()}
    return recipe, ExportEngine(example.model, recipe, classes)
