"""A plan as a graph of values, which rules read and build on. Equal calls are one value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from burnish.compiler.keyed import Keyed
from burnish.core.plan import Call, Plan, Ref, Spec, map_refs
from burnish.core.problem import Problem

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "expand"}
_MIND_LAYOUT = ("native_group_norm",)  # PyTorch copies the input before it calls these
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(eq=False)
class Value:
    """An input, or one result of a call. Adding 0 or multiplying by 1 makes no call, so numbers and values mix."""

    graph: Graph
    call: Call | None  # its references are to `Graph.values`
    name: str
    spec: Spec
    is_constant: bool  # it depends on weights alone

    @cached_property
    def kind(self) -> str:
        """Such as "addmm". Empty for an input, and for any result but a call's first."""
        return kind_of(self.call) if self.call and self.call.writes[0] == self.name else ""

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(self.graph.values[name] for name in self.call.reads) if self.call else ()

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By their names in the operator's schema, with the defaults."""
        assert self.call
        defaults = {argument.name: argument.default_value for argument in self.call.operator._schema.arguments}
        given = dict(zip(defaults, self.call.args, strict=False)) | self.call.kwargs
        return defaults | map_refs(given, lambda ref: self.graph.values[ref.name])

    @cached_property
    def is_view(self) -> bool:
        return self.call is not None and self.call.is_view

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape  # type: ignore[return-value]  # a plan with symbols makes no graph

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def unshaped(self) -> Value:
        """What it is a reshape of, or else itself."""
        return self.operands[0] if self.call and self.call.op == "aten.view.default" else self

    def then(self, op: str, *args: Any, **kwargs: Any) -> Value:
        return self.graph.make(f"aten.{op}", self, *args, **kwargs)[0]

    def again(self, change: Mapping[Value, Value]) -> Value:
        """The same call on other operands."""
        assert self.call
        if self.unshaped is not self:
            return change.get(self.unshaped, self.unshaped).reshaped(self.shape)
        values = self.graph.values
        args, kwargs = map_refs((self.call.args, self.call.kwargs), lambda r: change.get(v := values[r.name], v))
        if kind_of(self.call) in _MIND_LAYOUT and args[0].spec.strides != self.operands[0].spec.strides:
            args = (args[0].contiguous(), *args[1:])
        return self.graph.make(self.call.op, *args, **kwargs)[self.call.writes.index(self.name)]

    def reshaped(self, shape: Sequence[int]) -> Value:
        source, shape = self.unshaped, tuple(shape)
        try:
            return source if source.shape == shape else source.then("view.default", shape)
        except (RuntimeError, ValueError):  # its strides allow no such view
            return source.contiguous().then("view.default", shape)

    def contiguous(self) -> Value:
        return self.then("clone.default", memory_format=torch.contiguous_format)

    def cast(self, dtype: torch.dtype) -> Value:
        return self if self.spec.dtype == dtype else self.then("_to_copy.default", dtype=dtype)

    def at_rank(self, rank: int) -> Value:
        return self.reshaped((1,) * (rank - len(self.shape)) + self.shape)

    def permuted(self, order: Sequence[int]) -> Value:
        return self if list(order) == sorted(order) else self.then("permute.default", tuple(order))

    def sliced(self, dim: int, places: range) -> Value:
        is_whole = len(places) == self.shape[dim]
        return self if is_whole else self.then("slice.Tensor", dim, places[0], places[-1] + 1, places.step)

    def __add__(self, other: Term) -> Value:
        return self if other == 0 else self.then("add.Tensor", other)

    def __mul__(self, other: Term) -> Value:
        return self if other == 1 else self.then("mul.Tensor", other)

    __radd__, __rmul__ = __add__, __mul__


Term = Value | float


def kind_of(call: Call) -> str:
    return call.op.removeprefix("aten.").rpartition(".")[0]


def joined(parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].graph.make("aten.cat.default", tuple(parts), dim)[0]


def is_constant(term: Term) -> bool:
    return not isinstance(term, Value) or term.is_constant


@dataclass(eq=False)
class Graph:
    """It only grows. What counts is what `outputs` lead back to."""

    problem: Problem
    outputs: tuple[Value, ...] = ()
    values: dict[str, Value] = field(default_factory=dict)
    _made: dict[str, list[Value]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plan = self.problem.reference
        self.values = {name: Value(self, None, name, plan.specs[name], name in plan.weights) for name in plan.inputs}
        known = dict(self.values)
        for call in plan.steps:
            assert isinstance(call, Call)
            specs = tuple(plan.specs[name] for name in call.writes)
            args, kwargs = map_refs((call.args, call.kwargs), lambda ref: known[ref.name])
            if _is_reshape(call, plan):
                known[call.writes[0]] = args[0].reshaped(specs[0].shape)
            else:
                results = self._add(_referring(call.op, args, kwargs, call.origin), lambda _: specs)  # noqa: B023
                known.update(zip(call.writes, results, strict=True))
        self.outputs = tuple(known[name] for name in plan.outputs)

    def make(self, op: str, *args: Any, **kwargs: Any) -> list[Value]:
        return self._add(_referring(op, args, kwargs), self._specs)

    def with_change(self, change: Mapping[Value, Value]) -> tuple[Value, ...]:
        """What the outputs would be."""
        new = dict(change)
        for value in in_order(self.outputs):
            if value not in new and any(operand in new for operand in value.operands):
                new[value] = value.again(new)
        return tuple(new.get(output, output) for output in self.outputs)

    def to_plan(self) -> Plan:
        """With the reference's inputs and outputs, by name and by spec."""
        reference = self.problem.reference
        order = in_order(self.outputs)
        calls = list({value.call.writes: value.call for value in order if value.call}.values())
        specs = {name: value.spec for name, value in self.values.items()}
        names = {name: f"made{n}" for n, name in enumerate(name for call in calls for name in call.writes)}
        taken: set[Value] = set()
        for name, value in zip(reference.outputs, self.outputs, strict=True):
            memory, source = value.unshaped, value.name
            if not memory.call or memory.is_view or memory in taken or value.spec != reference.specs[name]:
                source = f"copy of {name}"
                calls.append(Call("aten.clone.default", (Ref(value.name),), {}, (source,)))
            names[source], specs[source] = name, reference.specs[name]
            taken.add(memory)
        outputs = tuple(next(old for old, new in names.items() if new == name) for name in reference.outputs)
        return replace(reference, steps=tuple(calls), outputs=outputs, specs=specs).renamed(names)

    def _add(self, call: Call, specs_of: Callable[[Call], Sequence[Spec]]) -> list[Value]:
        if (key := repr(call)) not in self._made:
            specs = specs_of(call)
            call = replace(call, writes=tuple(f"%{len(self.values) + n}" for n in range(len(specs))))
            constant = all(self.values[name].is_constant for name in call.reads)
            self._made[key] = [Value(self, call, *named, constant) for named in zip(call.writes, specs, strict=True)]
            self.values.update(zip(call.writes, self._made[key], strict=True))
        return self._made[key]

    def _specs(self, call: Call) -> list[Spec]:
        return specs_of_results(call, [self.values[name].spec for name in call.reads])


def specs_of_results(call: Call, operands: list[Spec]) -> list[Spec]:
    """Given those of what it reads."""
    numbered = replace(call, writes=()).renamed(lambda name: str(call.reads.index(name)))
    results = _on_meta(Keyed(repr((numbered, operands)), (numbered, operands)))
    devices = [spec.device for spec in operands if spec.shape] or [spec.device for spec in operands]
    return [replace(spec, device=str(call.kwargs.get("device") or devices[0])) for spec in results]


def in_order(outputs: Iterable[Value]) -> list[Value]:
    """Each after its operands, of which the largest comes last: a call fuses with the latest that it reads."""
    order: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in order:
            for operand in sorted(value.operands, key=lambda operand: operand.elements):
                visit(operand)
            order[value] = None

    for output in outputs:
        visit(output)
    return list(order)


def _is_reshape(call: Call, plan: Plan) -> bool:
    if call.op.split(".")[1] not in _RESHAPES:
        return False
    old, new = plan.specs[call.reads[0]], plan.specs[call.writes[0]]
    return old.dtype == new.dtype and math.prod(old.shape) == math.prod(new.shape)


def _referring(op: str, args: Any, kwargs: Mapping[str, Any], origin: str = "") -> Call:
    def plain(argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(map(plain, argument))
        return Ref(argument.name) if isinstance(argument, Value) else argument

    return Call(op, plain(args), {key: plain(argument) for key, argument in kwargs.items()}, (), origin)


@lru_cache(4096)
def _on_meta(question: Keyed[tuple[Call, list[Spec]]]) -> list[Spec]:
    call, operands = question.value
    empty: Any = torch.empty_strided
    tensors = [empty(spec.shape, spec.strides, dtype=spec.dtype, device="meta") for spec in operands]
    args, kwargs = map_refs((call.args, call.kwargs), lambda ref: tensors[int(ref.name)])
    results = call.operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    layout = _CHANNELS_LAST.get(tensors[0].dim()) if kind_of(call) == "convolution" else None
    if layout and any(x.is_contiguous(memory_format=layout) and not x.is_contiguous() for x in args[:2]):
        results = results.contiguous(memory_format=layout)  # as on a real device
    return [Spec.of(result) for result in (results if isinstance(results, tuple | list) else [results])]
