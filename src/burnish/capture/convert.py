"""From a graph of ATen operators to a plan. Every way of capturing ends here."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture.internals import OpOverload, as_python
from burnish.capture.recurrent import REAL_NAMES
from burnish.capture.sizes import Speller, Unspeakable
from burnish.capture.tidying import tidy
from burnish.core.errors import first_line
from burnish.core.literal import LITERAL
from burnish.core.plan import Call, Plan, Ref, Size, Spec, Symbol
from burnish.core.tree import CONSTANTS

aten = torch.ops.aten

_METADATA_ASSERTS = {aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default}


class Inexpressible(Exception):
    """A plan cannot say what this code does. The message is a clause such as "it returns a sparse tensor"."""


@contextmanager
def because(clause: str) -> Iterator[None]:
    """Tracing runs the user's code on tensors that have no values, so any error only means that there is no plan."""
    try:
        yield
    except Inexpressible:
        raise
    except Exception as error:
        raise Inexpressible(f"{clause} with {first_line(error)}") from error


def to_plan(module: fx.GraphModule, weights: Collection[int], sizes: Mapping[Symbol, torch.SymInt]) -> Plan:
    tidy(module.graph)
    converter = _Converter(module, sizes)
    *nodes, output = module.graph.nodes
    for node in nodes:
        converter.add(node)
    inputs = tuple(node.name for node in nodes if node.op == "placeholder")
    written = {call.reads[0] for call in converter.calls if call.op == "aten.copy_.default"}
    return (
        Plan(
            inputs=inputs,
            steps=tuple(converter.calls),
            outputs=tuple(converter.values[node].name for node in output.args[0]),
            specs=converter.specs,
            weights=tuple(name for position, name in enumerate(inputs) if position in weights and name not in written),
            symbols=tuple(sizes),
        )
        .pruned()
        .canonical()
    )


class _Converter:
    def __init__(self, module: fx.GraphModule, sizes: Mapping[Symbol, torch.SymInt]) -> None:
        self.module = module
        self.speller = Speller(sizes)
        self.values: dict[fx.Node, Any] = {}  # what stands for each node among the arguments of a call
        self.specs: dict[str, Spec] = {}
        self.calls: list[Call] = []

    def add(self, node: fx.Node) -> None:
        example = node.meta.get("val")
        if node.op == "placeholder":
            self.values[node] = self.name(node.name, example, [])
        elif node.op == "get_attr":
            self.literal(node, getattr(self.module, str(node.target)))
        elif node.target is aten.lift_fresh_copy.default:
            self.values[node] = self.argument(node.args[0])
        elif node.target is operator.getitem:
            results, index = self.argument(node.args)
            self.values[node] = results[index]
        elif isinstance(example, torch.SymInt) or (
            isinstance(example, torch.SymFloat | torch.SymBool) and not isinstance(node.target, OpOverload)
        ):
            self.values[node] = self.number(example)
        elif not isinstance(node.target, OpOverload):
            raise Inexpressible(f"it uses {getattr(node.target, '__name__', node.target)}, which is not an operator")
        elif node.target not in _METADATA_ASSERTS:
            self.call(node, REAL_NAMES.get(str(node.target), str(node.target)))

    def call(self, node: fx.Node, op: str) -> None:
        args = self.argument(node.args)
        kwargs = {key: self.argument(value) for key, value in node.kwargs.items()}
        results = self.emit(node.name, node.meta.get("val"), op, args, kwargs, node.meta.get("origin", ""))
        self.values[node] = args[0] if node.target is aten.copy_.default else results

    def emit(self, name: str, example: Any, op: str, args: Any, kwargs: dict[str, Any], origin: str) -> Any:
        writes: list[str] = []
        results = None if example is None else self.name(name, example, writes)
        self.calls.append(Call(op, args, kwargs, tuple(writes), origin))
        return results

    def literal(self, node: fx.Node, value: Any) -> None:
        """A tensor that the code spells out, as in `torch.tensor([1, 2])`, is spelled out in the plan too."""
        if not isinstance(value, Tensor):
            raise Inexpressible("it uses a higher-order operator, such as torch.cond")
        if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
            raise Inexpressible("it reads a tensor that is neither an argument nor held by the model")
        origin = node.meta.get("origin", "")
        numbers, shape = tuple(value.flatten().tolist()), tuple(value.shape)
        if len(numbers) == 1:
            place = {"dtype": value.dtype, "device": value.device}
            self.values[node] = self.emit(node.name, value, "aten.full.default", (shape, numbers[0]), place, origin)
            return
        on_cpu = value.cpu().contiguous()
        made = self.emit(f"{node.name}__cpu", on_cpu, LITERAL, (numbers, shape), {"dtype": value.dtype}, origin)
        if not value.is_cpu:
            made = self.emit(node.name, value, "aten._to_copy.default", (made,), {"device": value.device}, origin)
        self.values[node] = made

    def name(self, name: str, example: Any, names: list[str]) -> Any:
        """Gives each result a name and a spec, and returns references in the results' own structure."""
        if isinstance(example, tuple | list):
            return tuple(self.name(f"{name}__{index}", item, names) for index, item in enumerate(example))
        if isinstance(example, Tensor):
            if example.layout != torch.strided or example.is_conj() or example.is_neg():
                raise Inexpressible("it makes a sparse or lazily conjugated tensor")
            shape, strides = (tuple(map(self.size, sizes)) for sizes in (example.shape, example.stride()))
            self.specs[name] = Spec(shape, strides, example.dtype, str(example.device))
        names.append(name)
        return Ref(name)

    def argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.values[value]
        if isinstance(value, tuple | list):
            return tuple(map(self.argument, value))
        if not isinstance(value, CONSTANTS):
            raise Inexpressible(f"it passes a {type(value).__name__} to an operator")
        return value

    def size(self, size: int | torch.SymInt) -> Size:
        try:
            return self.speller.size(size)
        except Unspeakable:
            raise Inexpressible(f"it computes a size in a way that a plan cannot, as {size}") from None

    def number(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Ref | int:
        """As a size where it is one, since kernels can take those. Operators can take any formula."""
        if isinstance(number, torch.SymInt):
            with suppress(Unspeakable):
                return Ref(size) if isinstance(size := self.speller.size(number), str) else size
        return Ref(as_python(number.node.expr, self.speller.symbols))
