"""Who makes and who reads each value of a plan of calls, for the passes that change a whole graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.rewrite.graph import specs_of_results
from burnish.core.plan import Call, Plan, Ref

RESHAPES = ("view.default", "_unsafe_view.default")


class Wiring:
    """A pass says what stands in the place of a call. The makers and readers stay those of the plan as it was.

    Operators are named without their "aten.".
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.specs = plan, dict(plan.specs)
        self.calls = [step for step in plan.steps if isinstance(step, Call)]
        self._makers = {name: call for call in self.calls for name in call.writes}
        self._readers: dict[str, list[Call]] = defaultdict(list)
        for call in self.calls:
            for name in call.reads:
                self._readers[name].append(call)
        self._outputs = set(plan.outputs)
        self._replacements: dict[tuple[str, ...], tuple[Call, ...]] = {}

    def maker(self, argument: object, *ops: str) -> Call | None:
        call = self._makers.get(argument.name) if isinstance(argument, Ref) else None
        return call if call and call.op.removeprefix("aten.") in ops else None

    def readers(self, name: str, *ops: str) -> list[Call]:
        return [call for call in self._readers[name] if not ops or call.op.removeprefix("aten.") in ops]

    def is_used(self, name: str) -> bool:
        return bool(self._readers[name]) or name in self._outputs

    def sole_reader(self, name: str, *ops: str) -> Call | None:
        is_private = len(self._readers[name]) == 1 and name not in self._outputs
        return next(iter(self.readers(name, *ops)), None) if is_private else None

    def likeness(self, name: str) -> str:
        """Equal for equal views of one value."""
        call = self._makers.get(name)
        if call is None or not call.is_view:
            return name
        return repr((call.op, self.likeness(call.reads[0]), call.args[1:], call.kwargs, call.writes.index(name)))

    def new(self, beside: Call, op: str, *args: Any) -> Call:
        """A call with one result, whose operands have static sizes."""
        call = Call(f"aten.{op}", args, {}, (name := f"{beside.writes[0]}_{len(self.specs)}",), beside.origin)
        (self.specs[name],) = specs_of_results(call, [self.specs[read] for read in call.reads])
        return call

    def substitute(self, call: Call, *others: Call) -> None:
        self._replacements[call.writes] = others

    def substitute_copy(self, call: Call, view: Call) -> None:
        """Of a call whose one result is contiguous."""
        layout = {"memory_format": torch.contiguous_format}
        self.substitute(call, view, replace(call, op="aten.clone.default", args=(result(view),), kwargs=layout))

    def changed(self) -> Plan:
        if not self._replacements:
            return self.plan
        calls = [each for call in self.calls for each in self._replacements.get(call.writes, [call])]
        return replace(self.plan, steps=tuple(_when_ready(calls)), specs=self.specs).pruned()


def result(call: Call) -> Ref:
    return Ref(call.writes[0])


def _when_ready(calls: Sequence[Call]) -> Iterator[Call]:
    """In their order, except that each waits for its operands."""
    unmade, waiting = {name for call in calls for name in call.writes}, defaultdict[str, list[Call]](list)
    pending = [*reversed(calls)]
    while pending:
        call = pending.pop()
        if missing := next((name for name in call.reads if name in unmade), None):
            waiting[missing].append(call)
        else:
            unmade.difference_update(call.writes)
            pending += reversed([each for name in call.writes for each in waiting.pop(name, ())])
            yield call
    assert not waiting, f"the calls that make {sorted(waiting)} wait for each other"
