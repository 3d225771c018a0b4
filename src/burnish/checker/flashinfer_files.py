"""Reads the files of a FlashInfer-Bench data set: definitions in JSON, and their workloads in JSON Lines."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.core.bounds import MANIFEST_MIB, TooLarge, read_at_most
from burnish.core.errors import BurnishError

_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_DTYPES = {name: getattr(torch, name) for name in (*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")}
_DTYPES["float4_e2m1"] = torch.float4_e2m1fn_x2
_NOUNS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Input:
    axes: tuple[str, ...] | None  # None for a Python number
    dtype: torch.dtype


@dataclass(frozen=True)
class Kernel:
    """What the data set calls a definition."""

    name: str
    op_type: str
    axes: dict[str, int | None]  # None for those that a workload sets
    inputs: dict[str, Input]
    constraints: tuple[str, ...]
    reference: str

    @property
    def variables(self) -> list[str]:
        return [name for name, size in self.axes.items() if size is None]


@dataclass(frozen=True)
class Stored:
    path: str  # from the data set's root
    key: str


@dataclass(frozen=True)
class Workload:
    uuid: str
    sizes: dict[str, int]
    given: dict[str, Stored | float]  # the other inputs are random


def root_of(definition: Path) -> Path:
    folders = definition.absolute().parents
    return next((folder.parent for folder in folders if folder.name == "definitions"), folders[0])


def read_definition(path: Path) -> Kernel:
    with _blaming(f"{path} is not a FlashInfer-Bench definition"):
        data = json.loads(_text(path), object_pairs_hook=_object)
        axes = {name: _axis(name, axis) for name, axis in _field(data, "axes", dict).items()}
        inputs = {name: _input(name, spec, axes) for name, spec in _field(data, "inputs", dict).items()}
        constraints = _field(data, "constraints", list) if data.get("constraints") is not None else []
        for constraint in constraints:
            compile(_typed(constraint, str, "a constraint").strip(), "a constraint", "eval")
        name, reference = _field(data, "name", str), _field(data, "reference", str)
        return Kernel(name, str(data.get("op_type")), axes, inputs, tuple(map(str.strip, constraints)), reference)


def read_workloads(path: Path, kernel: Kernel) -> list[Workload]:
    """From the data set's `workloads` folder, or from beside the definition. Each line names its definition."""
    found: dict[str, Workload] = {}
    for file in sorted([*(root_of(path) / "workloads").rglob("*.jsonl"), *path.parent.glob("*.jsonl")]):
        if file.name.startswith(".") or not (file.stem in (path.stem, kernel.name) or _mentions(file, kernel.name)):
            continue
        with _blaming(f"{file} is not a file of workloads"):
            records = list(_records(_text(file)))
        for line, record in records:
            with _blaming(f"{file}, line {line}"):
                if _field(record, "definition", str) == kernel.name:
                    workload = _workload(_field(record, "workload", dict), kernel)
                    if found.setdefault(workload.uuid, workload) != workload:
                        raise ValueError(f"another workload has the uuid {workload.uuid!r} too")
    return list(found.values()) or ([] if kernel.variables else [Workload("", {}, {})])


def _mentions(file: Path, name: str) -> bool:
    """A fault in the file of another definition must not stop this one."""
    with suppress(OSError, TooLarge):
        data = read_at_most(file, MANIFEST_MIB)
        text = data.decode(json.detect_encoding(data), errors="replace")
        return json.dumps(name) in text or f'"{name}"' in text
    return False


def _axis(name: str, axis: Any) -> int | None:
    kind = _field(axis, "type", str, f"the axis {name}")
    if kind not in ("const", "var"):
        raise ValueError(f"the axis {name} has the type {kind!r}, not const or var")
    return _size(axis.get("value"), f"the value of the axis {name}") if kind == "const" else None


def _input(name: str, spec: Any, axes: dict[str, int | None]) -> Input:
    dtype = _field(spec, "dtype", str, f"the input {name}")
    if dtype not in _DTYPES:
        raise ValueError(f"the input {name} has the dtype {dtype!r}, not one of {', '.join(_DTYPES)}")
    if spec.get("shape", ...) is None:
        return Input(None, _DTYPES[dtype])
    shape = _field(spec, "shape", list, f"the input {name}")
    if unknown := [axis for axis in shape if not isinstance(axis, str) or axis not in axes]:
        raise ValueError(f"the shape of {name} has {unknown[0]!r}, which is not the name of an axis")
    return Input(tuple(shape), _DTYPES[dtype])


def _workload(data: dict[str, Any], kernel: Kernel) -> Workload:
    sizes = {name: _size(size, f"the axis {name}") for name, size in _field(data, "axes", dict).items()}
    for name in kernel.variables:
        if name not in sizes:
            raise ValueError(f"it does not set the axis {name}")
    for name, size in sizes.items():
        if kernel.axes.get(name, ...) not in (None, size):
            raise ValueError(f"it sets {name} to {size}, but that is not a variable axis of {kernel.name}")
    given: dict[str, Stored | float] = {}
    for name, source in _field(data, "inputs", dict).items():
        owner = f"the input {name}"
        if name not in kernel.inputs:
            raise ValueError(f"{kernel.name} has no input {name!r}")
        match _field(source, "type", str, owner):
            case "scalar":
                given[name] = _scalar(source.get("value"), kernel.inputs[name].dtype, f"the value of {name}")
            case "safetensors":
                path = _field(source, "path", str, owner).replace("\\", "/")
                given[name] = Stored(path, _field(source, "tensor_key", str, owner))
            case other if other != "random":
                raise ValueError(f"{owner} has the type {other!r}, not random, scalar or safetensors")
    return Workload(_field(data, "uuid", str), {name: sizes[name] for name in kernel.variables}, given)


def _scalar(value: Any, dtype: torch.dtype, what: str) -> float:
    """JSON does not keep 1 and 1.0 apart, and kernels do."""
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    if not isinstance(value, int | float) or kind(value) != value:
        raise ValueError(f"{what} is {json.dumps(value)}, not a number of type {kind.__name__}")
    return kind(value)


def _size(value: Any, what: str) -> int:
    if isinstance(value, str) and value.isdecimal():  # FlashInfer-Bench takes these too
        return int(value)
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise ValueError(f"{what} is {json.dumps(value)}, not a whole number from 0 up")
    return int(value)


def _field(data: Any, key: str, kind: type, owner: str = "it") -> Any:
    if key not in _typed(data, dict, owner):
        raise ValueError(f'{owner} has no "{key}"')
    return _typed(data[key], kind, f'"{key}"' if owner == "it" else f'"{key}" of {owner}')


def _typed(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{what} is {json.dumps(value):.40}, not {_NOUNS[kind]}")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f'"{repeated[0]}" is given twice')
    return dict(pairs)


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Each with its line. They may be spread over lines, as `jq` prints them, or gathered in a list."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_object), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = decoder.raw_decode(text, start)
        yield from ((text.count("\n", 0, start) + 1, each) for each in (value if isinstance(value, list) else [value]))


def _text(path: Path) -> str:
    try:
        data = read_at_most(path, MANIFEST_MIB)
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. Name a file of a FlashInfer-Bench set.") from None
    refuse_pointer(path, data)
    return data.decode(json.detect_encoding(data))


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BurnishError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in the data set.")


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise BurnishError(f"{subject}: it is not in UTF-8. Save it so.") from None
    except (ValueError, SyntaxError, OverflowError, RecursionError) as error:
        raise BurnishError(f"{subject}: {error}. Correct the file.") from None
