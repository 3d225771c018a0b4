"""Traces one of Dynamo's graphs together with autograd's way back through it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture import internals
from burnish.capture.checkpoints import checkpointed
from burnish.capture.convert import Inexpressible
from burnish.capture.origins import line_of
from burnish.capture.tracer import mark_origins, trace
from burnish.core.joint import Joint, following
from burnish.core.plan import Call, Plan, Spec
from burnish.core.sizes import dense_strides

aten = torch.ops.aten

# These sum over all rows at once. Taken apart, their work on each row can be done in chunks.
_TAKEN_APART = [
    getattr(aten, f"nll_loss{rank}_{way}").default for rank in ("", "2d") for way in ("forward", "backward")
]
# And of this, only each row's statistics then have to be saved or found again.
_TAKEN_APART += [aten._log_softmax.default, aten._log_softmax_backward_data.default]
_BATCH_NORM_BACKWARD, _RUNNING_STATISTICS = "aten.native_batch_norm_backward.default", slice(3, 5)
_NORMS = re.compile(r"aten\._?native_(layer|group|batch)_norm(?!_backward)")
_FILLS = {"aten.zeros_like.default": 0, "aten.new_zeros.default": 0, "aten.ones_like.default": 1}


def trace_joint(module: fx.GraphModule, inputs: Sequence[Tensor], weights: Collection[int]) -> Joint:
    """Under the caller's autocast, which the backward pass does not see. May raise Inexpressible."""
    tracer = _Tracer(module, [tensor.requires_grad for tensor in inputs])
    with internals.for_backward_tracing():
        plan = trace(tracer, *inputs, weights=weights, origin=lambda: tracer.line, decomposed=_TAKEN_APART)
    results = plan.outputs[: tracer.results]
    tangents, gradients = (
        {key: plan.outputs[at] for key, at in each.items()} for each in (tracer.tangents, tracer.gradients)
    )
    checkpoints = [[plan.places[plan.outputs[at]] for at in ends] for ends in tracer.checkpoints]
    insides = [
        frozenset(name for step in plan.steps[first:last] for name in step.writes) for first, last in checkpoints
    ]
    tidied = _given_tangents(plan, [*tangents.values()], (*results, *gradients.values()))
    return Joint(tidied, plan.inputs, results, tangents, gradients, tuple(insides))


def _given_tangents(plan: Plan, tangents: Sequence[str], outputs: tuple[str, ...]) -> Plan:
    start = min(map(plan.places.__getitem__, tangents), default=len(plan.steps))
    if any(isinstance(step, Call) and step.draws for step in plan.steps[start:]):
        raise Inexpressible("its backward pass draws random numbers")
    backward = following(plan, tangents)
    steps, same, specs = [], dict[str, str](), dict(plan.specs)
    for call in (step for step in plan.steps if isinstance(step, Call) and set(step.writes).isdisjoint(tangents)):
        call = call.renamed(lambda name: same.get(name, name))
        if call.op == "aten.detach.default" and call.writes[0] not in outputs:  # autograd makes many
            same[call.writes[0]] = call.reads[0]
        else:
            steps.append(_without_idle_reads(call, plan, backward))
            specs |= _statistics_on_a_cpu(call, plan)
    return replace(plan, inputs=(*plan.inputs, *tangents), steps=tuple(steps), outputs=outputs, specs=specs).pruned()


def _statistics_on_a_cpu(call: Call, plan: Plan) -> dict[str, Spec]:
    """A norm gives them in the type of its weights, whatever tracing foretells, and its backward wants them so."""
    if not _NORMS.match(call.op) or plan.specs[call.writes[0]].device != "cpu":
        return {}
    dtype = plan.specs[call.reads[-1]].dtype
    return {name: replace(plan.specs[name], dtype=dtype) for name in call.writes[1:3]}


def _without_idle_reads(call: Call, plan: Plan, backward: Collection[str]) -> Call:
    """What a call is given and never looks at would otherwise have to be saved for it."""
    if call.op == _BATCH_NORM_BACKWARD and call.given["train"]:
        args = list(call.args)
        args[_RUNNING_STATISTICS] = None, None
        return replace(call, args=tuple(args))
    # Zeros like a gradient are one, as of `round`. They must follow from it, to be absent when it is.
    if call.op in _FILLS and not ("_like" in call.op and call.reads[0] in backward):
        spec = plan.specs[call.writes[0]]
        if spec.strides == dense_strides(spec.shape, range(len(spec.shape))):
            place = {"dtype": spec.dtype, "device": torch.device(spec.device)}
            return replace(call, op="aten.full.default", args=(spec.shape, _FILLS[call.op]), kwargs=place)
    return call


class _Tracer:
    """The function that is traced. It returns every tensor that it must find again in the plan, and notes where."""

    def __init__(self, module: fx.GraphModule, needs_gradient: Sequence[bool]) -> None:
        self.line = ""
        self.results = 0
        self.tangents: dict[int, int] = {}
        self.gradients: dict[int, int] = {}
        self.checkpoints: list[list[int]] = []  # of a mark before each, and one after
        self._module, self._needs_gradient = module, needs_gradient
        self._returned: list[Tensor] = []
        self._marks: list[tuple[Tensor, Tensor]] = []
        self._hooked: set[Any] = set()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = enumerate(zip(inputs, self._needs_gradient, strict=True))
        sources = {at: tensor.detach().requires_grad_() for at, (tensor, needs) in pairs if needs}
        with torch.enable_grad():
            results = _Interpreter(self._module, self).run(*(sources.get(at, each) for at, each in enumerate(inputs)))
            if not torch.is_grad_enabled():
                raise Inexpressible("it leaves gradients switched off")
        if any(map(internals.was_written, sources.values())) or any(each.requires_grad for each in inputs):
            raise Inexpressible("it writes to an input that needs gradients")
        self._returned, self.results = list(results), len(results)
        self.checkpoints = [list(map(self._place, marks)) for marks in self._marks]
        roots = {at: result for at, result in enumerate(results) if result.requires_grad}
        if not sources and roots:
            raise Inexpressible("it switches gradients on for a tensor of its own")
        versions = list(map(internals.version_of, inputs))
        if roots:
            self._go_back(roots, sources)
        if versions != list(map(internals.version_of, inputs)):
            raise Inexpressible("its backward pass writes to the model's state")
        return self._returned

    def checkpoint(self, body: fx.GraphModule, *args: Any) -> Any:
        before = torch.empty(0)
        results = _Interpreter(body, self).run(*args)
        self._marks.append((before, torch.empty(0)))
        return results

    def follow(self, result: Tensor) -> None:
        """The backward of what made this result belongs to the present line."""
        waiting = [result.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._hooked and node.next_functions:
                self._hooked.add(node)
                node.register_prehook(partial(self._reach, self.line))
                waiting += [earlier for earlier, _ in node.next_functions]

    def _reach(self, line: str, _: Any) -> None:
        mark_origins(lambda: self.line)
        self.line = line

    def _go_back(self, roots: dict[int, Tensor], sources: dict[int, Tensor]) -> None:
        tangents = {at: torch.empty_like(root) for at, root in roots.items()}
        with internals.without_autocast():
            found = torch.autograd.grad([*roots.values()], [*sources.values()], [*tangents.values()], allow_unused=True)
        self.gradients = {at: self._place(each) for at, each in zip(sources, found, strict=True) if each is not None}
        self.tangents = {at: self._place(tangent) for at, tangent in tangents.items()}

    def _place(self, tensor: Tensor) -> int:
        self._returned.append(tensor)
        return len(self._returned) - 1


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tracer: _Tracer) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._tracer = tracer

    def run_node(self, node: fx.Node) -> Any:
        self._tracer.line = line_of(node.stack_trace or "")
        result = super().run_node(node)
        if node.op.startswith("call_"):
            internals.tree_map_only(Tensor, self._tracer.follow, result)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(self._tracer.checkpoint if target is checkpointed else target, args, kwargs)
