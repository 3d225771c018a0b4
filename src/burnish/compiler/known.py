"""What is known of a plan's value before its inputs are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.compiler.integers import with_foregone_tests
from burnish.compiler.lower import Unsupported, formula_of
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, map_refs

LARGEST = 1 << 26  # elements of a value that is worked out here
MOST_CALLS = 100  # that are looked through


def constant(plan: Plan, name: str) -> Plan | None:
    """What makes the value, if that needs no input and no size. Values that are made alike get equal plans."""
    calls = _ancestors(plan, name, lambda call: _is_foldable(call, plan))
    if {name}.union(*(call.reads for call in calls)) - {made for call in calls for made in call.writes}:
        return None
    specs = {made: plan.specs[made] for call in calls for made in call.writes}
    return Plan((), tuple(calls), (name,), specs).canonical()


def value_of(maker: Plan) -> torch.Tensor | None:
    """Of a `constant`, on the CPU."""
    values: dict[str, Any] = {}
    for call in (step for step in maker.steps if isinstance(step, Call)):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (call.args, call.kwargs))
        args, kwargs = map_refs((args, kwargs), lambda ref: values[ref.name])
        try:
            values.update(zip(call.writes, tree_leaves(call.operator(*args, **kwargs)), strict=True))
        except RuntimeError:  # the operator has no kernel for a CPU
            return None
    return values[maker.outputs[0]]


def uniform_dimensions(plan: Plan, name: str, device: Device) -> list[int]:
    """Those along which the value only repeats itself, although it is stored in full."""
    calls = _ancestors(plan, name, lambda call: not call.has_effects)
    try:
        tensor = formula_of(name, calls, plan, device)
    except Unsupported:
        return []
    point, strides = tensor.anywhere, plan.specs[name].strides
    free = with_foregone_tests(tensor[point]).free
    return [dim for dim, index in enumerate(point) if index.free and not index.free & free and strides[dim] != 0]


def _ancestors(plan: Plan, name: str, is_open: Callable[[Call], bool]) -> list[Call]:
    """The nearest calls that lead to a value, in their order."""
    calls: dict[int, Call] = {}
    wanted = [name]
    for each in wanted:
        place = plan.places.get(each)
        if place is None or place in calls or len(calls) == MOST_CALLS:
            continue
        if isinstance(call := plan.steps[place], Call) and is_open(call):
            calls[place] = call
            wanted += call.reads
    return [calls[place] for place in sorted(calls)]


def _is_foldable(call: Call, plan: Plan) -> bool:
    if not call.op.startswith("aten.") or call.has_effects or {*call.writes} - plan.specs.keys():
        return False
    shapes: list[Any] = [plan.specs[name].shape for name in call.writes]
    return all(all(isinstance(size, int) for size in shape) and math.prod(shape) <= LARGEST for shape in shapes)
