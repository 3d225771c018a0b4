"""Drops copies that only put a value back as it lay, as when it is made contiguous by heads and then by tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from burnish.compiler.groups import CUTS
from burnish.compiler.keyed import Keyed
from burnish.compiler.known import constant, value_of
from burnish.compiler.layout import Order
from burnish.compiler.repeats import returned_memory
from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref


class _Origin(NamedTuple):
    first: str  # the earliest value with the same elements
    order: Order  # of its dimensions
    was_copied: bool  # on the way from that


def without_needless_copies(plan: Plan) -> Plan:
    """A `where` that is known to choose its first operand throughout counts as a copy."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    returned, borrowed = returned_memory(plan, calls), _not_to_be_viewed(plan, calls)
    origins: dict[str, _Origin] = {}
    steps = []
    for call in calls:
        if moved := _moved(call, plan):
            (source, own), (name,) = moved, call.writes
            first, earlier, was_copied = origins.get(source, (source, sorted(own), False))
            order, is_choice = tuple(earlier[dim] for dim in own), kind_of(call) == "where"
            origins[name] = _Origin(first, order, was_copied or not call.is_view)
            is_needless = not call.is_view and (was_copied or is_choice) and _lie_alike(plan, name, first, order)
            if is_needless and name not in returned and first not in borrowed:
                call = Call("aten.permute.default", (Ref(first), order), {}, call.writes, call.origin)
            elif is_choice and _lie_alike(plan, name, source, own):
                call = Call("aten.clone.default", (Ref(source),), {}, call.writes, call.origin)
        steps.append(call)
    return plan if steps == calls else replace(plan, steps=tuple(steps)).pruned()


def _not_to_be_viewed(plan: Plan, calls: Sequence[Call]) -> set[str]:
    """An input may be written to at the end, and a part of a value may start where a wider type cannot."""
    names = set(plan.inputs)
    for call in calls:
        if call.is_view and (call.reads[0] in names or kind_of(call) in CUTS):
            names.update(call.writes)
    return names


def _moved(call: Call, plan: Plan) -> tuple[str, Order] | None:
    """The value whose elements it has, and the dimension of that for each of its own."""
    kind = kind_of(call)
    if kind not in ("clone", "permute", "transpose", "where") or not plan.specs.keys() >= {*call.reads, *call.writes}:
        return None
    source, result = call.args[1 if kind == "where" else 0], plan.specs[call.writes[0]]
    order = list(range(len(result.shape)))
    if kind == "where":
        is_whole = isinstance(source, Ref) and replace(plan.specs[source.name], strides=result.strides) == result
        maker = is_whole and constant(plan, call.args[0].name)
        return (source.name, tuple(order)) if maker and _is_all_true(Keyed(maker.key, maker)) else None
    if kind == "permute":
        order = [order[dim] for dim in call.args[1]]
    elif kind == "transpose" and order:
        one, other = call.args[1:]
        order[one], order[other] = order[other], order[one]
    return source.name, tuple(order)


@lru_cache(64)
def _is_all_true(maker: Keyed[Plan]) -> bool:
    return (value := value_of(maker.value)) is not None and bool(value.all())


def _lie_alike(plan: Plan, name: str, first: str, order: Order) -> bool:
    return plan.specs[name].strides == tuple(plan.specs[first].strides[dim] for dim in order)
