"""Spares the sum of a row that is zero but for one element, as the gradient of a cross-entropy is."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.wiring import Wiring, result
from burnish.core.plan import Call, Plan, Ref


def with_one_hot_sums_known(plan: Plan) -> Plan:
    """`(zeros.scatter(dim, index, value) * factor).sum(dim)` is `factor * value`, if both have one element a row."""
    wiring = Wiring(plan)
    for call in wiring.calls:
        if call.op == "aten.sum.dim_IntList" and (found := _factor_and_value(call, wiring)):
            product, dtype = wiring.new(call, "mul.Tensor", *found), plan.specs[call.writes[0]].dtype
            cast = replace(call, op="aten._to_copy.default", args=(result(product),), kwargs={"dtype": dtype})
            wiring.substitute(call, product, cast)
    return wiring.changed()


def _factor_and_value(total: Call, wiring: Wiring) -> tuple[Ref, Any] | None:
    """The terms may be widened to float32 on their way."""
    specs, cast = wiring.specs, wiring.maker(total.args[0], "_to_copy.default")
    is_widened = cast and specs[cast.writes[0]].dtype == torch.float32
    product = wiring.maker((cast if cast and is_widened else total).args[0], "mul.Tensor")
    scatter = product and wiring.maker(product.args[0], "scatter.value")
    zeros = scatter and wiring.maker(scatter.args[0], "full.default")
    if not (product and scatter and zeros and zeros.args[1] == 0 and isinstance(factor := product.args[1], Ref)):
        return None
    _, dim, index, value = scatter.args
    sums, whole, own = (specs[name] for name in (total.writes[0], scatter.writes[0], factor.name))
    rows = tuple(1 if at == dim % len(whole.shape) else size for at, size in enumerate(whole.shape))
    is_by_rows = sums.shape == specs[index.name].shape == rows and own == replace(sums, dtype=whole.dtype)
    return (factor, value) if is_by_rows and whole.dtype.is_floating_point and sums.dtype.is_floating_point else None
