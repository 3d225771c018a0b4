"""Cuts a graph into regions, and puts it together again.

A region is one matmul with its prologue and epilogue, or a cluster of elementwise operations and reductions. It is
the unit of tuning, and may take several kernels. Views belong to no region: each one copies those that it reads.
Products share a region only where they make one kernel, or where a rewrite needs them together.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from burnish.compiler.groups import grown_forwards, region_of, source_of, views_behind
from burnish.compiler.matvec_regions import joined_around_vectors
from burnish.compiler.merging import (
    joined_for_rewrites,
    joined_in_chains,
    joined_to_consumers,
    joined_to_first_readers,
    joined_to_siblings,
)
from burnish.compiler.recurrent_loops import rolled
from burnish.compiler.repeats import without_repeated_launches
from burnish.compiler.scalars import with_scalars_on
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, Step
from burnish.core.problem import Problem, Region


def partition(
    plan: Plan,
    device: Device,
    lower_matmuls: bool = True,
    rewrites: bool = True,
    frozen: bool = False,
    chains: bool = True,
) -> tuple[Call | Region, ...]:
    """The regions, and the calls that stay with PyTorch, in an order in which they can run."""
    plan = with_scalars_on(device, plan.pruned())
    loops = [loop.calls for loop in rolled(plan, device)] if rewrites and lower_matmuls else []
    groups, views = grown_forwards(plan, device, lower_matmuls, loops)
    groups = joined_to_siblings(plan, joined_to_first_readers(plan, joined_to_consumers(groups), views))
    needed = {source_of(name, views) for name in plan.outputs}
    if rewrites and lower_matmuls:
        groups = joined_for_rewrites(plan, groups, needed, views, partial(Problem, device=device, frozen=frozen))
    if chains and lower_matmuls:
        groups = joined_in_chains(plan, groups, needed, views, device)
        groups = joined_around_vectors(plan, groups, needed, views)
    parts: list[Call | Region] = []
    for group in reversed(groups):
        parts.append(region_of(plan, group, needed, views) if group.lowered else group.calls[0])
        needed |= group.sources
    return _with_views(reversed(parts), plan.outputs, views)


def assemble(plan: Plan, parts: Sequence[Call | Region], chosen: Mapping[str, Plan]) -> Plan:
    """The graph with each region replaced by the plan chosen for its reference's key, or else by that reference."""
    steps: list[Step] = []
    specs = dict(plan.specs)
    for part in parts:
        if isinstance(part, Call):
            steps.append(part)
            continue
        inner = in_place_of(part, chosen.get(part.reference.key, part.reference), specs)
        steps += inner.steps
        specs.update(inner.specs)
    return without_repeated_launches(replace(plan, steps=tuple(steps), specs=specs).renamed({}))


def in_place_of(region: Region, plan: Plan, taken: Collection[str] = ()) -> Plan:
    """A plan for the region, in the names of the graph around it. Its own values get none that is `taken`."""
    prefix = f"{region.writes[0]}_"
    while any(prefix + name in taken for name in plan.names()):
        prefix += "_"
    names = {name: prefix + name for name in plan.names()}
    names.update(zip(plan.inputs + plan.outputs, region.reads + region.writes, strict=True))
    return plan.renamed(names)


def _with_views(
    parts: Iterable[Call | Region], outputs: Sequence[str], views: Mapping[str, Call]
) -> tuple[Call | Region, ...]:
    """Each view that PyTorch still needs, just before its first use."""
    result: list[Call | Region] = []
    waiting = dict(views)

    def make(names: Iterable[str]) -> None:
        for call in views_behind(names, waiting):
            result.append(call)
            for name in call.writes:
                del waiting[name]

    for part in parts:
        make(part.reads)
        result.append(part)
    make(outputs)
    return tuple(result)
