"""Chooses by measurement what a training step saves for its backward pass, and what it computes again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from burnish.compiler.training import AUTOGRADS, FUSED, LEANER, Saving, backward_from, plans_of
from burnish.core.device import Device
from burnish.core.plan import Plan, Spec
from burnish.core.report import SavingReport, TrainingReport
from burnish.engines.replayed_steps import can_record
from burnish.engines.runner import Runner
from burnish.judge import released
from burnish.pipeline import peaks
from burnish.pipeline.capturing import Captured, JointSite, Site
from burnish.pipeline.example import Example
from burnish.pipeline.measure import Stopwatch
from burnish.pipeline.options import Options
from burnish.pipeline.tuning import Tuning
from burnish.runtime import memory
from burnish.runtime.graphs import refusing_to_wait
from burnish.runtime.optimized import Engine, Guarded
from burnish.runtime.recipe import Graph, Recipe

Assembler = Callable[[Tuning], tuple[Recipe, Engine]]


@dataclass(frozen=True)
class _Way:
    saving: Saving
    sites: tuple[Site, ...]
    saved_bytes: int


class Savings:
    """The ways that are worth tuning. Each has regions of its own, which share the budget."""

    def __init__(self, example: Example, captured: Captured, options: Options, assemble: Assembler) -> None:
        most_bytes, self._rewrites = options.most_bytes, options.rewrites
        self._example, self._most_bytes, self._assemble = example, most_bytes, assemble
        self._joints, self._shared = list(captured.joints.values()), tuple(captured.sites.values())
        self.report = TrainingReport((), most_bytes)
        self._known: set[tuple[str, ...]] = set()
        self._ways = (
            list(self._distinct([FUSED, *LEANER] if most_bytes else [AUTOGRADS, FUSED])) if self._joints else []
        )

    @property
    def sites(self) -> list[Site]:
        return [*self._shared, *(site for way in self._ways for site in way.sites)]

    def chosen(self, tuning: Tuning) -> Tuning:
        """Of a tuning of all `sites`, that of the quickest way that keeps to the limit; or else of the leanest."""
        if not self._ways:
            return tuning
        tunings, reports = [self._of(way, tuning) for way in self._ways], []
        stopwatch = Stopwatch(self._example.device)
        for way, each in zip(self._ways, tunings, strict=True):
            seconds = sum(site.count * stopwatch(plan, site.inputs) for site, plan in each.plans if site.count)
            peak = self._peak(each) if self._most_bytes else None
            reports.append(SavingReport(way.saving.name, way.saved_bytes, seconds, peak))
        self._example.restore()
        best = min(reports, key=lambda report: (self._excess(report.peak_bytes), report.seconds))
        self.report = TrainingReport(tuple(sorted(reports, key=lambda report: report is not best)), self._most_bytes)
        self._ways = [self._ways[reports.index(best)]]  # the others' examples are as large as a step
        return tunings[reports.index(best)]

    def stop_going_ahead(self) -> bool:
        """Offers the chosen way again, with all of the backward pass in its place. Returns whether that is another."""
        others = list(self._distinct([replace(way.saving, goes_ahead=False) for way in self._ways]))
        self._ways = others or self._ways
        return bool(others)

    def _distinct(self, savings: Sequence[Saving]) -> Iterator[_Way]:
        for saving in savings:
            with released(self._example.device):
                plans = [plans_of(each.joint, saving, self._example.device, self._rewrites) for each in self._joints]
            if (keys := tuple(plan.key for group in plans for plan in group)) not in self._known:
                self._known.add(keys)
                pairs = list(zip(self._joints, plans, strict=True))
                saved = sum(each.count * _saved_bytes(group[0], len(each.joint.results)) for each, group in pairs)
                yield _Way(saving, tuple(site for pair in pairs for site in self._sites(*pair)), saved)

    def _sites(self, met: JointSite, plans: tuple[Plan, Plan]) -> Iterator[Site]:
        """A backward plan's example is what the forward one saves, and random gradients."""
        (forward, backward), joint, device = plans, met.joint, self._example.device
        made = Runner(Graph(forward, frugal=True), device, None)(met.inputs)
        self._example.restore()
        values = dict(zip((*forward.inputs, *forward.outputs), (*met.inputs, *made), strict=True))
        untuned = {joint.key_from(None): backward}
        yield Site(forward, met.inputs, met.count, name=joint.key, untuned=untuned, results=len(joint.results))
        for roots, count in met.passes.items():
            plan = backward_from(roots, joint, backward, device, self._rewrites)
            values |= {name: _drawn(plan.specs[name]) for name in plan.inputs if name not in values}
            yield Site(plan, tuple(values[name] for name in plan.inputs), count, name=joint.key_from(roots))

    def _of(self, way: _Way, tuning: Tuning) -> Tuning:
        wanted = set(map(id, (*self._shared, *way.sites)))
        return replace(tuning, cuts=tuple(cut for cut in tuning.cuts if id(cut.site) in wanted))

    def _peak(self, tuning: Tuning) -> int | None:
        call = Guarded(self._example.model, *self._assemble(tuning), "count")
        self._example.call(call)
        peak = peaks.peak_of(self._example, call)
        self._example.restore()
        return peak

    def _excess(self, peak: int | None) -> int:
        return max(0, (peak or 0) - (self._most_bytes or 0))


def pass_graph(plan: Plan, site: Site, device: Device, frugal: bool) -> Graph:
    """A forward or a backward pass. Unless `frugal`, it is to be recorded if it can be."""
    plain = Graph(plan, frugal=True)
    if frugal or not can_record(plan, site.results):
        return plain
    run = Runner(plain, device, None)
    try:
        run(site.inputs)  # libraries choose their algorithms
        with refusing_to_wait():
            run(site.inputs)
    except RuntimeError:
        return plain
    return replace(plain, cuda_graph=True)


def _saved_bytes(forward: Plan, results: int) -> int:
    return sum(memory.span(forward.specs[name]) for name in forward.outputs[results:] if name in forward.specs)


def _drawn(spec: Spec) -> Tensor:
    shape, strides = (tuple(map(int, sizes)) for sizes in (spec.shape, spec.strides))
    return torch.empty_strided(shape, strides, dtype=spec.dtype, device=spec.device).normal_()
