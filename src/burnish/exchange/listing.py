"""A plan as the text of a module, for people and LLMs to read. Problem files and solutions share it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from burnish.capture.recurrent import REAL_NAMES
from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.literal import LITERAL
from burnish.core.loops import MOST_UNPACKED
from burnish.core.plan import Call, Plan, Ref, Spec, Step
from burnish.runtime import internals, operators

ATEN = "aten = torch.ops.aten"


class Listing:
    """Writes steps in their order. Values have their canonical names, so none can hide a name that the file needs."""

    def __init__(self, plan: Plan) -> None:
        if plan.symbols:
            raise BurnishError("Only a plan for fixed shapes can be written as a file. Give it fixed sizes.")
        self.plan = plan = plan.canonical()
        self.arguments = tuple(name for name in plan.inputs if name not in plan.weights)
        self.used = {name for step in plan.steps for name in step.reads}.union(plan.outputs)
        if unknown := self.used.difference(plan.names()):
            raise source.malformed(f"nothing makes {min(unknown)!r}")
        self.aliases = {name: f"self.{name}" for name in plan.weights}
        self._places: dict[str, tuple[str, int, int]] = {}  # a list, the value's index there, and the list's length
        self._origin = ""

    def module(self, name: str, body: Sequence[str]) -> str:
        plan, lines = self.plan, [f"class {name}(torch.nn.Module):"]
        if plan.weights:
            lines += [f"    def __init__({', '.join(['self', *plan.weights])}):", "        super().__init__()"]
            for weight in plan.weights:
                held = f"self.{weight} = torch.nn.Parameter({weight}, requires_grad=False)"
                lines.append(f"        {held}{self._remark([weight])}")
            lines.append("")
        lines.append(f"    def forward({', '.join(['self', *self.arguments])}):")
        given = [f"# {argument}: {described(plan.specs[argument])}" for argument in self.arguments]
        return "\n".join(lines + [f"        {line}" for line in (*given, *body)])

    def step(self, step: Step) -> Iterator[str]:
        """A call, after the user's line where that is not the one of the call before."""
        if not isinstance(step, Call):
            raise source.malformed("a reference launches a kernel")
        operators.check(step)
        if step.origin and step.origin != self._origin:
            self._origin = step.origin
            yield f"# from {_inert(step.origin.rpartition('/')[2])}"
        expression = self._expression(step)
        is_list = [isinstance(result.type, torch.ListType) for result in internals.schema(step.operator).returns]
        if len(is_list) > 1 and any(is_list):
            expression = f"torch.utils._pytree.tree_leaves({expression})"
        targets = self.targets(step, is_sequence=is_list != [False])
        yield f"{targets} = {expression}{self._remark(step.writes)}" if targets else expression

    def targets(self, step: Step, is_sequence: bool) -> str:
        if isinstance(step, Call) and len(step.writes) > MOST_UNPACKED:
            return self.hold_in_list(step.writes)
        targets = [name if name in self.used else "_" for name in step.writes]
        return source.group(targets) if len(targets) == 1 and is_sequence else ", ".join(targets)

    def hold_in_list(self, names: Sequence[str]) -> str:
        """From here on these values are the items of a list, whose name is returned."""
        variable = f"{names[0]}s"
        for index, name in enumerate(names):
            self._places[name], self.aliases[name] = (variable, index, len(names)), f"{variable}[{index}]"
        return variable

    def as_run(self, names: Sequence[str]) -> tuple[str, range] | None:
        """The list that holds these values at even distances, and their indices."""
        places = [self._places.get(name, ("", 0, 0))[:2] for name in names]
        (variable, first), (_, second) = places[:2]
        indices = range(first, first + len(names) * (second - first), second - first or 1)
        return (variable, indices) if places == [(variable, index) for index in indices] else None

    def literal(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            items = [item for _, group in groupby(value, self._list_of) for item in self._items(list(group))]
            return items[0][1:] if len(items) == 1 and items[0].startswith("*") else f"[{', '.join(items)}]"
        if isinstance(value, torch.device):
            return self.device(str(value))
        return source.literal(value, self.name)

    def device(self, device: str) -> str:
        """That of an input, if one lies there, so that the file runs wherever its inputs are put."""
        names = (*self.arguments, *self.plan.weights)
        there = (name for name in names if self.plan.specs[name].device in (device, f"{device}:0"))
        return next((f"{self.name(name)}.device" for name in there), repr(device))

    def name(self, name: str) -> str:
        return self.aliases.get(name, name)

    def _expression(self, call: Call) -> str:
        if call.op == LITERAL:  # so that the file needs only PyTorch
            nested, dtype = call.operator(*call.args, **call.kwargs).tolist(), self.literal(call.kwargs["dtype"])
            return f'torch.tensor({self.literal(nested)}, dtype={dtype}, device="cpu")'
        named = [f"{_word(key)}={self.literal(value)}" for key, value in call.kwargs.items()]
        return f"{_function(call)}({', '.join([*map(self.literal, call.args), *named])})"

    def _list_of(self, value: Any) -> str:
        return self._places[value.name][0] if isinstance(value, Ref) and value.name in self._places else ""

    def _items(self, values: list[Any]) -> list[str]:
        """A whole list, forwards or backwards, is one item."""
        is_as_long = self._list_of(values[0]) and len(values) == self._places[values[0].name][2]
        if is_as_long and (run := self.as_run([ref.name for ref in values])):
            return [f"*{run[0]}{'[::-1]' * (run[1].step < 0)}"]
        return list(map(self.literal, values))

    def _remark(self, names: Sequence[str]) -> str:
        specs = [described(self.plan.specs[name]) if name in self.plan.specs else "no tensor" for name in names]
        runs = ((spec, len(list(group))) for spec, group in groupby(specs))
        return f"  # {'; '.join(spec if count == 1 else f'{count} x {spec}' for spec, count in runs)}"


def described(spec: Spec) -> str:
    strides = "" if is_contiguous(spec) else f", strides {sizes(spec.strides)}"
    return f"{str(spec.dtype).removeprefix('torch.')}[{', '.join(map(str, numbers(spec.shape)))}]{strides}"


def is_contiguous(spec: Spec) -> bool:
    return torch.empty(numbers(spec.shape), device="meta").stride() == spec.strides


def numbers(values: Sequence[int | str]) -> tuple[int, ...]:
    return tuple(map(int, values))


def sizes(values: Sequence[int | str]) -> str:
    return str(numbers(values))


def _inert(text: str) -> str:
    """Fit for a comment: it cannot end the line."""
    return re.sub(r"[^\w .,:()<>+-]", "?", text)[:200]


def _function(call: Call) -> str:
    library, operator, overload = map(_word, call.op.split("."))
    if call.op in REAL_NAMES.values():  # a recurrent layer, which a trace keeps whole only under this name
        return f"torch.{operator}"
    return f"{'' if library == 'aten' else 'torch.ops.'}{library}.{operator}.{overload}"


def _word(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise source.malformed(f"{text!r} cannot be written as a name")
    return text
