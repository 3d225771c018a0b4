"""Finds the resumed writes and the sums that need no copy, because nothing else needs the old value."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from burnish.core.plan import Call, Launch, Plan, Ref, Step
from burnish.runtime import operators
from burnish.runtime.closing import CLOSING
from burnish.runtime.memory import span

ADDING = "aten.addmm.dtype"  # a product of 16-bit operands, to a wider sum


def in_place(plan: Plan, is_checked: bool = False) -> Plan:
    """The plan with each such write under the old value's name, which is then written more than once.

    An input is updated in place if the plan would end by copying the new value onto it. In a check, a kernel may write
    only to memory that came from the check's allocator.
    """
    if not any(isinstance(step, Launch) and step.resumed for step in plan.steps):
        return plan
    buffers = _buffers(plan)
    owned = _owned(plan, is_checked)
    readers = [*(step.reads for step in plan.steps), plan.outputs]
    last = {buffer: index for index, reads in enumerate(readers) for name in reads for buffer in buffers.get(name, ())}
    closings = {} if is_checked else _closings(plan, buffers)
    names: dict[str, str] = {}
    for index, step in enumerate(plan.steps):
        if isinstance(step, Call):
            continue
        for new, old in step.resumed:
            others = [*step.tensors, *(other for write, other in step.resumed if write != new)]
            is_alone = all(buffers[old].isdisjoint(buffers[other]) for other in others)
            if (old, new) in closings:
                later = (name for reads in readers[index + 1 : closings[old, new]] for name in reads)
                is_spent = not any(old in buffers.get(name, ()) for name in later)
            else:
                is_spent = old in owned and all(last[buffer] == index for buffer in buffers[old])
            if is_alone and is_spent:
                names[new] = names.get(old, old)
    return replace(plan.renamed(names), specs=plan.specs)


def running_totals(plan: Plan) -> set[str]:
    """The sums of products that nothing reads but the product which is added next. That may be added in place."""
    products = [step for step in plan.steps if isinstance(step, Call) and step.op in ("aten.mm.dtype", ADDING)]
    readings = Counter([*plan.outputs, *(name for step in plan.steps for name in step.reads)])
    made = {call.writes[0] for call in products}
    sums = ((call.args[0].name, call) for call in products if call.op == ADDING)
    return {
        total
        for total, call in sums
        if total in made and readings[total] == 1 and Ref(total) not in call.args[1:]
        if total in plan.specs and plan.specs[total] == plan.specs.get(call.writes[0])
    }


def written_back(plan: Plan, reference: Plan) -> Plan:
    """As it would run in a model that keeps its updates: an input that the reference updates takes the new value."""
    updates = {
        (reference.inputs.index(call.reads[0]), reference.outputs.index(call.writes[0]))
        for call in reference.steps
        if isinstance(call, Call) and call.op == "aten.index_copy.default"
        if call.reads[0] in set(reference.inputs) - reference.weight_set and call.writes[0] in reference.outputs
    }
    resumed = {pair for step in plan.steps if isinstance(step, Launch) for pair in step.resumed}
    olds = {new: old for at, to in sorted(updates) if (new := plan.outputs[to], old := plan.inputs[at]) in resumed}
    if len(set(olds.values())) < len(olds) or not olds:
        return plan
    copies = (Call(CLOSING, (Ref(old), Ref(new)), {}, (f"{new}__back",)) for new, old in olds.items())
    return replace(plan, steps=(*plan.steps, *copies), outputs=tuple(olds.get(name, name) for name in plan.outputs))


def _closings(plan: Plan, buffers: dict[str, set[str]]) -> dict[tuple[str, str], int]:
    """The places of the steps that write a value, which is no result, back to an input."""
    returned = set[str]().union(*(buffers.get(name, ()) for name in plan.outputs))
    return {
        (step.reads[0], step.reads[-1]): index
        for index, step in enumerate(plan.steps)
        if isinstance(step, Call) and step.op == CLOSING
        if step.reads[0] in plan.inputs and step.reads[-1] not in returned
    }


def _buffers(plan: Plan) -> dict[str, set[str]]:
    """For each value, itself and all that it may be a view of."""
    buffers = {name: {name} for name in plan.names()}
    for step in plan.steps:
        for source in operators.aliased(step) if isinstance(step, Call) else ():
            for name in step.writes:
                buffers[name] |= buffers.get(source, set())
    return buffers


def _owned(plan: Plan, is_checked: bool) -> set[str]:
    """The values that fill memory which the plan itself has made, as a copy of them would."""
    owned: set[str] = set()
    for step in plan.steps:
        if isinstance(step, Call) and step.is_view:
            if (base := step.reads[0]) in owned and "as_strided" not in step.op:
                whole = span(plan.specs[base])
                owned.update(name for name in step.writes if name in plan.specs and span(plan.specs[name]) == whole > 0)
        elif _allocates(step, is_checked):
            owned.update(name for name in step.writes if name in plan.specs)
    return owned


def _allocates(step: Step, is_checked: bool) -> bool:
    if isinstance(step, Launch) or operators.is_empty(step):
        return True
    return not is_checked and operators.borrows(step) and not operators.aliased(step)
