"""The shared dataclasses to and from JSON, exactly.

Lists, dicts with string keys and finite scalars stand for themselves. A dataclass is a dict of its fields. Whatever
else JSON lacks is a dict with one key, such as {"$torch": "float32"}. A field marked "sparse" is left out at its
default, so that a Burnish from before that field can read the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import torch

from burnish.core.errors import BurnishError
from burnish.core.plan import Ref

T = TypeVar("T")

_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def encode(value: Any) -> Any:
    """Data that `json.dumps(..., allow_nan=False)` accepts."""
    return _encode(value, type(value))


def decode(data: Any, kind: type[T]) -> T:
    """The value that `encode` was given. `kind` may be any annotation, such as `tuple[Plan, ...]`."""
    try:
        return _decode(data, kind)
    except (TypeError, ValueError, KeyError, RuntimeError, OverflowError) as error:
        name = getattr(kind, "__name__", kind)
        raise BurnishError(f"Stored data is not a valid {name}: {error}. Make it again with Burnish.") from None


def _encode(value: Any, kind: Any) -> Any:
    """Where the annotation says `Any`, the data must itself tell a tuple from a list."""
    match value:
        case Ref():
            return {"$ref": value.name}
        case float():
            return value if math.isfinite(value) else {"$float": str(value)}
        case None | bool() | int() | str():
            return value
        case complex():
            return {"$complex": [encode(value.real), encode(value.imag)]}
        case torch.device():
            return {"$device": str(value)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"$torch": str(value).removeprefix("torch.")}
        case tuple() | list():
            items = [_encode(item, _element(kind)) for item in value]
            return {"$tuple": items} if kind is Any and isinstance(value, tuple) else items
        case Mapping():
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: _encode(item, _element(kind)) for key, item in value.items()}
            return {"$dict": [[_encode(key, Any), _encode(item, _element(kind))] for key, item in value.items()]}
    if is_dataclass(value):
        hints = _hints(type(value))
        kept = [f.name for f in fields(value) if not f.metadata.get("sparse") or getattr(value, f.name) != f.default]
        return {name: _encode(getattr(value, name), hints[name]) for name in kept}
    raise BurnishError(f"A {type(value).__name__} cannot be stored. Use numbers, strings, tuples and dicts.")


def _element(kind: Any) -> Any:
    """`Any` for the items of a container that is untyped or holds `Any`; otherwise something that is not."""
    return Any if kind is Any or Any in get_args(kind) else None


def _decode(data: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return _untyped(data)
    if origin in (Union, UnionType):
        return _first_fit(data, parts)
    if origin is Literal:
        return _require(data, data in parts, " or ".join(map(repr, parts)))
    if origin in (tuple, list):
        _require(data, isinstance(data, list), "a list")
        is_record = origin is tuple and parts and parts[-1] is not ...
        kinds = parts if is_record else [parts[0] if parts else Any] * len(data)
        return origin(_decode(item, part) for item, part in zip(data, kinds, strict=True))
    if origin in (dict, Mapping):
        _require(data, isinstance(data, dict), "a dict")
        keys, items = parts or (Any, Any)
        pairs = data["$dict"] if "$dict" in data else data.items()
        return {_decode(key, keys): _decode(item, items) for key, item in pairs}
    if is_dataclass(kind) and kind is not Ref:
        hints = _hints(kind)
        _require(data, isinstance(data, dict) and data.keys() <= hints.keys(), f"a {origin.__name__}")
        return origin(**{name: _decode(item, hints[name]) for name, item in data.items()})
    value = _untyped(data)
    return _require(value, type(value) is kind or (kind is float and type(value) is int), f"of type {kind.__name__}")


def _first_fit(data: Any, kinds: tuple[Any, ...]) -> Any:
    faults = []
    for kind in kinds:
        try:
            return _decode(data, kind)
        except (TypeError, ValueError) as error:
            faults += [] if kind is NoneType else [str(error)]
    raise ValueError("; ".join(faults))


def _untyped(data: Any) -> Any:
    if isinstance(data, list):
        return [_untyped(item) for item in data]
    if not isinstance(data, dict):
        return data
    if len(data) == 1 and (tag := next(iter(data))).startswith("$"):
        return _TAGS[tag](data[tag])
    return {key: _untyped(item) for key, item in data.items()}


def _enumeration(name: str) -> Any:
    value = vars(torch).get(name)
    _require(name, isinstance(value, _ENUMERATIONS), "a dtype, layout or memory format")
    return value


def _require(value: Any, holds: bool, expected: str) -> Any:
    if not holds:
        raise ValueError(f"{value!r:.60} is not {expected}")
    return value


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$ref": lambda name: Ref(_decode(name, str)),
    "$float": float,
    "$complex": lambda parts: complex(*_untyped(parts)),
    "$device": lambda name: torch.device(_decode(name, str)),
    "$torch": _enumeration,
    "$tuple": lambda items: _decode(items, tuple),
    "$dict": lambda pairs: _decode({"$dict": pairs}, dict),
}
