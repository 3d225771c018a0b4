"""All that a model can reach: its tensors, its Python state and its code.

One walk serves to find the weights of a module or a function, to notice side effects, to undo them, and to tell one
model from another. It follows attributes, containers and closures everywhere, and globals in the user's own code.
"""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from burnish.core.plan import digest
from burnish.core.tree import CONSTANTS

UNSET = object()
_MOST_ITEMS = 10_000  # a larger container is a table or a data set
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")


@dataclass(frozen=True, eq=False)
class Variable:
    """A global, a class attribute, a slot, or the contents of a closure's cell."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, UNSET)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, UNSET)
        with suppress(AttributeError, ValueError):
            return getattr(self.owner, self.name)
        return UNSET

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner.pop(self.name, None) if value is UNSET else self.owner.update({self.name: value})
        else:
            delattr(self.owner, self.name) if value is UNSET else setattr(self.owner, self.name, value)


class State:
    """What can be reached from a root now. Paths read like a state dict's keys: "layers.0.weight"."""

    def __init__(self, root: Any) -> None:
        self.edges: list[tuple[str, Any]] = []  # a value appears once for each place that holds it
        self.paths: dict[int, str] = {}  # the shortest, by `id`
        queue = deque([("", root)])
        while queue:
            path, value = edge = queue.popleft()
            self.edges.append(edge)
            if type(value) not in CONSTANTS and id(value) not in self.paths:
                self.paths[id(value)] = path
                queue.extend((".".join(filter(None, (path, label))), child) for label, child in _children(value))

    @property
    def values(self) -> list[Any]:
        return list({id(value): value for _, value in self.edges if id(value) in self.paths}.values())

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Under each of their paths."""
        return {path: value for path, value in self.edges if isinstance(value, Tensor)}

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The tensors that can be given gradients, each under its first path."""
        return {self.paths[id(value)]: value for value in self.values if isinstance(value, Tensor) and value.is_leaf}

    @property
    def modules(self) -> list[nn.Module]:
        return [value for value in self.values if isinstance(value, nn.Module)]

    def outline(self) -> dict[str, str]:
        """The layers and parameters, in words. It outlasts training, and any change of settings."""
        layers = {self.paths[id(module)]: f"a {type(module).__name__}" for module in self.modules}
        return layers | {
            path: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device.type}"
            for path, tensor in self.tensors.items()
            if isinstance(tensor, nn.Parameter)
        }

    def fingerprint(self) -> str:
        """Changes with anything but the values of tensors, and so also with much that does not matter."""
        return digest(*((path, self.paths.get(id(value)), _essence(value)) for path, value in self.edges))


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """An empty label leaves the path as it is."""
    if isinstance(value, Variable):
        yield "", value.get()
    elif isinstance(value, FunctionType):
        yield from _function_children(value)
    elif isinstance(value, MethodType | staticmethod | classmethod | property | partial):
        parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
        yield from ((part, getattr(value, part)) for part in parts if hasattr(value, part))
    elif isinstance(value, type):
        if _is_own(sys.modules.get(value.__module__)):
            yield from ((name, Variable(value, name)) for name in vars(value) if not _is_bookkeeping(name))
            yield "__bases__", value.__bases__
    elif isinstance(value, dict | list | tuple | deque) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            label = str(key) if isinstance(key, (*CONSTANTS, Enum)) else type(key).__name__
            if not label.startswith(("_state_dict_", "_load_state_dict_")):  # hooks that no call runs
                yield "" if label in _REGISTRIES else label, item
    if _has_state(value):
        yield "", getattr(value, "__dict__", None)
        yield from ((name, Variable(value, name)) for name in _slots(type(value)))
        yield "__class__", type(value)


def _function_children(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, Variable(cell, "cell_contents")
    if not _is_library(code.co_filename):
        yield from (("__defaults__", function.__defaults__), ("__kwdefaults__", function.__kwdefaults__))
        yield "", vars(function)
        names = dict.fromkeys(name for inner in _nested(code) for name in inner.co_names)
        instructions = (instruction for inner in _nested(code) for instruction in dis.get_instructions(inner))
        for name in dict.fromkeys(each.argval for each in instructions if each.opname.endswith("_GLOBAL")):
            yield name, Variable(function.__globals__, name)
            if isinstance(module := function.__globals__.get(name), ModuleType) and _is_own(module):
                yield from ((f"{name}.{member}", Variable(vars(module), member)) for member in names)


def _has_state(value: Any) -> bool:
    """Loggers, locks and the like lead to the whole process, and operators and engines to caches of their own."""
    if isinstance(value, type | ModuleType | Tensor | Enum):
        return False
    package = str(type(value).__module__).partition(".")[0]
    if package in ("burnish", "torch"):
        return isinstance(value, nn.Module)
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names or package == "argparse"


def _slots(cls: type) -> list[str]:
    members = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, member in each.items() if isinstance(member, MemberDescriptorType)]


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(("__", "_abc_")) and name != "__call__"


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def _is_own(module: ModuleType | None) -> bool:
    """A notebook's module has no file, and one that was loaded from a path may be absent from `sys.modules`."""
    if module is None:
        return True
    return module.__name__ not in sys.stdlib_module_names and not _is_library(vars(module).get("__file__") or "")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _essence(value: Any) -> object:
    if type(value) in CONSTANTS or isinstance(value, Enum | slice | range):
        return value
    if isinstance(value, Tensor):
        return value.dtype, tuple(value.shape), tuple(value.stride()) if not value.is_sparse else ()
    if isinstance(value, set | frozenset):
        return sorted(repr(_essence(item)) for item in value)
    if isinstance(value, FunctionType) and not _is_library(value.__code__.co_filename):
        return [(code.co_code, code.co_names, *map(_literal, code.co_consts)) for code in _nested(value.__code__)]
    if hasattr(type(value), "__array_interface__"):
        return digest(value.shape, value.tobytes())
    named = value if isinstance(value, type | ModuleType) or hasattr(type(value), "__call__") else type(value)  # noqa: B004
    package = str(getattr(named, "__module__", "")).partition(".")[0]
    version = None if package == "torch" else getattr(sys.modules.get(package), "__version__", None)
    return getattr(named, "__name__", type(value).__name__), version


def _literal(constant: object) -> object:
    return constant if isinstance(constant, tuple) else _essence(constant)
