"""Decides, in straight-line code, whether a call is one that the plans were made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.core import source, tree
from burnish.core.plan import Spec
from burnish.core.precision import Precision
from burnish.core.sizes import Range, Sizes, agree, varies
from burnish.core.tree import Flat, Tree
from burnish.runtime import internals

GRADIENTS = "it needs gradients, and Burnish optimised inference alone"
SPELLING = "it passes other arguments than the example did"

# From `args` and `kwargs` to the tensors among them, or to the reason why the call misses.
Guard = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Tensor, ...] | str]


@dataclass(frozen=True)
class Contract:
    """The example's arguments, and those of PyTorch's global settings that change what a model computes."""

    arguments: Tree  # of the pair (args, kwargs)
    autocast: dict[str, torch.dtype | None]  # by type of device
    default_dtype: torch.dtype
    function_modes: tuple[str, ...]
    precision: Precision
    deterministic: bool
    ranges: tuple[Range, ...] = field(default=(), metadata={"sparse": True})  # of the sizes in the arguments' specs
    trains: bool = field(default=False, metadata={"sparse": True})  # whether calls may need gradients

    @property
    def specs(self) -> list[Spec]:
        return [node.spec for node in self.arguments.walk() if node.spec]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], device_type: str) -> Contract:
        return Contract(
            arguments=Flat((args, kwargs)).tree,
            autocast={kind: _autocast(kind) for kind in dict.fromkeys(("cpu", device_type))},
            default_dtype=torch.get_default_dtype(),
            function_modes=internals.function_mode_names(),
            precision=Precision.current() if device_type == "cuda" else Precision(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )


def _autocast(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def size_reader(contract: Contract) -> Callable[[Sequence[Tensor]], Sizes]:
    """From the tensors of a call that has passed the guard, to the values of the symbols."""
    dims = {size: (at, dim) for at, spec in enumerate(contract.specs) for dim, size in enumerate(spec.shape)}
    places = [(each, *dims[each.size]) for each in contract.ranges]
    return lambda tensors: {each.symbol: tensors[at].shape[dim] // each.step for each, at, dim in places}


def guard(contract: Contract, weights_need_gradients: Callable[[], bool]) -> Guard:
    writer = _Writer(contract.ranges)
    writer.settings(contract)
    writer.arguments(*contract.arguments.items)
    if contract.trains:
        return writer.function()
    needs = [f"{name}.requires_grad" for name in writer.tensors] + [f"{writer.share(weights_need_gradients)}()"]
    writer.miss_if(f"{writer.share(torch.is_grad_enabled)}() and ({' or '.join(needs)})", GRADIENTS)
    return writer.function()


class _Writer:
    """Every value, name and message reaches the code through `share`, so no text of the user's is ever source."""

    def __init__(self, ranges: Sequence[Range]) -> None:
        self.tensors: list[str] = []
        self._ranges = {each.size: each for each in ranges}
        self._symbols: dict[str, str] = {}  # the variables of those that have been met
        self._containers: dict[int, str] = {}
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {}

    def function(self) -> Guard:
        lines = [*self._lines, f"return ({''.join(f'{name}, ' for name in self.tensors)})"]
        source = "\n    ".join(["def guard(args, kwargs):", *lines])
        exec(compile(source, "<burnish guard>", "exec", dont_inherit=True), self._scope)
        return self._scope.pop("guard")

    def share(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def miss_if(self, condition: str, reason: str) -> None:
        self._lines.append(f"if {condition}: return {self.share(reason)}")

    def settings(self, contract: Contract) -> None:
        share = self.share
        self.miss_if(f"{share(internals.is_transforming)}()", "it runs under a dispatch mode, a transform or a tracer")
        modes = f"{share(internals.function_mode_names)}() != {share(contract.function_modes)}"
        modes = modes if contract.function_modes else f"{share(internals.function_modes)}()"
        self.miss_if(modes, "the default device or a torch function mode differs from the example's")
        for kind, dtype in contract.autocast.items():
            self.miss_if(f"{share(_autocast)}({share(kind)}) != {share(dtype)}", "autocast differs from the example's")
        changed = f"{share(torch.get_default_dtype)}() != {share(contract.default_dtype)}"
        self.miss_if(changed, f"the default dtype is no longer {contract.default_dtype}")
        if not contract.deterministic:
            self.miss_if(f"{share(torch.are_deterministic_algorithms_enabled)}()", "it must be deterministic")
        for flag, was_permitted in vars(contract.precision).items():
            if was_permitted:
                self.miss_if(f"not {share(Precision.current)}().{flag}", "PyTorch's flags no longer permit TF32")

    def arguments(self, args: Tree, kwargs: Tree) -> None:
        self.miss_if(f"len(args) != {len(args.items)} or tuple(kwargs) != {self.share(kwargs.keys)}", SPELLING)
        for position, item in enumerate(args.items):
            self._value(item, f"args[{position}]", f"argument {position}")
        for key, item in zip(kwargs.keys, kwargs.items, strict=True):
            self._value(item, f"kwargs[{self.share(key)}]", f"argument {key}")

    def _value(self, node: Tree, expression: str, label: str) -> None:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        if node.spec is not None:
            self._tensor(node.spec, name, label)
        elif node.kind == "again":
            self.miss_if(f"{name} is not {self._containers[node.value]}", f"{label} is not shared as in the example")
        elif node.kind == "constant":
            # As text, NaN equals itself and -0.0 differs from 0.0.
            text, known = (f"repr({name})", repr(node.value)) if _is_inexact(node.value) else (name, node.value)
            differs = f"type({name}) is not {self.share(type(node.value))} or {text} != {self.share(known)}"
            self.miss_if(differs, f"{label} is not {node.value!r}")
        else:
            differs = f"{self.share(tree.class_name)}(type({name})) != {self.share(node.cls)}"
            self.miss_if(differs, f"{label} is not a {node.cls.partition(':')[2]}")
            if node.kind == "member":
                self.miss_if(f"{name}.name != {self.share(node.value)}", f"{label} is not {node.value}")
            elif node.kind != "opaque":  # which only Dynamo admits, and guards
                self._container(node, name, label)

    def _tensor(self, spec: Spec, name: str, label: str) -> None:
        share = self.share
        self.miss_if(f"not {share(tree.is_plain_tensor)}({name})", f"{label} is not a plain, dense tensor")
        self.miss_if(f"{name}.dtype is not {share(spec.dtype)}", f"{label} is not of type {spec.dtype}")
        self.miss_if(f"{name}.device != {share(torch.device(spec.device))}", f"{label} is not on {spec.device}")
        self.tensors.append(name)
        if varies(spec):
            return self._varying(spec, name, label)
        self.miss_if(f"{name}.shape != {share(spec.shape)}", f"the shape of {label} is not {spec.shape}")
        self.miss_if(f"{name}.stride() != {share(spec.strides)}", f"the strides of {label} are not {spec.strides}")

    def _varying(self, spec: Spec, name: str, label: str) -> None:
        ranges = [self._ranges[size] if isinstance(size, str) else None for size in spec.shape]
        pattern = ", ".join(each.name if each else str(size) for each, size in zip(ranges, spec.shape, strict=True))
        misshapen = f"the shape of {label} is not ({pattern})"
        self.miss_if(f"{name}.ndim != {len(ranges)}", misshapen)
        for dim, each in enumerate(ranges):
            if each and each.symbol not in self._symbols:
                symbol = self._symbols[each.symbol] = f"s{len(self._symbols)}"
                admitted = self.share(range(each.low, each.high + 1, each.step))
                self.miss_if(f"{name}.shape[{dim}] not in {admitted}", f"the shape of {label} lies outside {each}")
                self._lines.append(f"{symbol} = {name}.shape[{dim}] // {self.share(each.step)}")
        shape, strides = (
            source.group([source.size(size, self._symbols) for size in sizes]) for sizes in (spec.shape, spec.strides)
        )
        self.miss_if(f"{name}.shape != {shape}", misshapen)
        differs = f"{name}.stride() != {strides} and not {self.share(agree)}({name}.shape, {name}.stride(), {strides})"
        self.miss_if(differs, f"{label} has gaps, or its dimensions lie in another order than the example's")

    def _container(self, node: Tree, name: str, label: str) -> None:
        self._containers[node.value] = name
        keys: Sequence[Any] = range(len(node.items))
        if node.kind == "mapping":
            keys = node.keys
            self.miss_if(f"tuple({name}) != {self.share(keys)}", f"the keys of {label} are not {keys}")
        elif node.kind == "sequence":
            self.miss_if(f"len({name}) != {len(keys)}", f"the length of {label} is not {len(keys)}")
        for key, item in zip(keys, node.items, strict=True):
            self._value(item, f"{name}[{self.share(key)}]", f"{label}[{key!r}]")
        if not node.cls.startswith("builtins:"):
            self._lines.append(f"{name}_has = {self.share(tree.attributes_of)}({name})")
            names = self.share(set(node.attributes))
            self.miss_if(f"{name}_has.keys() != {names}", f"{label} has other attributes than in the example")
        for attribute, item in node.attributes.items():
            self._value(item, f"{name}_has[{self.share(attribute)}]", f"{label}.{attribute}")


def _is_inexact(value: Any) -> bool:
    return isinstance(value, float | complex)
