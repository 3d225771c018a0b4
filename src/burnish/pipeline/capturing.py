"""Chooses the way to capture a model, and notes each plan with the values that it met."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from burnish.capture import Exported, Inexpressible, Piece, Pieces, State, export
from burnish.capture.split import Function
from burnish.core.plan import Plan
from burnish.core.tree import Flat, builder
from burnish.judge import released
from burnish.pipeline.example import Example

_NO_GRAPH = (
    "Dynamo captured no graph. It gives up a whole function whose graph breaks inside a loop or a `try`; "
    "TORCH_LOGS=graph_breaks shows where."
)


@dataclass
class Site:
    plan: Plan
    inputs: tuple[Tensor, ...]
    count: int = 0  # in one ordinary call; a plan may be needed only in the first, or for other arguments


@dataclass
class Captured:
    sites: dict[str, Site] = field(default_factory=dict)  # by the plan's key
    exported: Exported | None = None
    pieces: Pieces | None = None
    obstacles: list[str] = field(default_factory=list)  # why some of Dynamo's graphs have no plan
    notes: list[str] = field(default_factory=list)


def capture(example: Example, frozen: bool) -> Captured:
    notes = []
    if frozen and not example.records_gradients:
        try:
            return _by_export(example)
        except Inexpressible as obstacle:
            notes.append(f"The model's Python runs at each call, under Dynamo, because {obstacle}.")
    captured = _by_dynamo(example, frozen)
    captured.notes[:0] = notes
    return captured


def _by_export(example: Example) -> Captured:
    with released(example.device):
        exported = export(example.model, example.args, example.kwargs, example.results)
    held = State(example.model).tensors
    inputs = (*Flat((example.args, example.kwargs)).tensors, *(held[paths[0]] for paths in exported.held))
    return Captured({exported.plan.key: Site(exported.plan, _detached(inputs), 1)}, exported)


def _by_dynamo(example: Example, frozen: bool) -> Captured:
    captured = Captured()
    pieces = Pieces(example.model, frozen, partial(_recording, captured), partial(released, example.device))
    failures: list[str] = []

    def model(*args: Any, **kwargs: Any) -> Any:
        return pieces.interceptor(args, kwargs, failures.append)

    arguments = Flat((example.args, example.kwargs))
    if len(set(map(id, arguments.tensors))) < len(arguments.tensors) and not arguments.tree.opaque:
        # Dynamo makes one input of a tensor that is passed twice. Later calls may well pass two.
        args, kwargs = builder(arguments.tree, arguments.classes)(_apart(arguments.tensors))
        model(*args, **kwargs)
        example.restore()
    for _ in range(1 + example.is_stateful):  # the first call may only fill a cache
        for site in captured.sites.values():
            site.count = 0
        example.call(model)
    example.restore()

    captured.pieces = pieces
    captured.notes += [f"The graph breaks at {place}." for place in dict.fromkeys(pieces.breaks)]
    reasons = dict.fromkeys(captured.obstacles + failures)
    captured.notes += [f"A part of the model stays with PyTorch, because {reason}." for reason in reasons]
    if not captured.sites and not reasons:
        captured.notes.append(_NO_GRAPH)
    return captured


def _recording(captured: Captured, piece: Piece) -> Function:
    plan = piece.plan
    if plan is None:
        captured.obstacles.append(piece.obstacle)
        return piece.eager

    def record(*inputs: Tensor) -> Sequence[Any]:
        captured.sites.setdefault(plan.key, Site(plan, _detached(inputs))).count += 1
        return piece.eager(*inputs)

    return record


def _apart(tensors: Sequence[Tensor]) -> list[Tensor]:
    first = {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
    return [tensor if first[id(tensor)] == position else tensor.clone() for position, tensor in enumerate(tensors)]


def _detached(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.detach() for tensor in tensors)
