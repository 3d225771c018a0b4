"""Puts off a product whose operand is computed again, until the backward pass has the same values at hand.

A weight's gradient needs its layer's input, such as a norm's result. The norm's own backward pass comes a little later
and starts from the same saved values, so one kernel can do both, and nothing between them is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from burnish.compiler.groups import elements_of, source_of
from burnish.compiler.projections import is_heavy
from burnish.core.joint import following
from burnish.core.plan import Call, Plan

MOST_PASSED = 6  # other products. All that while, its other operand stays in memory.


def with_products_waiting(backward: Plan, tangents: Iterable[str]) -> Plan:
    calls = [step for step in backward.steps if isinstance(step, Call) and not step.has_effects]
    if len(calls) < len(backward.steps):  # the others would lose their order
        return backward
    gradients = following(backward, tangents)
    views = {name: call for call in calls if call.is_view for name in call.writes}
    light = (call for call in calls if not (call.is_view or is_heavy(call)))
    again = {name: call for call in light for name in call.writes if name not in gradients}

    def meets(shared: set[str], call: Call) -> bool:
        return not gradients.isdisjoint(call.reads) and any(source_of(name, views) in shared for name in call.reads)

    for product in [call for call in calls if is_heavy(call) and not gradients.isdisjoint(call.reads)]:
        # One that reads only some rows is a chunk's, which must be done with before the next is made.
        whole = (x for x in product.reads if elements_of(x, backward) >= elements_of(source_of(x, views), backward))
        if shared := _behind(whole, again, views):
            _put_off(product, calls, partial(meets, shared))
    return replace(backward, steps=tuple(calls))


def _behind(names: Iterable[str], again: Mapping[str, Call], views: Mapping[str, Call]) -> set[str]:
    """The values that are computed again for these, since the last product."""
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := source_of(waiting.pop(), views)) in again and name not in found:
            found.add(name)
            waiting += again[name].reads
    return found


def _put_off(product: Call, calls: list[Call], is_awaited: Callable[[Call], bool]) -> None:
    """With all that follows from it, to behind the next run of light calls of which one is awaited."""
    start = next(at for at, call in enumerate(calls) if call is product)
    moved, passed, late, has_come = [product], list[Call](), set(product.writes), False
    for call in calls[start + 1 :]:
        if is_heavy(call) and (has_come or sum(map(is_heavy, passed)) == MOST_PASSED):
            break
        if late.isdisjoint(call.reads):
            passed.append(call)
            has_come = has_come or (not is_heavy(call) and is_awaited(call))
        else:
            moved.append(call)
            late.update(call.writes)
    if has_come:
        calls[start : start + len(passed) + len(moved)] = [*passed, *moved]
