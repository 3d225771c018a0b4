"""From captured plans to tuned ones: regions, search, assembly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler import assemble, partition
from burnish.core.device import Device
from burnish.core.plan import Call, Plan
from burnish.core.precision import Precision
from burnish.core.problem import Problem, Region
from burnish.core.report import RegionReport
from burnish.judge import released
from burnish.pipeline.capturing import Site
from burnish.pipeline.parts import as_region, op_names, origin, visit
from burnish.runtime.memory import conform
from burnish.search import Outcome, Task


@dataclass(frozen=True)
class Cut:
    """A captured plan, cut into regions and the calls that stay with PyTorch."""

    site: Site
    parts: tuple[Call | Region, ...]

    @staticmethod
    def of(site: Site, device: Device) -> Cut:
        with released(device):
            return Cut(site, partition(site.plan, device))

    def assembled(self, tasks: Iterable[Task], outcomes: Mapping[str, Outcome]) -> Plan:
        winners = {task.problem.reference.key: outcomes[task.problem.key].winner for task in tasks}
        return assemble(self.site.plan, self.parts, {key: winner.plan for key, winner in winners.items() if winner})


def tasks_of(cuts: Iterable[Cut], device: Device, frozen: bool) -> list[Task]:
    """One for each set of equal regions, with the values that the first of them meets."""
    precision = Precision.current() if device.kind == "cuda" else Precision()
    tasks: dict[str, Task] = {}
    counts: Counter[str] = Counter()
    for cut in cuts:
        keys = [part.reference.key if isinstance(part, Region) else "" for part in cut.parts]
        for key in filter(None, keys):
            counts[key] += cut.site.count
        end = max((keys.index(key) + 1 for key in set(keys) - {"", *tasks}), default=0)
        for part, _, operands in visit(cut.site.plan, cut.parts[:end], cut.site.inputs, device):
            if isinstance(part, Region) and part.reference.key not in tasks:
                problem = Problem(part.reference, device, frozen, precision)
                tasks[part.reference.key] = Task(problem, _as_specified(part.reference, operands))
    return [replace(task, count=max(counts[key], 1)) for key, task in tasks.items()]


def _as_specified(plan: Plan, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's real result may have other strides, or another type, than tracing foretold."""
    specs: list[Any] = [plan.specs[name] for name in plan.inputs]
    return tuple(
        operand
        if (operand.stride(), operand.dtype) == (spec.strides, spec.dtype)
        else conform(operand, spec.shape, spec.strides, spec.dtype)
        for operand, spec in zip(operands, specs, strict=True)
    )


def region_report(task: Task, outcome: Outcome) -> RegionReport:
    return RegionReport(
        ops=op_names(task.problem.reference),
        origin=origin(task.problem.reference),
        count=task.count,
        kernels=tuple(kernel.name for kernel in outcome.winner.plan.kernels) if outcome.winner else (),
        reason=outcome.reason,
        reference_seconds=outcome.reference_seconds,
        seconds=outcome.seconds,
        tried=outcome.tried,
        rejections=outcome.rejections,
    )


def left_to_pytorch(cuts: Iterable[Cut]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for cut in cuts:
        calls = [part for part in cut.parts if isinstance(part, Call)]
        counts.update(op_names(as_region(cut.site.plan, calls).reference) * cut.site.count)
    return dict(counts.most_common())
