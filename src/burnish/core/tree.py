"""The Python values around the tensors of a call, as data."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch

from burnish.core.plan import Spec

CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_ITEMS = 4096  # a larger container is a table or a data set, and no part of a signature


@dataclass(frozen=True)
class Tree:
    """A container is a class, items and attributes, which covers named tuples, dataclasses and their mixtures.

    Of an opaque value only the class is known. A container that is met twice is "again" the second time. Tensors
    are numbered in the order of `walk`.
    """

    kind: Literal["tensor", "constant", "member", "opaque", "sequence", "mapping", "object", "again"]
    cls: str = ""  # as `class_name` gives it
    value: Any = None  # of a constant; the name of an enumeration's member; the number of a container
    spec: Spec | None = None
    keys: tuple[Any, ...] = ()  # of a mapping's items
    items: tuple[Tree, ...] = ()
    attributes: dict[str, Tree] = field(default_factory=dict)

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in (*self.items, *self.attributes.values()):
            yield from child.walk()

    @property
    def opaque(self) -> str | None:
        """The class of the first value that the tree does not describe."""
        return next((node.cls.partition(":")[2] for node in self.walk() if node.kind == "opaque"), None)


def is_plain_tensor(value: Any) -> bool:
    """Whether its spec and its memory say all that there is to say."""
    if type(value) not in PLAIN_TENSORS or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())


class Flat:
    """A value taken apart."""

    def __init__(self, value: Any, is_tensor: Callable[[Any], bool] = is_plain_tensor) -> None:
        self._is_tensor = is_tensor
        self.tensors: list[torch.Tensor] = []
        self.containers: dict[int, int] = {}  # from `id` to number; not tuples, whose identity says nothing
        self.classes: dict[str, type] = {}
        self.tree = self._describe(value, ())

    def _describe(self, value: Any, above: tuple[int, ...]) -> Tree:
        if type(value) in CONSTANTS:
            return Tree("constant", value=value)
        if self._is_tensor(value):
            self.tensors.append(value)
            return Tree("tensor", spec=Spec.of(value))
        cls = class_name(type(value))
        self.classes[cls] = type(value)
        if isinstance(value, Enum) and value.name in type(value).__members__:
            return Tree("member", cls, value.name)
        kind = _container_kind(value)
        if kind is None or id(value) in above:
            return Tree("opaque", cls)
        if id(value) in self.containers:
            return Tree("again", value=self.containers[id(value)])
        number = None if isinstance(value, tuple) else self.containers.setdefault(id(value), len(self.containers))
        describe = partial(self._describe, above=(*above, id(value)))
        keys = tuple(value) if kind == "mapping" else ()
        items = tuple(map(describe, items_of(value)))
        attributes = {name: describe(item) for name, item in attributes_of(value).items()}
        return Tree(kind, cls, number, keys=keys, items=items, attributes=attributes)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def items_of(value: Any) -> Sequence[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in `__dict__`, and those in slots."""
    if not hasattr(type(value), "__slots__"):
        return getattr(value, "__dict__", {})
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}


def _container_kind(value: Any) -> Literal["sequence", "mapping", "object"] | None:
    if isinstance(value, tuple | list):
        return "sequence" if len(value) <= _MOST_ITEMS else None
    if isinstance(value, dict):
        is_plain = len(value) <= _MOST_ITEMS and not hasattr(value, "default_factory")
        return "mapping" if is_plain and all(type(key) in CONSTANTS for key in value) else None
    is_plain = type(value).__new__ in (object.__new__, SimpleNamespace.__new__) and type(value) is not object
    return "object" if is_plain and not callable(value) else None


def builder(tree: Tree, classes: Mapping[str, type]) -> Callable[[Sequence[torch.Tensor]], Any]:
    """The function that puts the value together again, around other tensors."""
    build = _builder(tree, classes)
    return lambda tensors: build(iter(tensors), {})


def _builder(tree: Tree, classes: Mapping[str, Any]) -> Callable[[Iterator[torch.Tensor], dict[int, Any]], Any]:
    if tree.kind == "tensor":
        return lambda tensors, made: next(tensors)
    if tree.kind == "again":
        return lambda tensors, made: made[tree.value]
    if tree.kind in ("constant", "member"):
        constant = classes[tree.cls][tree.value] if tree.kind == "member" else tree.value
        return lambda tensors, made: constant
    cls = classes[tree.cls]
    items = [_builder(item, classes) for item in tree.items]
    attributes = [(name, _builder(item, classes)) for name, item in tree.attributes.items()]

    def build(tensors: Iterator[torch.Tensor], made: dict[int, Any]) -> Any:
        value = made[tree.value] = _filled(cls, tree.keys, [item(tensors, made) for item in items])
        for name, attribute in attributes:
            object.__setattr__(value, name, attribute(tensors, made))
        return value

    return build


def _filled(cls: Any, keys: Sequence[Any], items: list[Any]) -> Any:
    """As `copy` does, this runs none of the class's own code: that has run once already, while tracing."""
    if issubclass(cls, tuple):
        is_native = cls is torch.Size or hasattr(cls, "n_fields")  # such as the result of `torch.max`
        return cls(items) if is_native else tuple.__new__(cls, items)
    base: Any = next(base for base in (OrderedDict, dict, list, SimpleNamespace, object) if issubclass(cls, base))
    value = base.__new__(cls)
    if base is list:
        list.extend(value, items)
    for key, item in zip(keys, items, strict=False):
        base.__setitem__(value, key, item)
    return value
