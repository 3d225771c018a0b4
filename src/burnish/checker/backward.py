"""What a check of gradients differentiates, as one forward and backward pass of the reference shows it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.roofline import Work
from burnish.judge import gradients, operators, outcome
from burnish.judge.reference import Reference, weights_of
from burnish.judge.solutions.step import INCOMING, TrainingStep
from burnish.judge.trace import Step
from burnish.pipeline.example import Example

_NOTHING = (
    "The reference has nothing to differentiate: no result depends, through autograd, on a floating-point argument or "
    "on a parameter that requires gradients. Check it without `backward`."
)


@dataclass(frozen=True)
class Rehearsal:
    step: TrainingStep
    incoming: outcome.Named  # the example's incoming gradients
    operators: tuple[str, ...]
    gradient_bytes: int
    growth: float  # of the products' arithmetic, from the forward pass to both

    @staticmethod
    def of(example: Example) -> Rehearsal:
        """Raises BurnishError."""
        reference = Reference(example.reference, example.args, example.kwargs)
        args, kwargs = reference.signature.filled(reference.arguments)
        weights = {name: weight for name, weight in weights_of(example.model).items() if weight.requires_grad}
        step = TrainingStep(_differentiated(gradients.arguments(args, kwargs)), weights)
        try:
            with reference.subject.traced() as trace, trace:
                sources = step.sources(args, kwargs)
                roots = gradients.roots(gradients.recorded(example.reference, args, kwargs))
                forward = sum(map(_products, trace.steps))
                incoming = {INCOMING + path: gradients.tangent(path, root) for path, root in roots.items()}
                found = gradients.propagated(list(zip(roots.values(), incoming.values(), strict=True)), sources)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BurnishError(
                f"With gradients on, the reference fails with {first_line(error)}. To differentiate only some of its "
                "arguments, set `requires_grad` on those."
            ) from error
        if not (present := [source for name, source in sources.items() if found[name] is not None]):
            raise BurnishError(_NOTHING)
        return Rehearsal(
            replace(step, idle=frozenset(name for name, gradient in found.items() if gradient is None)),
            outcome.Named(incoming),
            tuple(dict.fromkeys(each.name for each in trace.steps)),
            sum(source.nbytes for source in present if source is not None),
            sum(map(_products, trace.steps)) / forward if forward else 1.0,
        )

    def step_for(self, held: Collection[str]) -> TrainingStep:
        """For a solution that holds these weights. It may lack one that has no gradient."""
        spare = self.step.idle & (self.step.weights.keys() - held)
        weights = {name: weight for name, weight in self.step.weights.items() if name not in spare}
        return replace(self.step, weights=weights, idle=self.step.idle - spare)

    def work(self, forward: Work) -> Work:
        """Of both passes, if nothing were saved between them."""
        moved = sum(tensor.nbytes for tensor in self.incoming.values()) + self.gradient_bytes
        return replace(forward, bytes=forward.bytes + moved, flops=int(forward.flops * self.growth))


def _differentiated(given: dict[str, Tensor]) -> tuple[str, ...]:
    """The arguments that are marked as needing gradients, or if none is, all that could have one."""
    floats = [
        name for name, tensor in given.items() if operators.is_plain(tensor) and operators.is_inexact(tensor.dtype)
    ]
    return tuple([name for name in floats if given[name].requires_grad] or floats)


def _products(step: Step) -> int:
    """How many multiplications a matmul, a convolution or attention takes, forward or backward."""
    given = step.arguments
    if step.name in ("convolution", "convolution_backward"):
        result = given["grad_output"].shape if "grad_output" in given else step.shapes[0]
        windows = given["input"].shape if given["transposed"] else result
        return int(windows.numel() * given["weight"].shape[1:].numel() * sum(given.get("output_mask", [1])[:2]))
    if step.name in operators.PRODUCTS:
        return int(step.shapes[0].numel() * given[operators.PRODUCTS[step.name][0]].shape[-1])
    if operators.is_fused_attention(step.op):
        return int(given["query"].shape.numel() * given["key"].shape[-2] * (4 if operators.is_backward(step.op) else 2))
    return 0
