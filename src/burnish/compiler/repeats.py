"""Does once what a graph does several times, such as the activation of a condition that every layer is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from burnish.compiler.lower import buffer_of
from burnish.core.plan import Call, Launch, Plan, Ref

SUMMARY = 16  # times fewer elements
MOST_PARTS = 8  # each element of a `cat` tests them all, which with more takes longer than to move it


def without_repeats(plan: Plan) -> Plan:
    """Only calls that share a computed operand become one.

    What each layer makes anew from inputs or from nothing, as it may a mask, can be made in its reader's own kernel.
    """
    calls = [step for step in plan.steps if isinstance(step, Call)]
    returned = returned_memory(plan, calls)
    firsts: dict[str, Call] = {}
    equals: dict[str, str] = {}  # for a value, the first that is equal to it
    computed: dict[str, str] = {}  # for a computed value and each view of it, that value
    dropped: dict[str, str] = {}
    steps = []
    for call in calls:
        call = call.renamed(lambda name: dropped.get(name, name))
        like = call.renamed(lambda name: equals.get(name, name))
        first = firsts.setdefault(repr((like.op, like.args, like.kwargs)), call)
        if first is not call and _repeats(call, first, plan):
            equals.update(zip(call.writes, first.writes, strict=True))
            own, others = ({computed[name] for name in each.reads if name in computed} for each in (call, first))
            if own & others and not call.is_view and returned.isdisjoint(call.writes):
                dropped.update(zip(call.writes, first.writes, strict=True))
                continue
        if not call.is_view or call.reads[0] in computed:
            computed |= {name: computed[call.reads[0]] if call.is_view else name for name in call.writes}
        steps.append(call)
    return replace(plan, steps=tuple(steps)).pruned() if dropped else plan


def without_repeated_launches(plan: Plan) -> Plan:
    """Equal regions may each work out the same from a value that they share, as attention does from its mask."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    kept = returned_memory(plan, calls).union(*(call.reads for call in calls))  # PyTorch may write to what it is given
    firsts: dict[object, Launch] = {}
    dropped: dict[str, str] = {}
    steps = []
    for step in plan.steps:
        step = step.renamed(lambda name: dropped.get(name, name)) if not dropped.keys().isdisjoint(step.reads) else step
        if isinstance(step, Call) and step.operator._schema.is_mutable:
            firsts.clear()
        elif isinstance(step, Launch) and kept.isdisjoint(step.writes):
            specs = tuple(plan.specs[name] for name in step.writes)
            first = firsts.setdefault((step.kernel, step.reads, step.sizes, step.grid, specs), step)
            if first is not step and _is_summary(step, plan):
                dropped.update(zip(step.writes, first.writes, strict=True))
                continue
        steps.append(step)
    return replace(plan, steps=tuple(steps)).renamed({}) if dropped else plan


def _is_summary(launch: Launch, plan: Plan) -> bool:
    """Whether its results take little room beside what it reads, since they must now be kept for longer."""

    def room(names: Sequence[str]) -> int:
        return sum(buffer_of(plan, name).elements.typical for name in names)

    is_plain = not (launch.resumed or launch.zeroed)
    return is_plain and SUMMARY * room(launch.writes) <= room(launch.reads)


def with_short_joins(plan: Plan) -> Plan:
    """A long `cat` that begins with all the parts of an earlier one reads that one in their place."""
    known: dict[tuple[object, ...], tuple[Ref, tuple[Ref, ...]]] = {}  # a result, and the parts that now make it
    lengths: set[int] = set()  # that its keys have, in parts
    steps = []
    for call in plan.steps:
        if isinstance(call, Call) and call.op == "aten.cat.default" and call.writes[0] in plan.specs:
            whole, *rest = call.args
            way, parts = repr((rest, call.kwargs, plan.specs[call.writes[0]].dtype)), whole
            if length := max((n for n in lengths if 1 < n < len(whole) and (way, *whole[:n]) in known), default=0):
                earlier, its_parts = known[way, *whole[:length]]
                is_short = len(its_parts) + len(whole) - length <= MOST_PARTS
                parts = (*(its_parts if is_short else [earlier]), *whole[length:])
            known[way, *whole] = Ref(call.writes[0]), parts
            lengths.add(len(whole))
            call = call if parts == whole else replace(call, args=(parts, *rest))
        steps.append(call)
    return plan if tuple(steps) == plan.steps else replace(plan, steps=tuple(steps))


def _repeats(call: Call, first: Call, plan: Plan) -> bool:
    specs = [[plan.specs.get(name) for name in each.writes] for each in (call, first)]
    return call.op.startswith("aten.") and not call.has_effects and specs[0] == specs[1] and None not in specs[0]


def returned_memory(plan: Plan, calls: Sequence[Call]) -> set[str]:
    """The results, and what they are views of. Eager gives each its own memory."""
    names = set(plan.outputs)
    for call in reversed(calls):
        names.update(call.reads[:1] if call.is_view and names.intersection(call.writes) else ())
    return names
