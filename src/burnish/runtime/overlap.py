"""A plan that writes to an input was traced as if no other input shared that memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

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
    known = [None if varies(spec) else memory.span(spec) for spec in specs]
    is_static, is_written = None not in known, [name in written for name in plan.inputs]

    @lru_cache(1)  # most are weights, which seldom move
    def meet(starts: tuple[int, ...], spans: tuple[int, ...]) -> bool:
        end_of_any = end_of_written = 0
        for start, span, writes in sorted(each for each in zip(starts, spans, is_written, strict=True) if each[1]):
            if start < (end_of_any if writes else end_of_written):
                return True
            end_of_any = max(end_of_any, start + span)
            end_of_written = max(end_of_written, start + span) if writes else end_of_written
        return False

    def overlaps(inputs: Sequence[Tensor]) -> bool:
        pairs = zip(inputs, known, strict=True)
        spans = known if is_static else [memory.span(Spec.of(x)) if span is None else span for x, span in pairs]
        return meet(tuple([x.data_ptr() for x in inputs]), tuple(spans))

    return overlaps
