"""Joins a forward plan and its backward plans into one node of autograd's graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.joint import Joint, Roots
from burnish.core.plan import Plan, Spec
from burnish.engines.replayed_steps import Steps
from burnish.engines.runner import Runner
from burnish.runtime import internals, operators
from burnish.runtime.memory import conform
from burnish.runtime.optimized import Miss
from burnish.runtime.overlap import overlap_test
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Graph, Recipe

DOUBLE_BACKWARD = (
    "Burnish's backward pass cannot be differentiated again, as `create_graph=True` asks. "
    "Call the original model for that part."
)
OTHER_ROOTS = "its backward pass starts from other results than were foreseen, and runs in PyTorch's operators"


class Trainable:
    """Called like the graph. It gives None for tensors that overlap.

    `listener` gives whoever must hear of the present call's misses.
    """

    def __init__(self, joint: Joint, recipe: Recipe, listener: Callable[[], Miss | None]) -> None:
        self._joint, self._recipe, self._listener = joint, recipe, listener
        forward, self._untuned = recipe.graphs[joint.key], recipe.graphs[joint.key_from(None)].plan
        plan = forward.plan
        self._run, self._overlaps = Runner(_unrecorded(forward), recipe.device, None), overlap_test(plan)
        self._steps = Steps(plan, len(joint.results), self._run, recipe.device) if forward.cuda_graph else None
        places = {name: at for at, name in enumerate((*plan.inputs, *plan.outputs))}
        self._saved = {name: places[name] for name in self._untuned.inputs if name in places}
        self._constant = [at for at in range(len(joint.results)) if at not in joint.tangents]
        self._is_sole = _sole_users(plan, len(joint.results))
        self._permission = permitting(recipe.granted)
        self._passes: dict[Roots, _Pass] = {}
        self._walked: set[Roots] = set()  # the passes that have run, as one must before it is recorded

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor] | None:
        return None if self._overlaps and self._overlaps(inputs) else _Node.apply(self, *inputs)

    def forward(self, context: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        context.step, made = (self._steps and self._steps.start(inputs)) or (None, self._run(inputs))
        values = inputs if context.step else (*inputs, *made)  # autograd is to see a write to an input in either case
        context.save_for_backward(*[values[at] for at in self._saved.values() if at < len(values)])
        # Autograd forbids writes to a view that a function returns. That matters only if the memory has another user.
        results = tuple(each.detach() if is_sole else each for each, is_sole in zip(made, self._is_sole, strict=False))
        context.mark_non_differentiable(*[results[at] for at in self._constant])
        context.set_materialize_grads(False)
        context.miss = self._listener()
        return results

    def backward(self, context: Any, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}
        way = self._passes.get(roots := frozenset(given)) or self._passes.setdefault(roots, self._pass_from(roots))
        if given and not way.is_tuned and context.miss:
            context.miss(OTHER_ROOTS)
        saved, step = context.saved_tensors, context.step
        saved = [step.values[at] for at in self._saved.values()] if step else saved
        values = dict(zip(self._saved, saved, strict=True))
        values |= {
            name: _laid_out(given[at], self._untuned.specs[name])
            for at, name in self._joint.tangents.items()
            if at in given
        }
        inputs = [values[name] for name in way.plan.inputs]
        del values, saved
        internals.release_saved(context)
        context.step = step if internals.retains_graph() else None
        with self._permission:
            is_replayed = step and way.is_recordable and roots in self._walked
            gradients = step.gradients(way.run, inputs, way.tangents) if is_replayed else None
            made = dict(zip(way.plan.outputs, gradients or way.run(inputs), strict=True))
        if step and not gradients:
            made |= {name: made[name].clone() for name in way.views}  # the next step overwrites what this one saved
        self._walked.add(roots)
        return [made.get(self._joint.gradients.get(at, "")) for at in range(len(self._joint.primals))]

    def _pass_from(self, roots: Roots) -> _Pass:
        tuned = self._recipe.graphs.get(self._joint.key_from(roots))
        graph = tuned or Graph(self._joint.restricted(self._untuned, roots), frugal=True)
        run = Runner(_unrecorded(graph), self._recipe.device, None, consuming=True)
        tangents = [at for at, name in enumerate(graph.plan.inputs) if name not in self._saved]
        views = [x for x in graph.plan.outputs if not operators.sources(graph.plan, [x]).isdisjoint(self._saved)]
        return _Pass(graph.plan, run, tangents, views, bool(tuned), graph.cuda_graph)


class _Pass(NamedTuple):
    plan: Plan
    run: Runner
    tangents: list[int]  # their places among its inputs
    views: list[str]  # the gradients that lie in a saved value's memory
    is_tuned: bool
    is_recordable: bool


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


def _unrecorded(graph: Graph) -> Graph:
    """`Steps` records the passes together. An arena would still be full when the saved values are most."""
    return replace(graph, cuda_graph=False, frugal=True)


def _laid_out(tangent: Tensor, spec: Spec) -> Tensor:
    shape, strides = cast(Any, (spec.shape, spec.strides))  # no size varies
    return conform(tangent.to_dense(), shape, strides, spec.dtype)


def _sole_users(plan: Plan, results: int) -> list[bool]:
    """For each result, whether no input and no other result shares its memory."""
    sources = [operators.sources(plan, [name]) for name in plan.outputs[:results]]
    users = Counter([*plan.inputs, *(name for names in sources for name in names)])
    return [all(users[name] == 1 for name in names) for names in sources]
