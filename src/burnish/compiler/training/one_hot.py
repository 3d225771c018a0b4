"""A loss's gradient has one element in each row that is not zero. So the sum of a row takes no pass over it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref, Step


def with_one_hot_sums_known(plan: Plan) -> Plan:
    """`(zeros.scatter(dim, index, value) * factor).sum(dim)` is `factor * value`, if both have one element a row."""
    specs = dict(plan.specs)

    def known(step: Step) -> list[Step]:
        if not (isinstance(step, Call) and kind_of(step) == "sum" and (found := _factor_and_value(step, plan))):
            return [step]
        product, result = f"{step.writes[0]}_alone", specs[step.writes[0]]
        specs[product] = specs[found[0].name]
        cast = replace(step, op="aten._to_copy.default", args=(Ref(product),), kwargs={"dtype": result.dtype})
        return [replace(step, op="aten.mul.Tensor", args=found, kwargs={}, writes=(product,)), cast]

    return replace(plan, steps=tuple(each for step in plan.steps for each in known(step)), specs=specs).pruned()


def _factor_and_value(total: Call, plan: Plan) -> tuple[Ref, Any] | None:
    """The terms may be widened to float32 on their way."""

    def maker(argument: object, op: str) -> Call | None:
        place = plan.places.get(argument.name) if isinstance(argument, Ref) else None
        return step if place is not None and isinstance(step := plan.steps[place], Call) and step.op == op else None

    cast = maker(total.args[0], "aten._to_copy.default")
    is_widened = cast and plan.specs[cast.writes[0]].dtype == torch.float32
    product = maker((cast if cast and is_widened else total).args[0], "aten.mul.Tensor")
    scatter = product and maker(product.args[0], "aten.scatter.value")
    zeros = scatter and maker(scatter.args[0], "aten.full.default")
    if not (product and scatter and zeros and zeros.args[1] == 0 and isinstance(factor := product.args[1], Ref)):
        return None
    _, dim, index, value = scatter.args
    result, whole, own = (plan.specs[name] for name in (total.writes[0], scatter.writes[0], factor.name))
    rows = tuple(1 if at == dim % len(whole.shape) else size for at, size in enumerate(whole.shape))
    is_by_rows = result.shape == plan.specs[index.name].shape == rows and own == replace(result, dtype=whole.dtype)
    return (factor, value) if is_by_rows and whole.dtype.is_floating_point and result.dtype.is_floating_point else None
