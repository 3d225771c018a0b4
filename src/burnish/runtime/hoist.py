"""Freezing: all work on weights alone moves into a plan that runs once."""

from __future__ import annotations

from dataclasses import replace

from burnish.core.plan import Call, Launch, Plan, Step, unpacks
from burnish.runtime.limits import extents
from burnish.runtime.operators import is_builtin, mutated, sources


def hoist(plan: Plan) -> tuple[Plan, Plan]:
    """Split a plan into `prepare` and `run`.

    `prepare` takes the weights. Its outputs are the weights of `run`, and follow the other inputs there.
    """
    changed = [name for step in plan.steps if isinstance(step, Call) for name in mutated(step)]
    private = sources(plan, [*plan.outputs, *changed])  # each call must have its own
    constant = set(plan.weights) - sources(plan, changed)
    early: list[Step] = []
    late: list[Step] = []
    for step in plan.steps:
        is_constant = constant.issuperset(step.reads) and private.isdisjoint(step.writes)
        if is_constant and _is_repeatable(step, plan) and not unpacks(step, plan):
            constant.update(step.writes)
            early.append(step)
        else:
            late.append(step)

    late = _blanks(plan, early, late) + late
    constant.difference_update(name for step in late for name in step.writes)
    needed = {name for step in late for name in step.reads}.union(plan.outputs)
    kept = tuple(name for name in plan.names() if name in needed and (name in constant or name in plan.weight_set))
    arguments = tuple(name for name in plan.inputs if name not in plan.weight_set)
    prepare = Plan(plan.weights, tuple(early), kept, plan.specs, plan.weights)
    run = replace(plan, inputs=arguments + kept, steps=tuple(late), weights=kept)
    return prepare.pruned(), run.renamed({})


def _blanks(plan: Plan, early: list[Step], late: list[Step]) -> list[Step]:
    """The steps that make, out of nothing, what a late launch resumes. To do them again is cheaper than to copy."""
    resumed = sources(plan, [old for step in late if isinstance(step, Launch) for _, old in step.resumed])
    made: set[str] = set()
    steps: list[Step] = []
    for step in early:
        is_blank = isinstance(step, Call) and is_builtin(step) and made.issuperset(step.reads)
        if is_blank and resumed.intersection(step.writes):
            made.update(step.writes)
            steps.append(step)
    return steps


def _is_repeatable(step: Step, plan: Plan) -> bool:
    """Whether the same operands give the same results at every call."""
    specs = [plan.specs[name] for name in step.writes if name in plan.specs]
    if any(isinstance(size, str) for spec in specs for size in spec.shape + spec.strides):
        return False
    if isinstance(step, Launch):
        return not any(isinstance(size, str) for size in (*extents(step.grid), *step.sizes))
    return not step.has_effects
