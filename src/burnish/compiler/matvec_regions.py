"""Regions for products of a matrix and one vector, which take as long as reading the matrix.

Whatever else such a kernel does is free, and another kernel is not. So products of one vector share a region, and a
norm of that vector goes with them, for each program to work out again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Set

from burnish.compiler.groups import MOST_CALLS, Group, source_of, vector_of
from burnish.compiler.merging import joined_to_consumers, merged
from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan

MOST_SIBLINGS = 4
_BEFORE_A_NORM = ("_to_copy", "pow", "mul", "abs")  # as cheap to repeat as to load

Views = Mapping[str, Call]


def joined_around_vectors(plan: Plan, groups: list[Group], needed: Set[str], views: Views) -> list[Group]:
    if not any(group.streams for group in groups):
        return groups
    groups = joined_to_consumers(_with_siblings_joined(plan, groups, views))
    readers: dict[str, set[Group]] = defaultdict(set)
    for group in groups:
        for name in group.sources - group.writes:
            readers[name].add(group)
    for group in (group for group in groups if group.lowered and group.widths and not group.is_loop):
        width, norm = _last_norm(group, plan, views, {name for name in group.writes if readers[name]} | needed)
        made = {name for call in norm for name in call.writes}
        takers = [*set[Group]().union(*(readers[name] for name in made))]
        if len(takers) == 1 and needed.isdisjoint(made) and _can_repeat(takers[0], group, width):
            group.calls = [call for call in group.calls if call.writes[0] not in made]
            group.sources = _sources(group.calls, views)
            takers[0].calls += norm
            takers[0].sources |= _sources(norm, views)
    return [group for group in groups if group.calls]


def _with_siblings_joined(plan: Plan, groups: list[Group], views: Views) -> list[Group]:
    siblings: dict[str, list[Group]] = defaultdict(list)
    for group in (group for group in groups if group.streams and len(group.operands) == 1):
        for vector in filter(None, (vector_of(call, plan) for call in group.calls)):
            siblings[source_of(vector, views)].append(group)
    for members in siblings.values():
        is_few = len(members) <= MOST_SIBLINGS and sum(len(member.calls) for member in members) <= MOST_CALLS
        if is_few and (merger := merged(groups, members)):
            whole, groups = merger
            whole.matmuls = 1  # so that it can still take a prologue
    return groups


def _last_norm(group: Group, plan: Plan, views: Views, read_outside: Set[str]) -> tuple[int, list[Call]]:
    """The group's last reduction, with all that follows from it and what is worked out from one value only for it.

    First comes the number of elements that it reduces. There are no calls if a product is among them.
    """
    calls = sorted(group.calls, key=lambda call: plan.places[call.writes[0]])
    reads = {call.writes[0]: _sources([call], views) for call in calls}
    last = next(call for call in reversed(calls) if call.writes[0] in group.widths)
    taken = set(last.writes)
    for call in calls:
        taken.update(call.writes if reads[call.writes[0]] & taken else ())
    for call in reversed(calls):
        users = {name for name, sources in reads.items() if sources.intersection(call.writes)}
        is_private = users and users <= taken and read_outside.isdisjoint(call.writes)
        is_light = kind_of(call) in _BEFORE_A_NORM and len(reads[call.writes[0]]) == 1
        taken.update(call.writes if is_private and is_light else ())
    norm = [call for call in calls if call.writes[0] in taken]
    return group.widths[last.writes[0]], [] if taken & group.products else norm


def _can_repeat(taker: Group, giver: Group, width: int) -> bool:
    """Whether its products all sum over just so many elements, of one vector for the whole batch."""
    is_alike = all(a.shape[-1].constant == width and a.shape[0].high == 1 for a, _ in taker.operands)
    return taker.streams and is_alike and taker.epoch == giver.epoch


def _sources(calls: list[Call], views: Views) -> set[str]:
    return {source_of(name, views) for call in calls for name in call.reads}
