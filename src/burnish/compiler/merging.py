"""The reasons for which groups of calls become one: a prologue, a shared operand, a rewrite, or a chain."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from burnish.compiler.abreast import BRIEF
from burnish.compiler.chains import is_chain, is_narrow
from burnish.compiler.groups import MOST_READERS, Group, elements_of, region_of, source_of
from burnish.compiler.ir.index import product
from burnish.compiler.rewrite import CLEARLY_LESS, Rewritten, partners, rewritten
from burnish.core.device import Device
from burnish.core.plan import Call, Plan
from burnish.core.problem import Problem

NEAR = 3  # groups apart. From further off, a result would wait long in memory.


def joined_to_consumers(groups: list[Group]) -> list[Group]:
    """A group that only one other reads from moves into it. That makes prologues."""
    kept: list[Group] = []
    readers: dict[str, set[Group]] = {}
    for group in reversed(groups):
        consumers = {reader for call in group.calls for name in call.writes for reader in readers.get(name, ())}
        owner = consumers.pop() if len(consumers) == 1 else group
        if owner is not group and owner.can_take(group):
            owner.take(group)
        else:
            owner = group
            kept.append(group)
        for name in group.sources:
            readers.setdefault(name, set()).add(owner)
    return kept[::-1]


def joined_to_first_readers(plan: Plan, groups: list[Group], views: Mapping[str, Call]) -> list[Group]:
    """Elementwise work with several readers moves into the first, if that spares storing a largest result."""
    readers: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        for name in group.sources - group.writes:
            readers[name].append(group)
    products = (call for group in groups for call in group.calls if group.products.intersection(call.writes))
    stored = {source_of(name, views) for names in (plan.outputs, *(call.reads for call in products)) for name in names}
    places, kept = {group: at for at, group in enumerate(groups)}, []
    for guest in groups:
        others = {name: found for name in guest.writes if (found := [x for x in readers[name] if x is not guest])}
        host = min((found[0] for found in others.values()), key=places.__getitem__, default=None)
        spared = max((elements_of(name, plan) for name in others.keys() - stored if others[name] == [host]), default=0)
        pays = spared > BRIEF and all(spared >= elements_of(name, plan) for name in others)
        if host and pays and not (guest.matmuls or guest.widths) and host.can_take(guest):
            host.take(guest)
        else:
            kept.append(guest)
    return joined_to_consumers(kept) if len(kept) < len(groups) else kept  # a host may now have one reader


def joined_to_siblings(plan: Plan, groups: list[Group]) -> list[Group]:
    """Elementwise work joins an earlier group that reads a value of its size too, so that one kernel may do both."""
    readers = Counter(name for group in groups for name in group.sources - group.writes)
    line: list[Group] = []
    for guest in groups:
        line.append(guest)
        if not guest.lowered or guest.matmuls or guest.widths:
            continue
        size = max(elements_of(name, plan) for name in guest.writes)
        whole = {name for name in guest.sources if elements_of(name, plan) == size and readers[name] <= MOST_READERS}
        near = line[-NEAR - 1 :]
        for host in reversed(near[:-1]) if size > BRIEF else ():
            is_sibling = not whole.isdisjoint(host.sources - host.writes) and host.can_take(guest)
            if is_sibling and (merger := merged(near, [host, guest])):
                line[-NEAR - 1 :] = merger[1]
                break
    return line


def joined_for_rewrites(
    plan: Plan, groups: list[Group], needed: set[str], views: Mapping[str, Call], problem_of: Callable[[Plan], Problem]
) -> list[Group]:
    """Chains and siblings, where a rule clearly saves more on the whole than on its parts."""

    owners = {name: group for group in groups for name in group.writes}
    readers = Counter(name for group in groups for name in group.sources)

    def rewriting(group: Group, members: Sequence[Group]) -> Rewritten:
        inside = Counter(name for member in members for name in member.sources)
        outside = {name for name in group.writes if name in needed or readers[name] > inside[name]}
        return rewritten(problem_of(region_of(plan, group, outside, views).reference))

    for products in partners(plan):
        members = sorted(
            {owners[name] for name in products if name in owners and owners[name].matmuls}, key=groups.index
        )
        if merger := merged(groups, members):
            group, regrouped = merger
            whole = rewriting(group, members)
            if whole.joins and whole.work < CLEARLY_LESS * sum(rewriting(member, [member]).work for member in members):
                groups = regrouped
                owners |= dict.fromkeys(group.writes, group)
                readers.subtract(name for member in members for name in member.sources)
                readers.update(group.sources)
    return groups


def joined_in_chains(
    plan: Plan, groups: list[Group], needed: set[str], views: Mapping[str, Call], device: Device
) -> list[Group]:
    """A matmul that only one other reads moves into it, if they make one kernel. The largest go first."""
    writers = {name: group for group in groups for name in group.writes}
    readers: dict[Group, dict[Group, None]] = {group: {} for group in groups}
    for group in groups:
        for source in {writers[name] for name in group.sources if name in writers} - {group}:
            readers[source][group] = None
    links = [
        (inner, outer)
        for inner in groups
        for outer in readers[inner]
        if len(readers[inner]) == 1 and needed.isdisjoint(inner.writes) and _may_chain(inner, outer)
    ]
    read = needed.union(*(group.sources - group.writes for group in groups))
    joined: dict[Group, Group | None] = {}
    for inner, outer in sorted(links, key=lambda link: -_results(link[0])):
        if inner not in joined and outer not in joined:
            whole = Group([], True, epoch=outer.epoch)
            whole.take(inner)
            whole.take(outer)
            if is_chain(region_of(plan, whole, read & outer.writes, views).reference, device):
                joined |= {inner: None, outer: whole}
    return [kept for group in groups if (kept := joined.get(group, group))]


def _may_chain(inner: Group, outer: Group) -> bool:
    operands = inner.operands + outer.operands
    if not (inner.matmuls == outer.matmuls == 1 and len(operands) == 2 and inner.epoch == outer.epoch):
        return False
    # Plain layers of one width have little between them, and apart they are equal regions that are tuned once.
    is_batched = operands[0][0].rank > 2
    return is_narrow(operands) and _results(inner) * (3 if is_batched else 1) > _results(outer)


def _results(group: Group) -> int:
    ((a, b),) = group.operands
    return (product(a.shape[:-1]) * b.shape[-2]).typical


def merged(groups: list[Group], members: list[Group]) -> tuple[Group, list[Group]] | None:
    """These as one, and the groups with that in the last one's place or the first's. None if others lie between."""
    if len(members) < 2 or not all(member.lowered and member.epoch == members[0].epoch for member in members):
        return None
    whole = Group([], True, epoch=members[0].epoch)
    for member in members:
        whole.take(member)
    whole.sources -= whole.writes
    first, last = groups.index(members[0]), groups.index(members[-1])
    between = [group for group in groups[first:last] if group not in members]
    if not any(group.sources & whole.writes for group in between):
        return whole, [*groups[:first], *between, whole, *groups[last + 1 :]]
    if not any(group.writes & whole.sources for group in between):
        return whole, [*groups[:first], whole, *between, *groups[last + 1 :]]
    return None
