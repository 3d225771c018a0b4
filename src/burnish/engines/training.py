"""Joins a forward plan and its backward plans into one node of autograd's graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.joint import Joint, Pass
from burnish.core.plan import Plan, Spec
from burnish.engines.runner import Runner
from burnish.runtime import internals, operators
from burnish.runtime.memory import conform
from burnish.runtime.overlap import overlap_test
from burnish.runtime.recipe import Graph

DOUBLE_BACKWARD = (
    "Burnish's backward pass cannot be differentiated again, as `create_graph=True` asks. "
    "Call the original model for that part."
)


class Trainable:
    """Called like the graph. It gives None for tensors that overlap."""

    def __init__(self, joint: Joint, graphs: Mapping[str, Graph], device: Device) -> None:
        forward, *backwards = (graphs[key] for key in joint.keys)
        plan = forward.plan
        self._run, self._overlaps = Runner(forward, device, None, proven=True), overlap_test(plan)
        self._primals, self._results = len(joint.primals), len(joint.results)
        places = {name: at for at, name in enumerate((*plan.inputs, *plan.outputs))}
        saved = list(dict.fromkeys(name for each in backwards for name in each.plan.inputs if name in places))
        self._saved = [places[name] for name in saved]
        self._passes = [_Back(joint, *each, saved, device) for each in zip(joint.passes, backwards, strict=True)]
        differentiable = joint.passes[-1].tangents if joint.passes else {}
        self._constant = [at for at in range(self._results) if at not in differentiable]
        self._is_sole = _sole_users(plan, self._results)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor] | None:
        return None if self._overlaps and self._overlaps(inputs) else _Node.apply(self, *inputs)

    def forward(self, context: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        made = self._run(inputs)
        values = (*inputs, *made)
        context.save_for_backward(*[values[at] for at in self._saved])
        # Autograd forbids writes to a view that a function returns. That matters only if the memory has another user.
        results = tuple(each.detach() if is_sole else each for each, is_sole in zip(made, self._is_sole, strict=False))
        context.mark_non_differentiable(*[results[at] for at in self._constant])
        context.set_materialize_grads(False)
        return results

    def backward(self, context: Any, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}
        chosen = next(each for each in self._passes if each.way.tangents.keys() >= given.keys())
        inputs = chosen.inputs(context.saved_tensors, given)
        internals.release_saved(context)
        gradients = chosen.gradients(inputs, frozenset(given))
        return [gradients.get(at) for at in range(self._primals)]


class _Back:
    """One pass. It serves some of its results alone too, with zeros for the others."""

    def __init__(self, joint: Joint, way: Pass, graph: Graph, saved: Sequence[str], device: Device) -> None:
        self.way, self._run = way, Runner(graph, device, None, proven=True, consuming=True)
        self._saved = [saved.index(name) for name in graph.plan.inputs[: -len(way.tangents)]]
        self._specs = {at: graph.plan.specs[name] for at, name in way.tangents.items()}

        @cache
        def unreached(given: frozenset[int]) -> list[int]:
            """As in eager, these inputs get no gradient at all, and so an optimiser leaves them alone."""
            reached = joint.following(way.tangents[at] for at in given)
            others = joint.following(name for at, name in way.tangents.items() if at not in given) - reached
            return [at for at, name in way.gradients.items() if name in others]

        self._unreached = unreached

    def inputs(self, saved: Sequence[Tensor], given: Mapping[int, Tensor]) -> list[Tensor]:
        return [
            *[saved[at] for at in self._saved],
            *[_tangent(given.get(at), spec) for at, spec in self._specs.items()],
        ]

    def gradients(self, inputs: list[Tensor], given: frozenset[int]) -> dict[int, Tensor | None]:
        found = dict(zip(self.way.gradients, self._run(inputs), strict=True))
        return found | dict.fromkeys(self._unreached(given))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, trainable: Trainable, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.trainable = trainable
        return trainable.forward(context, inputs)

    @staticmethod
    def backward(context: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BurnishError(DOUBLE_BACKWARD)
        return None, *context.trainable.backward(context, tangents)


def _tangent(given: Tensor | None, spec: Spec) -> Tensor:
    shape, strides = cast(Any, (spec.shape, spec.strides))  # no size varies
    if given is None:
        return torch.empty_strided(shape, strides, dtype=spec.dtype, device=spec.device).zero_()
    return conform(given.to_dense(), shape, strides, spec.dtype)


def _sole_users(plan: Plan, results: int) -> list[bool]:
    """For each result, whether no input and no other result shares its memory."""
    sources = [operators.sources(plan, [name]) for name in plan.outputs[:results]]
    users = Counter([*plan.inputs, *(name for names in sources for name in names)])
    return [all(users[name] == 1 for name in names) for names in sources]
