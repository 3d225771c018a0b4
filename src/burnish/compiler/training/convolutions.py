"""Says the gradient of a convolution's input as the transposed convolution that it is, which can take an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from burnish.compiler.layout import CHANNELS_LAST
from burnish.core.plan import Call, Plan, Spec, Step
from burnish.core.sizes import dense_order

_BACKWARD = "aten.convolution_backward.default"


def with_input_gradients_apart(plan: Plan) -> Plan:
    """The filter's gradient stays PyTorch's. It comes first, so that the input's lies next to its readers."""
    wanted = {name for step in plan.steps for name in step.reads}.union(plan.outputs)

    def parts(step: Step) -> Iterator[Step]:
        if not (isinstance(step, Call) and step.op == _BACKWARD and step.writes[0] in wanted and _suits(step, plan)):
            yield step
            return
        given, (gradient, *others) = step.given, step.writes
        if any(mask := (False, *given["output_mask"][1:])):
            yield replace(step, args=(*step.args[:-1], mask), writes=(f"{gradient}_apart", *others))
        window = (given[name] for name in ("stride", "padding", "dilation"))
        args = (given["grad_output"], given["weight"], None, *window, True, given["output_padding"], given["groups"])
        yield Call("aten.convolution.default", args, {}, (gradient,), step.origin)

    return replace(plan, steps=tuple(part for step in plan.steps for part in parts(step)))


def _suits(call: Call, plan: Plan) -> bool:
    """With a stride, most products would be of zeros. And PyTorch must lay the result out as it did."""
    given = call.given
    if call.kwargs or given["transposed"] or set(given["stride"]) != {1}:
        return False
    return all(_has_channels_last(plan.specs[name]) for name in (given["grad_output"].name, call.writes[0]))


def _has_channels_last(spec: Spec) -> bool:
    return 1 not in spec.shape[1:] and dense_order(spec.shape, spec.strides) == CHANNELS_LAST  # type: ignore[arg-type]
