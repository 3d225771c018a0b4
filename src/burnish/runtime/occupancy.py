"""The memory that a plan's values fill if each is freed after its last use. PyTorch's workspaces are unknown here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from burnish.core.plan import Call, Plan, Step
from burnish.core.problem import Region
from burnish.runtime.hoist import hoist
from burnish.runtime.memory import span
from burnish.runtime.operators import aliased


@dataclass(frozen=True)
class Room:
    """What one place in a graph leaves to its region, if the whole is to stay within a limit."""

    bytes: int  # with the region's results, and these inputs for as long as it needs them
    spent: tuple[int, ...] = ()  # the positions of the inputs that the graph made, and reads no more

    def holds(self, plan: Plan) -> bool:
        return highest(hoist(plan)[1], [plan.inputs[position] for position in self.spent]) <= self.bytes


def highest(plan: Plan, inputs: Collection[str] = ()) -> int:
    """Beside its inputs, unless they are among these."""
    return max(_Occupancy(plan, plan.steps, inputs).heights, default=0)


def packed_bytes(plans: Sequence[Plan]) -> int:
    """How much less live plans would hold at most, if their work on weights alone were done beforehand."""
    return max(map(highest, plans), default=0) - max((highest(hoist(plan)[1]) for plan in plans), default=0)


def rooms(plan: Plan, parts: Sequence[Call | Region], limit: int) -> list[tuple[Region, Room]]:
    """For each region of a plan that was cut into these parts. Work on weights alone is left aside."""
    prepared = set(hoist(plan)[0].names())
    parts = [part for part in parts if not prepared.issuperset(part.writes)]
    occupancy, found = _Occupancy(plan, parts), []
    for at, (part, height) in enumerate(zip(parts, occupancy.heights, strict=True)):
        if isinstance(part, Region):
            spent = {n: name for n, name in enumerate(part.reads) if occupancy.last.get(name) == at}
            own = sum(span(plan.specs[name]) for name in (*part.writes, *spent.values()))
            found.append((part, Room(limit - height + own, tuple(spent))))
    return found


class _Occupancy:
    def __init__(self, plan: Plan, steps: Sequence[Step | Region], inputs: Collection[str] = ()) -> None:
        first = dict.fromkeys(inputs, 0)
        for at, step in enumerate(steps):
            if not (isinstance(step, Call) and aliased(step)):
                first |= {name: at for name in step.writes if name in plan.specs}
        last = dict.fromkeys(plan.outputs, len(steps))
        for at, step in reversed(list(enumerate(steps))):
            for name in (*step.reads, *step.writes):
                last.setdefault(name, at)
            for name in aliased(step) if isinstance(step, Call) else ():
                last[name] = max(last[each] for each in (name, *step.writes))
        self.last = {name: last.get(name, 0) for name in first}  # the step that ends each value with memory of its own
        changes = [0] * (len(steps) + 2)
        for name, start in first.items():
            changes[start] += (size := span(plan.specs[name]))
            changes[self.last[name] + 1] -= size
        self.heights = list(accumulate(changes[: len(steps)]))
