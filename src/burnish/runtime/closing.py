"""Writes a plan's new state onto its inputs in a few calls. A network of batch norms ends in three copies for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from burnish.core.plan import Call, Plan, Ref, Step
from burnish.runtime.operators import sources

CLOSING = "aten.copy_.default"


def with_copies_together(plan: Plan) -> Plan:
    """The copies at a plan's end become one call for each type. The guards see to it that no targets overlap."""
    inputs, outputs, first = set(plan.inputs), set(plan.outputs), len(plan.steps)
    while first and _is_closing(plan.steps[first - 1], inputs):
        first -= 1
    copies = plan.steps[first:]
    targets = {copy.reads[0] for copy in copies}
    kinds: dict[object, list[Step]] = defaultdict(list)
    for copy in copies:
        old, new = plan.specs[copy.reads[0]], plan.specs.get(copy.reads[-1])
        if old == new and len(copy.reads) == 2 and outputs.isdisjoint(copy.writes):
            kinds[old.dtype, old.device].append(copy)
    bunches = [bunch for bunch in kinds.values() if len(bunch) > 1]
    if not bunches or len(targets) < len(copies):
        return plan
    read = sources(plan, (name for copy in copies for name in copy.reads[1:]))
    if not targets.isdisjoint(read):  # then their order counts
        return plan
    taken = {copy.writes for bunch in bunches for copy in bunch}
    rest = (copy for copy in copies if copy.writes not in taken)
    return replace(plan, steps=(*plan.steps[:first], *rest, *map(_together, bunches)))


def _is_closing(step: Step, inputs: Collection[str]) -> bool:
    return isinstance(step, Call) and step.op == CLOSING and step.reads[0] in inputs


def _together(copies: list[Step]) -> Call:
    targets, values = (tuple(Ref(copy.reads[side]) for copy in copies) for side in (0, 1))
    return Call("aten._foreach_copy_.default", (targets, values), {}, ())
