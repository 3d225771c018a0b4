"""Cuts a graph into regions, and puts it together again.

A region is one matmul with its prologue and epilogue, or a cluster of elementwise operations and reductions. It is
the unit of tuning, and may take several kernels. Views belong to no region: each one copies those that it reads.
Products share a region only where they make one kernel, or where a rewrite needs them together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from burnish.compiler.chains import is_chain, is_narrow
from burnish.compiler.ir.index import product
from burnish.compiler.lower import Lowering, lower_alone
from burnish.compiler.lower.site import Tensor
from burnish.compiler.recurrent_loops import rolled
from burnish.compiler.rewrite import CLEARLY_LESS, Rewritten, partners, rewritten
from burnish.compiler.scalars import with_scalars_on
from burnish.compiler.spellings import has_spelling
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, Step
from burnish.core.problem import Problem, Region

# Past this, fusing saves little more, and kernels grow slow to compile.
MOST_CALLS = 48
_SPELLED = 3  # the matmuls that a call with a spelling counts as: more than a chain's, so that it stays alone


@dataclass(eq=False)
class _Group:
    calls: list[Call]
    lowered: bool
    matmuls: int = 0
    epoch: int = 0  # how many calls that write to an argument come before it
    sources: set[str] = field(default_factory=set)  # what it reads, seen through views
    is_loop: bool = False  # then it is complete
    operands: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # of its matmuls

    @property
    def writes(self) -> set[str]:
        return {name for call in self.calls for name in call.writes}

    def can_take(self, other: _Group) -> bool:
        has_room = not (self.matmuls and other.matmuls) and self.matmuls + other.matmuls < _SPELLED
        fits = has_room and len(self.calls) + len(other.calls) <= MOST_CALLS
        is_open = self.lowered and other.lowered and not (self.is_loop or other.is_loop)
        return is_open and self.epoch == other.epoch and fits

    def take(self, other: _Group) -> None:
        self.calls += other.calls
        self.matmuls += other.matmuls
        self.sources |= other.sources
        self.operands += other.operands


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
    groups, views = _grown_forwards(plan, device, lower_matmuls, loops)
    groups = _joined_to_consumers(groups)
    needed = {_source(name, views) for name in plan.outputs}
    if rewrites and lower_matmuls:
        groups = _joined_for_rewrites(plan, groups, needed, views, partial(Problem, device=device, frozen=frozen))
    if chains and lower_matmuls:
        groups = _joined_in_chains(plan, groups, needed, views, device)
    parts: list[Call | Region] = []
    for group in reversed(groups):
        parts.append(_region(plan, group, needed, views) if group.lowered else group.calls[0])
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
    return replace(plan, steps=tuple(steps), specs=specs).renamed({})


def in_place_of(region: Region, plan: Plan, taken: Collection[str] = ()) -> Plan:
    """A plan for the region, in the names of the graph around it. Its own values get none that is `taken`."""
    prefix = f"{region.writes[0]}_"
    while any(prefix + name in taken for name in plan.names()):
        prefix += "_"
    names = {name: prefix + name for name in plan.names()}
    names.update(zip(plan.inputs + plan.outputs, region.reads + region.writes, strict=True))
    return plan.renamed(names)


def _grown_forwards(
    plan: Plan, device: Device, lower_matmuls: bool, loops: Sequence[Sequence[Call]]
) -> tuple[list[_Group], dict[str, Call]]:
    """Each call joins the latest group that it reads from, if it can. That makes epilogues, in a valid order."""
    used = {name for step in plan.steps for name in step.reads} | set(plan.outputs)
    pinned = _addressed_directly(plan)
    groups: list[_Group] = []
    views: dict[str, Call] = {}
    writer: dict[str, int] = {}
    lowerings: dict[str, Lowering | None] = {}  # a model's layers repeat the same calls
    epoch = 0
    free = (loop for loop in loops if pinned.isdisjoint(name for call in loop for name in call.writes))
    loop_of = {id(call): loop for loop in free for call in loop}
    for call in plan.steps:
        assert isinstance(call, Call)
        if loop := loop_of.get(id(call)):
            if call is loop[0]:
                groups.append(_whole_loop(loop, views, epoch))
                writer.update(dict.fromkeys(groups[-1].writes, len(groups) - 1))
            continue
        if (likeness := _likeness(call, plan, used)) not in lowerings:
            lowerings[likeness] = lower_alone(call, plan, used, device)
        alone = None if pinned.intersection(call.writes) else lowerings[likeness]
        if alone is not None and call.is_view:
            views.update(dict.fromkeys(call.writes, call))
            continue
        matmuls = alone.products if alone else 0
        lowered = alone is not None and matmuls <= 2 * lower_matmuls
        if lower_matmuls and has_spelling(call, plan, used) and not pinned.intersection(call.writes):
            matmuls, lowered = _SPELLED, True
        epoch += call.operator._schema.is_mutable
        new = _Group([call], lowered, matmuls, epoch, {_source(name, views) for name in call.reads})
        new.operands += alone.matmuls if alone and lowered else ()
        latest = max((writer[name] for name in new.sources if name in writer), default=None)
        if latest is not None and not matmuls and groups[latest].can_take(new):
            groups[latest].take(new)
        else:
            latest = len(groups)
            groups.append(new)
        writer.update(dict.fromkeys(call.writes, latest))
    return groups, views


def _whole_loop(loop: Sequence[Call], views: dict[str, Call], epoch: int) -> _Group:
    """Its views join the others."""
    views.update({name: call for call in loop if call.is_view for name in call.writes})
    calls = [call for call in loop if not call.is_view]
    sources = {_source(name, views) for call in calls for name in call.reads}
    return _Group(calls, lowered=True, epoch=epoch, sources=sources, is_loop=True)


def _likeness(call: Call, plan: Plan, used: Collection[str]) -> str:
    """Equal for calls that differ only in the names of their tensors."""
    names = {name: f"v{number}" for number, name in enumerate(call.reads + call.writes) if name in plan.specs}
    renamed = call.renamed(lambda name: names.get(name, name))
    return repr((renamed, [plan.specs[name] for name in names], [name in used for name in call.writes]))


def _addressed_directly(plan: Plan) -> set[str]:
    """What `as_strided` reaches. Its offsets count from the start of a storage that only PyTorch lays out alike."""
    names: set[str] = set()
    for call in reversed(plan.steps):
        if isinstance(call, Call) and ("as_strided" in call.op or (call.is_view and names.intersection(call.writes))):
            names.add(call.reads[0])
    return names


def _joined_to_consumers(groups: list[_Group]) -> list[_Group]:
    """A group that only one other reads from moves into it. That makes prologues."""
    kept: list[_Group] = []
    readers: dict[str, set[_Group]] = {}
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


def _joined_for_rewrites(
    plan: Plan, groups: list[_Group], needed: set[str], views: Mapping[str, Call], problem_of: Callable[[Plan], Problem]
) -> list[_Group]:
    """Chains and siblings, where a rule clearly saves more on the whole than on its parts."""

    owners = {name: group for group in groups for name in group.writes}
    readers = Counter(name for group in groups for name in group.sources)

    def rewriting(group: _Group, members: Sequence[_Group]) -> Rewritten:
        inside = Counter(name for member in members for name in member.sources)
        outside = {name for name in group.writes if name in needed or readers[name] > inside[name]}
        return rewritten(problem_of(_region(plan, group, outside, views).reference))

    for products in partners(plan):
        members = sorted(
            {owners[name] for name in products if name in owners and owners[name].matmuls}, key=groups.index
        )
        if merger := _merged(groups, members):
            group, merged = merger
            whole = rewriting(group, members)
            if whole.joins and whole.work < CLEARLY_LESS * sum(rewriting(member, [member]).work for member in members):
                groups = merged
                owners |= dict.fromkeys(group.writes, group)
                readers.subtract(name for member in members for name in member.sources)
                readers.update(group.sources)
    return groups


def _joined_in_chains(
    plan: Plan, groups: list[_Group], needed: set[str], views: Mapping[str, Call], device: Device
) -> list[_Group]:
    """A matmul that only one other reads moves into it, if they make one kernel. The largest go first."""
    writers = {name: group for group in groups for name in group.writes}
    readers: dict[_Group, dict[_Group, None]] = {group: {} for group in groups}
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
    joined: dict[_Group, _Group | None] = {}
    for inner, outer in sorted(links, key=lambda link: -_results(link[0])):
        if inner not in joined and outer not in joined:
            whole = _Group([], True, epoch=outer.epoch)
            whole.take(inner)
            whole.take(outer)
            if is_chain(_region(plan, whole, read & outer.writes, views).reference, device):
                joined |= {inner: None, outer: whole}
    return [kept for group in groups if (kept := joined.get(group, group))]


def _may_chain(inner: _Group, outer: _Group) -> bool:
    operands = inner.operands + outer.operands
    if not (inner.matmuls == outer.matmuls == 1 and len(operands) == 2 and inner.epoch == outer.epoch):
        return False
    return is_narrow(operands) and 2 * _results(inner) >= _results(outer)


def _results(group: _Group) -> int:
    ((a, b),) = group.operands
    return (product(a.shape[:-1]) * b.shape[-2]).typical


def _merged(groups: list[_Group], members: list[_Group]) -> tuple[_Group, list[_Group]] | None:
    """These as one, and the groups with that in the last one's place or the first's. None if others lie between."""
    if len(members) < 2 or not all(member.lowered and member.epoch == members[0].epoch for member in members):
        return None
    whole = _Group([], True, epoch=members[0].epoch)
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


def _region(plan: Plan, group: _Group, needed: set[str], views: Mapping[str, Call]) -> Region:
    reads = (name for call in group.calls for name in call.reads)
    members = {plan.places[call.writes[0]]: call for call in group.calls + _views_behind(reads, views)}
    calls = tuple(members[place] for place in sorted(members))
    written = [name for call in calls for name in call.writes]
    inputs = tuple(dict.fromkeys(n for call in calls for n in call.reads if n not in written and n in plan.specs))
    outputs = tuple(name for name in written if name in needed)
    weights = tuple(name for name in inputs if name in plan.weight_set)
    reference = replace(plan, inputs=inputs, steps=calls, outputs=outputs, weights=weights)
    return Region(reference.canonical(), inputs, outputs)


def _with_views(
    parts: Iterable[Call | Region], outputs: Sequence[str], views: Mapping[str, Call]
) -> tuple[Call | Region, ...]:
    """Each view that PyTorch still needs, just before its first use."""
    result: list[Call | Region] = []
    waiting = dict(views)

    def make(names: Iterable[str]) -> None:
        for call in _views_behind(names, waiting):
            result.append(call)
            for name in call.writes:
                del waiting[name]

    for part in parts:
        make(part.reads)
        result.append(part)
    make(outputs)
    return tuple(result)


def _views_behind(names: Iterable[str], views: Mapping[str, Call]) -> list[Call]:
    """The views that make these values, each after its own source."""
    found: dict[int, Call] = {}
    for name in names:
        chain = []
        while name in views:
            chain.append(views[name])
            name = views[name].reads[0]
        found.update((id(call), call) for call in reversed(chain))
    return list(found.values())


def _source(name: str, views: Mapping[str, Call]) -> str:
    while name in views:
        name = views[name].reads[0]
    return name
