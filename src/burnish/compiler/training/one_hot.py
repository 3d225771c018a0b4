"""A loss's gradient has one element in each row that is not zero. So the sum of a row takes no pass over it."""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref, Step


def with_one_hot_sums_known(plan: Plan) -> Plan:
    """`(zeros.scatter(dim, index, value) * factor).sum(dim)` is `factor * value`, if both have one element a row."""

    def maker(argument: object, op: str) -> Call | None:
        step = (
            plan.steps[plan.places[argument.name]]
            if isinstance(argument, Ref) and argument.name in plan.places
            else None
        )
        return step if isinstance(step, Call) and step.op == op else None

    def known(step: Step) -> Step:
        if not (isinstance(step, Call) and kind_of(step) == "sum" and step.args):
            return step
        product = maker(step.args[0], "aten.mul.Tensor")
        scatter = product and maker(product.args[0], "aten.scatter.value")
        zeros = scatter and maker(scatter.args[0], "aten.full.default")
        if not (product and scatter and zeros and zeros.args[1] == 0 and isinstance(factor := product.args[1], Ref)):
            return step
        _, dim, index, value = scatter.args
        result, whole = plan.specs[step.writes[0]], plan.specs[scatter.writes[0]]
        rows = tuple(1 if at == dim % len(whole.shape) else size for at, size in enumerate(whole.shape))
        is_by_rows = result.shape == plan.specs[index.name].shape == rows
        if not is_by_rows or plan.specs[factor.name] != result or whole.dtype != result.dtype:
            return step
        return replace(step, op="aten.mul.Tensor", args=(factor, value), kwargs={})

    return replace(plan, steps=tuple(map(known, plan.steps))).pruned()
