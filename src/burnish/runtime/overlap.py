"""A plan that writes to an input was traced as if no other input shared that memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from burnish.core.plan import Call, Plan, Spec
from burnish.core.sizes import varies
from burnish.runtime import memory
from burnish.runtime.operators import mutated

OVERLAP = "a tensor that the model writes to shares memory with another"


def overlap_test(plan: Plan) -> Callable[[Sequence[Tensor]], bool] | None:
    """For all of the plan's inputs. None when it writes to none of them."""
    written = {name for step in plan.steps if isinstance(step, Call) for name in mutated(step)}
    if written.isdisjoint(plan.inputs):
        return None
    specs = [plan.specs[name] for name in plan.inputs]
    known = [
        (None if varies(spec) else memory.span(spec), name in written)
        for spec, name in zip(specs, plan.inputs, strict=True)
    ]

    def overlaps(inputs: Sequence[Tensor]) -> bool:
        end_of_any = end_of_written = 0
        spans = [
            (tensor.data_ptr(), memory.span(Spec.of(tensor)) if span is None else span, is_written)
            for tensor, (span, is_written) in zip(inputs, known, strict=True)
        ]
        for start, span, is_written in sorted(each for each in spans if each[1]):
            if start < (end_of_any if is_written else end_of_written):
                return True
            end_of_any = max(end_of_any, start + span)
            end_of_written = max(end_of_written, start + span) if is_written else end_of_written
        return False

    return overlaps
