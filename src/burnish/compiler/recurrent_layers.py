"""PyTorch's recurrent layers, spelled as matmuls and loops over time. They race cuDNN and oneDNN.

What a layer's input adds to its gates does not depend on the state, so one matmul makes that for all steps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from burnish.compiler.draft import Draft
from burnish.compiler.ir.index import Index
from burnish.compiler.lower import Unsupported, buffer_of
from burnish.compiler.lower.cells import CELLS, RECUR, used_in
from burnish.compiler.lower.movement import MOST_JOINED
from burnish.core.plan import Call, Plan, Ref
from burnish.core.problem import Problem

WAVEFRONT = "wavefront"  # the rule by which all layers run at once, each a step behind the one below it
IN_TURNS = "turns"  # and that by which the halves of a batch take turns, so that only one's gates are in memory

_FEWEST_IN_A_TURN = 4  # sequences; fewer would leave the microkernel's rows idle
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _Layers:
    """One call, by the names of its schema."""

    cell: str
    input: Ref
    hx: tuple[Ref, ...]
    params: tuple[Ref, ...]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool

    @staticmethod
    def of(call: Call) -> _Layers | None:
        if (cell := call.op.removeprefix("aten.").removesuffix(".input")) not in CELLS or call.kwargs:
            return None
        steps, states, *rest = call.args
        return _Layers(cell, steps, (states,) if isinstance(states, Ref) else tuple(states), *rest)

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def sets(self) -> list[tuple[Ref, ...]]:
        """For each direction of each layer: input weights, state weights, any biases and any projection."""
        size = len(self.params) // (self.num_layers * self.directions)
        return [self.params[start : start + size] for start in range(0, len(self.params), size)]

    @property
    def projects(self) -> bool:
        return len(self.sets[0]) % 2 == 1


def has_spelling(call: Call, plan: Plan, used: Collection[str]) -> bool:
    layers = _Layers.of(call)
    if not layers or (layers.dropout and layers.train) or not any(name in used for name in call.writes):
        return False
    try:
        buffers = [buffer_of(plan, name) for name in call.reads + call.writes]
    except Unsupported:
        return False
    kinds = {(plan.specs[buffer.name].device, buffer.dtype) for buffer in buffers}
    widths = [buffer.shape[-1].constant or 0 for buffer in buffers]
    dtypes = _FLOATS[:1] if layers.projects else _FLOATS  # a folded weight would lose too much in 16 bits
    is_plain = len(kinds) == 1 and buffers[0].dtype in dtypes and all(buffer.elements.low > 0 for buffer in buffers)
    units = buffer_of(plan, layers.hx[-1].name).shape[-1]
    return is_plain and all(widths) and units.low > 1


def forms(problem: Problem) -> list[tuple[str, ...]]:
    """The sets of rules by which the region may be spelled, the likeliest first."""
    if not (found := _find(problem.reference)):
        return []
    layers = found[1]
    if problem.device.kind == "cpu":
        batch = buffer_of(problem.reference, layers.hx[0].name).shape[1].constant or 0
        return [(), (IN_TURNS,)] if batch >= 2 * _FEWEST_IN_A_TURN and batch % 2 == 0 else [()]
    is_stack = not (layers.bidirectional or layers.projects) and 1 < layers.num_layers <= MOST_JOINED
    return [(), (WAVEFRONT,)] if is_stack else [()]


def spelled(problem: Problem, rules: Collection[str]) -> Plan | None:
    """For a region that has one such call."""
    if not (found := _find(problem.reference)):
        return None
    call, layers = found
    at_once = layers.num_layers if WAVEFRONT in rules else 1
    draft = Draft(problem.reference, [call], like=call.writes[0])
    batches = _halves(draft, layers) if IN_TURNS in rules else [layers]
    parts = zip(*(_Spelling(draft, each).results(at_once) for each in batches), strict=True)
    output, *states = (draft.joined(each, dim=1) for each in parts)
    results = draft.transposed(output) if layers.batch_first else output, *states
    return draft.finished(dict(zip(call.writes, results, strict=True)))


def _halves(draft: Draft, layers: _Layers) -> list[_Layers]:
    half = draft.shape(layers.hx[0])[1].typical // 2

    def part(x: Ref, start: int, is_first: bool = False) -> Ref:
        return draft.sliced(x, start, start + half, dim=0 if is_first else 1)

    return [
        replace(layers, input=part(layers.input, at, layers.batch_first), hx=tuple(part(x, at) for x in layers.hx))
        for at in (0, half)
    ]


def _find(plan: Plan) -> tuple[Call, _Layers] | None:
    used = used_in(plan)
    calls = (step for step in plan.steps if isinstance(step, Call) and has_spelling(step, plan, used))
    return next(((call, layers) for call in calls if (layers := _Layers.of(call))), None)


class _Spelling:
    def __init__(self, draft: Draft, layers: _Layers) -> None:
        self._draft, self._layers = draft, layers

    def results(self, at_once: int) -> list[Ref]:
        """The output, time first, and the last states."""
        layers, lanes = self._layers, at_once * self._layers.directions
        x, ends = self._draft.transposed(layers.input) if layers.batch_first else layers.input, []
        for first in range(0, len(layers.sets), lanes):
            x, *states = (self._projecting if layers.projects else self._plain)(x, first, lanes)
            ends.append(states)
        return [x, *map(self._draft.joined, zip(*ends, strict=True))]

    def _plain(self, x: Ref, first: int, lanes: int) -> list[Ref]:
        """The layers from this set of parameters on: the top one's output, and the last states of all."""
        return self._recur(x, self._layers.sets[first : first + lanes], first, onsets=())

    def _projecting(self, x: Ref, first: int, lanes: int) -> list[Ref]:
        """The loop carries the state as it is before its projection, which is folded into the weights."""
        draft, sets = self._draft, self._layers.sets[first : first + lanes]
        onsets, folded = [], []
        for lane, (inward, across, *biases, projection) in enumerate(sets):
            onsets.append(draft.linear(draft.selected(self._layers.hx[0], first + lane), across))
            folded.append((inward, draft.linear(across, draft.transposed(projection)), *biases))
        wide, last, memory = self._recur(x, folded, first, onsets)
        steps, batch, _ = draft.shape(wide)
        rows = draft.reshaped(wide, (steps * batch, Index.of(lanes), draft.shape(memory)[-1]))
        outputs, lasts = (
            [draft.linear(draft.selected(states, lane), each[-1]) for lane, each in enumerate(sets)]
            for states in (draft.transposed(rows), last)
        )
        width = draft.shape(lasts[0])[-1]
        output = draft.reshaped(draft.joined(outputs, dim=1), (steps, batch, width * lanes))
        return [output, draft.reshaped(draft.joined(lasts), (Index.of(lanes), batch, width)), memory]

    def _recur(self, x: Ref, sets: Sequence[tuple[Ref, ...]], first: int, onsets: Sequence[Ref]) -> list[Ref]:
        draft, layers = self._draft, self._layers
        steps, batch, features = draft.shape(x)
        by_batch = draft.strides(x)[0].typical < draft.strides(x)[1].typical
        rows = draft.reshaped(draft.transposed(x) if by_batch else x, (steps * batch, features))
        drive = draft.linear(rows, draft.joined([each[0] for each in sets[: layers.directions]]))
        units = draft.shape(layers.hx[-1])[-1]
        shapes = [(steps, batch, units * layers.directions), *[(Index.of(len(sets)), batch, units)] * len(layers.hx)]
        flags = layers.has_biases, layers.bidirectional, by_batch
        initial = tuple(draft.sliced(state, first, first + len(sets)) for state in layers.hx)
        return draft.add(RECUR, (layers.cell, drive, tuple(onsets), initial, sum(sets, ()), *flags), *shapes)
