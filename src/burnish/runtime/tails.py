"""Keeps the steps that write large results out of a CUDA graph, whose results would have to be copied."""

from __future__ import annotations

from dataclasses import replace

from burnish.core.plan import Call, Launch, Plan, Ref
from burnish.core.sizes import is_size, spec_at, typical
from burnish.runtime import operators
from burnish.runtime.memory import span

LARGE_BYTES = 8 << 20  # from here on a copy takes longer than a launch
_MOST_LAUNCHES = 8


def split(plan: Plan) -> tuple[Plan, Plan] | None:
    """A head to replay, and a tail that takes its inputs and then its results, and returns nothing of the head's.

    None if no result is large and written near the end, or if the tail cannot read what lies in the head's arena.
    """
    working = [at for at, step in enumerate(plan.steps) if isinstance(step, Launch) or not step.is_view]
    earliest = working[-_MOST_LAUNCHES:][0] if len(working) > 2 * _MOST_LAUNCHES else len(plan.steps)
    sizes = typical(plan.symbols)
    births = {name: min(plan.places.get(each, -1) for each in operators.sources(plan, [name])) for name in plan.outputs}
    large = [name for name in plan.outputs if span(spec_at(plan.specs[name], sizes)) >= LARGE_BYTES]
    start = min((births[name] for name in large if births[name] >= earliest), default=None)
    if start is None:
        return None
    if not all(operators.takes_views(step) for step in plan.steps[start:] if isinstance(step, Call)):
        return None
    copies = {name: f"{name}__copy" for name in plan.outputs if births[name] < start}
    steps = (*plan.steps[start:], *(Call("aten.clone.default", (Ref(old),), {}, (new,)) for old, new in copies.items()))
    reads = dict.fromkeys(name for step in steps for name in step.reads if not is_size(name, plan))
    handed = tuple(name for name in reads if plan.places.get(name, start) < start)
    specs = {**plan.specs, **{new: plan.specs[old] for old, new in copies.items()}}
    outputs = tuple(copies.get(name, name) for name in plan.outputs)
    head = replace(plan, steps=plan.steps[:start], outputs=handed)
    return head, replace(plan, inputs=plan.inputs + handed, steps=steps, outputs=outputs, specs=specs)
