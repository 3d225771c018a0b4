"""Runs a deep trace again within a limit on memory, as for a training step whose activations do not fit in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from burnish.judge import operators, piecewise
from burnish.judge.recomputing import Graph
from burnish.judge.trace import Step, Trace, Value

_WIDE = torch.float64.itemsize
_TEMPORARIES = 6  # of a noisy operator, each as large as its largest tensor
_SHARES = 8  # of the room; a stretch makes one, and may need two others to be made again


class Sweep:
    """Each step runs whole and on tensors that lie as they did, so inside an oracle it is as if the function ran."""

    def __init__(self, trace: Trace, results: Mapping[str, Value], room: int) -> None:
        self._trace, self._results, self._room = trace, results, room
        steps = [step for step in trace.steps if not step.is_view]
        sources = {step: {*filter(None, (_base(value).step for value in step.operands))} for step in steps}
        self._graph = Graph(sources, {step: step.nbytes + _WIDE * sum(map(math.prod, step.shapes)) for step in steps})

    @property
    def plain_bytes(self) -> int:
        """About what a noisy run of the function itself holds at its peak, beside its results."""
        steps = list(self._graph.sources)
        temporaries = (_TEMPORARIES * _WIDE * piecewise.extent(step) for step in steps)
        return max(map(sum, zip(self._graph.holdings(steps), temporaries, strict=True)), default=0)

    def run(self, rewind: Callable[[int], None]) -> Iterator[tuple[str, Tensor]]:
        """Of a repeatable trace. Each result comes as soon as it is made, and state is written as by the function.

        `rewind` is given a step's number before the step runs, so that it can meet the same noise each time.
        """
        numbers = {step: number for number, step in enumerate(self._graph.sources)}
        held: dict[Step, list[Tensor]] = {}
        due: dict[Step | None, list[str]] = {step: [] for step in (None, *numbers)}
        for name, value in self._results.items():
            due[_base(value).step].append(name)
        for step, released in zip(self._order, self._graph.releases(self._order), strict=True):
            rewind(numbers[step])
            held[step] = _made(step, held, writes_state=step in due)
            yield from ((name, _tensor(held, self._results[name])) for name in due.pop(step, ()))
            for each in released:
                del held[each]
        yield from ((name, _tensor(held, self._results[name])) for name in due[None])

    @cached_property
    def _order(self) -> list[Step]:
        """What meets state that the function changes must do so at its own time. Batch norm only updates its own."""
        changing = {tensor.untyped_storage() for tensor in self._trace.written}

        def meets_state(step: Step) -> bool:
            updated = operators.written(step.op, step.arguments) if "batch_norm" in step.name else []
            values = operators.found(Value, [item for key, item in step.arguments.items() if key not in updated])
            owners = (value.owner for value in values if value.owner is not None)
            return any(operators.is_plain(owner) and owner.untyped_storage() in changing for owner in owners)

        return self._graph.order(self._room // _SHARES, [*filter(meets_state, self._graph.sources)])


def _made(step: Step, held: Mapping[Step, list[Tensor]], writes_state: bool) -> list[Tensor]:
    """What else it does in place, it does to a copy: the old value may be needed again."""
    arguments: dict[str, Any] = operators.mapped(Value, partial(_tensor, held), step.arguments)
    for key in operators.written(step.op, arguments):
        if not writes_state or any(value.owner is None for value in operators.found(Value, step.arguments[key])):
            arguments[key] = operators.mapped(Tensor, Tensor.clone, arguments[key])
    with operators.generators_at(step.draws):
        return operators.tensors(step.op(**arguments))


def _tensor(held: Mapping[Step, list[Tensor]], value: Value) -> Tensor:
    """Views cost nothing, so they are made where they are needed."""
    step = value.step
    if step is None:
        assert value.given is not None
        return value.given
    if not step.is_view:
        return held[step][value.position]
    views = step.op(**operators.mapped(Value, partial(_tensor, held), step.arguments))
    return operators.tensors(views)[value.position]


def _base(value: Value) -> Value:
    while value.step and value.step.is_view:
        value = value.step.operands[0]
    return value
