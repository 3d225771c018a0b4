"""Runs a plan one part at a time, to show each part the real values that reach it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from burnish.core.device import Device
from burnish.core.origin import origin as origin
from burnish.core.plan import Call, Plan, Step
from burnish.core.problem import Region
from burnish.core.sizes import Sizes, is_size, pinned
from burnish.runtime import Executable
from burnish.runtime.internals import without_autocast


def as_region(plan: Plan, steps: Sequence[Step], needed: set[str] | None = None) -> Region:
    """Consecutive steps as a plan of their own, which returns what is `needed`, or else all that they write."""
    written = dict.fromkeys(name for step in steps for name in step.writes)
    reads = tuple(dict.fromkeys(name for step in steps for name in step.reads if name not in written))
    reads = tuple(name for name in reads if not is_size(name, plan))
    writes = tuple(name for name in written if needed is None or name in needed)
    weights = tuple(name for name in reads if name in plan.weight_set)  # or each part would cost as much as the model
    reference = replace(plan, inputs=reads, steps=tuple(steps), outputs=writes, weights=weights)
    return Region(reference.canonical(), reads, writes)


def visit(
    plan: Plan, parts: Sequence[Call | Region], inputs: Sequence[Any], device: Device, sizes: Sizes | None = None
) -> Iterator[tuple[Call | Region, Region, tuple[Any, ...]]]:
    """Each part, as it is and as a region, with its operands. It runs only when the next one is asked for.

    `sizes` are those of the inputs, if they are not the typical ones.
    """
    regions = [part if isinstance(part, Region) else as_region(plan, [part]) for part in parts]
    last_reader = {name: index for index, region in enumerate(regions) for name in region.reads}
    references: Mapping[str, Plan] = {region.reference.key: region.reference for region in regions}
    executable = cache(lambda key: Executable(pinned(references[key], sizes), device))
    values = dict(zip(plan.inputs, inputs, strict=True))
    for index, (part, region) in enumerate(zip(parts, regions, strict=True)):
        operands = tuple(values[name] for name in region.reads)
        yield part, region, operands
        if index + 1 < len(parts):
            with without_autocast():
                values.update(zip(region.writes, executable(region.reference.key)(*operands), strict=True))
            for name in (*region.reads, *region.writes):
                if last_reader.get(name, -1) <= index:
                    del values[name]
