"""The forward and backward passes of one graph, as one plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from burnish.core.plan import Call, Plan, Ref, Step, digest
from burnish.core.sizes import dense_strides

Roots = frozenset[int]  # the positions of the results from which a backward pass starts


@dataclass(frozen=True)
class Joint:
    """Its plan takes the `primals` and the `tangents`, and gives the `results` and the `gradients`."""

    plan: Plan
    primals: tuple[str, ...]
    results: tuple[str, ...]
    tangents: dict[int, str]  # the gradients that it is given, by the positions of their results
    gradients: dict[int, str]  # by the positions of their primals
    checkpoints: tuple[frozenset[str], ...] = ()  # the values made inside each of the model's own

    @cached_property
    def key(self) -> str:
        """Under which a recipe has its forward plan."""
        checkpoints = [sorted(inside) for inside in self.checkpoints]
        return digest(self.plan.key, self.results, self.tangents, self.gradients, checkpoints)

    def key_from(self, roots: Roots | None) -> str:
        """Of a tuned backward plan. With None, of the one in PyTorch's calls from which any other can be made."""
        return digest(self.key, None if roots is None else sorted(roots))

    def restricted(self, backward: Plan, roots: Roots) -> Plan:
        """A backward plan of calls, without all that follows from the other results alone.

        As in eager, a weight that only those reach gets no gradient, and their infinities meet no zeros.
        """
        given = following(backward, (self.tangents[at] for at in roots))
        absent = following(backward, (name for at, name in self.tangents.items() if at not in roots)) - given
        steps, specs, kept = list[Step](), dict(backward.specs), _behind_outputs(backward)
        for step in (step for step in backward.steps if absent.isdisjoint(step.writes)):
            if not (zeros := [name for name in step.reads if name in absent]):
                steps.append(step)
            elif term := _remaining_term(step, zeros, backward):
                # Autograd would adopt a view as a `grad`, and then add to memory that is another's too.
                op = "aten.clone.default" if step.writes[0] in kept else "aten.alias.default"
                steps.append(Call(op, (Ref(term),), {}, step.writes))
            else:
                names = {name: f"{name}_for_{step.writes[0]}" for name in zeros}
                for old, new in names.items():
                    spec = specs[old]
                    specs[new] = replace(spec, strides=dense_strides(spec.shape, range(len(spec.shape))))
                    place = {"dtype": spec.dtype, "device": torch.device(spec.device)}
                    steps.append(Call("aten.full.default", (spec.shape, 0), place, (new,)))
                steps.append(step.renamed(lambda name: names.get(name, name)))  # noqa: B023
        outputs = tuple(name for name in backward.outputs if name not in absent)
        plan = replace(backward, steps=tuple(steps), outputs=outputs, specs=specs).pruned()
        read = {*outputs, *(name for step in plan.steps for name in step.reads)}
        return replace(plan, inputs=tuple(name for name in plan.inputs if name in read)).renamed({})


def following(plan: Plan, names: Iterable[str]) -> set[str]:
    """These, and all that is computed from them."""
    found = set(names)
    for step in plan.steps:
        if not found.isdisjoint(step.reads):
            found.update(step.writes)
    return found


def _behind_outputs(plan: Plan) -> set[str]:
    """The outputs, and what they are views of."""
    found = set(plan.outputs)
    for step in reversed(plan.steps):
        if isinstance(step, Call) and step.is_view and not found.isdisjoint(step.writes):
            found.update(step.reads)
    return found


def _remaining_term(step: Step, zeros: Collection[str], plan: Plan) -> str | None:
    """Of a sum of two gradients."""
    if not (isinstance(step, Call) and step.op == "aten.add.Tensor" and len(step.reads) == 2 and not step.kwargs):
        return None
    return next(
        (name for name in step.reads if name not in zeros and plan.specs[name] == plan.specs[step.writes[0]]), None
    )
