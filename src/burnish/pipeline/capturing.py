"""Chooses the way to capture a model, and notes each plan with the values that it met."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.capture import Exported, Inexpressible, Piece, Pieces, State, export
from burnish.capture.split import Function
from burnish.core.joint import Joint, Roots
from burnish.core.plan import Plan, digest
from burnish.core.sizes import Sizes, Variant
from burnish.core.tree import Flat, builder
from burnish.judge import released
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.stepping import TrainingExample

UNDER_DYNAMO = "The model's Python runs at each call, under Dynamo, because {}."
_NO_GRAPH = (
    "Dynamo captured no graph. It gives up a whole function whose graph breaks inside a loop or a `try`; "
    "TORCH_LOGS=graph_breaks shows where."
)


@dataclass
class Site:
    plan: Plan
    inputs: tuple[Tensor, ...]
    count: int = 0  # in one ordinary call; a plan may be needed only in the first, or for other arguments
    exported: Exported | None = None
    # Where sizes vary, a site is one bucket of one variant, and `inputs` are for its plan's typical sizes.
    variant: Variant | None = None
    bucket: str = ""
    share: float = 1.0  # of the search, for all the sites of its bucket
    elsewhere: list[tuple[Sizes, tuple[Tensor, ...]]] = field(default_factory=list)  # inputs at other sizes
    name: str = ""  # in training, its key among those of the joint graph that it was made from
    untuned: dict[str, Plan] = field(default_factory=dict)  # that go into the recipe beside it, by their keys
    results: int | None = None  # of a forward pass: how many of its outputs are, before those that it saves

    @property
    def key(self) -> str:
        return self.name or (digest(self.variant.key, self.bucket) if self.variant else self.plan.key)


@dataclass
class JointSite:
    joint: Joint
    inputs: tuple[Tensor, ...]
    count: int = 0
    passes: dict[Roots, int] = field(default_factory=dict)  # the backward ones that were met, with their counts


@dataclass
class Captured:
    sites: dict[str, Site] = field(default_factory=dict)  # by key
    joints: dict[str, JointSite] = field(default_factory=dict)  # in training, the graphs that need gradients
    pieces: Pieces | None = None  # unless the model was exported
    obstacles: list[str] = field(default_factory=list)  # why some of Dynamo's graphs have no plan
    notes: list[str] = field(default_factory=list)
    # Where sizes vary:
    untraced: dict[str, str] = field(default_factory=dict)  # more such graphs, by their outlines, and why
    checked: list[Batch] = field(default_factory=list)  # one for each bucket, at sizes that the search never sees
    sampled: list[Batch] = field(default_factory=list)  # what stands for the user's sample, if there is one


def capture(example: Example, frozen: bool) -> Captured:
    notes = []
    if frozen and not example.records_gradients:
        try:
            return _by_export(example)
        except Inexpressible as obstacle:
            notes.append(UNDER_DYNAMO.format(obstacle))
    captured = _by_dynamo(example, frozen)
    captured.notes[:0] = notes
    return captured


def _by_export(example: Example) -> Captured:
    with released(example.device):
        exported = export(example.model, example.args, example.kwargs, example.results)
    held = State(example.model).tensors
    inputs = (*Flat((example.args, example.kwargs)).tensors, *(held[paths[0]] for paths in exported.held))
    return Captured({exported.plan.key: Site(exported.plan, _detached(inputs), 1, exported)})


def _by_dynamo(example: Example, frozen: bool) -> Captured:
    captured = Captured()
    recording, tracing = partial(_recording, captured), partial(released, example.device)
    pieces = Pieces(example.model, frozen, recording, tracing, trains=isinstance(example, TrainingExample))
    failures: list[str] = []

    def model(*args: Any, **kwargs: Any) -> Any:
        return pieces.interceptor(args, kwargs, failures.append)

    arguments = Flat((example.args, example.kwargs))
    if len(set(map(id, arguments.tensors))) < len(arguments.tensors) and not arguments.tree.opaque:
        # Dynamo makes one input of a tensor that is passed twice. Later calls may well pass two.
        args, kwargs = builder(arguments.tree, arguments.classes)(_apart(arguments.tensors))
        with torch.set_grad_enabled(isinstance(example, TrainingExample)):
            model(*args, **kwargs)
        example.restore()
    for batch in example.other_calls:
        example.call(model, batch)
        example.restore()
    for _ in range(1 + example.is_stateful):  # the first call may only fill a cache
        for site in captured.sites.values():
            site.count = 0
        for joint in captured.joints.values():
            joint.count, joint.passes = 0, dict.fromkeys(joint.passes, 0)
        example.call(model)
    example.restore()
    note_obstacles(captured, pieces, failures)
    return captured


def note_obstacles(captured: Captured, pieces: Pieces, failures: Sequence[str]) -> None:
    captured.pieces = pieces
    captured.notes += [f"The graph breaks at {place}." for place in dict.fromkeys(pieces.breaks)]
    reasons = dict.fromkeys([*captured.obstacles, *captured.untraced.values(), *failures])
    captured.notes += [f"A part of the model stays with PyTorch, because {reason}." for reason in reasons]
    if not (captured.sites or captured.joints or reasons):
        captured.notes.append(_NO_GRAPH)


def _recording(captured: Captured, piece: Piece) -> Function:
    plan, joint = piece.plan, piece.joint
    if piece.obstacle:
        captured.obstacles.append(piece.obstacle)
        return piece.eager

    def record(*inputs: Tensor) -> Sequence[Any]:
        if plan:
            captured.sites.setdefault(plan.key, Site(plan, _detached(inputs))).count += 1
        elif joint:
            site = captured.joints.setdefault(joint.key, JointSite(joint, _detached(inputs)))
            site.count += 1
            return _Watched.apply(site, *piece.eager(*inputs))
        return piece.eager(*inputs)

    return record


class _Watched(torch.autograd.Function):
    """Notes which of a graph's results are given gradients."""

    @staticmethod
    def forward(context: Any, site: JointSite, *results: Tensor) -> tuple[Tensor, ...]:
        context.site, aliases = site, _detached(results)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(each for at, each in enumerate(aliases) if at not in site.joint.tangents))
        return aliases

    @staticmethod
    def backward(context: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if roots := frozenset(at for at, tangent in enumerate(tangents) if tangent is not None):
            context.site.passes[roots] = context.site.passes.get(roots, 0) + 1
        return None, *tangents


def _apart(tensors: Sequence[Tensor]) -> list[Tensor]:
    first = {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
    return [tensor if first[id(tensor)] == position else tensor.clone() for position, tensor in enumerate(tensors)]


def _detached(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.detach() for tensor in tensors)
