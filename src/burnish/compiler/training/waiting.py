"""Puts off a product whose operand is computed again, until the backward pass has the same values at hand.

A weight's gradient needs its layer's input, such as a norm's result. The norm's own backward pass comes a little later
and starts from the same saved values, so one kernel can do both, and nothing between them is stored.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from burnish.compiler.projections import is_heavy
from burnish.core.joint import following
from burnish.core.plan import Call, Plan

MOST_PASSED = 6  # other products. All that while, its other operand stays in memory.


def with_products_waiting(backward: Plan, tangents: Iterable[str]) -> Plan:
    calls = [step for step in backward.steps if isinstance(step, Call)]
    if any(call.has_effects for call in calls):  # they would lose their order
        return backward
    gradients = following(backward, tangents)
    again = {name: call for call in calls if not is_heavy(call) for name in call.writes if name not in gradients}
    for product in [call for call in calls if is_heavy(call) and not gradients.isdisjoint(call.reads)]:
        if shared := _readings_of(_behind(product.reads, again), again):
            calls = _put_off(product, calls, shared, gradients)
    return replace(backward, steps=tuple(calls))


def _behind(names: Iterable[str], again: dict[str, Call]) -> set[str]:
    """The values that are computed again for these, since the last product."""
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) in again and name not in found:
            found.add(name)
            waiting += again[name].reads
    return found


def _readings_of(names: Collection[str], again: dict[str, Call]) -> set[str]:
    """Those that take memory, and all views of them."""
    found = {name for name in names if not again[name].is_view}
    for name, call in again.items():
        found.update([name] * (call.is_view and call.reads[0] in found))
    return found


def _put_off(product: Call, calls: list[Call], shared: set[str], gradients: set[str]) -> list[Call]:
    """With all that follows from it, to behind the next work on a gradient and one of the `shared` values."""
    start = next(at for at, call in enumerate(calls) if call is product)
    moved, passed, late, has_met = [product], list[Call](), set(product.writes), False
    for call in calls[start + 1 :]:
        if is_heavy(call) and (has_met or sum(map(is_heavy, passed)) == MOST_PASSED):
            break
        is_late = not late.isdisjoint(call.reads)
        late.update(call.writes * is_late)
        (moved if is_late else passed).append(call)
        has_met |= not (is_late or is_heavy(call) or shared.isdisjoint(call.reads) or gradients.isdisjoint(call.reads))
    return [*calls[:start], *passed, *moved, *calls[start + len(passed) + len(moved) :]] if has_met else calls
