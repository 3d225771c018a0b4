"""Reads `dynamic=`: which dimensions of the example vary, and how far."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.core.plan import Size, Spec
from burnish.core.sizes import Range, Sizes, dense_order, dense_strides, label, spec_at
from burnish.core.tree import Flat, Tree, builder
from burnish.pipeline.example import Batch, Example
from burnish.runtime.memory import fill

Dynamic = str | Mapping[str | int, str] | Sequence[Any]

_DIMENSION = re.compile(
    r"(?P<name>[^\W\d]\w*)(?:\s*=\s*(?P<low>\d+)\s*\.\.\s*(?P<high>\d+)(?:\s+by\s+(?P<step>\d+))?)?"
)
_FORM = 'Write it as in "batch=1..64, _, height=32..512 by 32".'


@dataclass(frozen=True)
class Ranges:
    ranges: tuple[Range, ...]
    specs: tuple[Spec, ...]  # of the arguments' tensors, in the ranges' symbols
    example: Batch
    sample: tuple[Batch, ...] = ()
    adjust: Callable[[Batch], Batch] | None = None  # of batches that are made up, where padding is skipped
    most_volume: int | None = None  # of the sizes that are traced, tuned for and checked

    @staticmethod
    def of(dynamic: Dynamic, example: Example, like: int = 0) -> Ranges:
        """A text alone describes the tensor at position `like`."""
        tensors = Flat((example.args, example.kwargs)).tensors
        if isinstance(dynamic, list | tuple):
            return _from_sample(dynamic, example)
        if not isinstance(dynamic, str | Mapping):
            raise BurnishError(
                f'`dynamic` is a {type(dynamic).__name__}. Give a text such as "batch=1..64, length=8..512", '
                "a dict from arguments to such texts, or a list of real batches."
            )
        bounds: dict[str, tuple[int, int, int]] = {}
        if isinstance(dynamic, str):
            named = _everywhere(dynamic, tensors, like, argument_paths(example), bounds)
        else:
            named = _by_argument(dynamic, example, bounds)
        return _checked(named, bounds, example)

    @property
    def arguments(self) -> Tree:
        return _with_specs(Flat((self.example.args, self.example.kwargs)).tree, iter(self.specs))

    def batch(self, sizes: Sizes) -> Batch:
        """The example, cut short or repeated."""
        made = self.copy(replace(self.example, sizes=sizes, label=label(self.ranges, sizes)))
        return self.adjust(made) if self.adjust else made

    def copy(self, batch: Batch) -> Batch:
        """Laid out as the example is. The model may write to it."""
        flat = Flat((batch.args, batch.kwargs))
        specs = [spec_at(spec, batch.sizes) for spec in self.specs]
        args, kwargs = builder(flat.tree, flat.classes)(list(map(_resized, flat.tensors, specs)))
        return replace(batch, args=args, kwargs=kwargs)


_Named = dict[tuple[int, int], str]  # from a tensor among the arguments, and a dimension of it, to a name
_Bounds = dict[str, tuple[int, int, int]]  # from a name to the least size, the greatest, and the step


def _everywhere(
    pattern: str, tensors: Sequence[Tensor], like: int, paths: Sequence[tuple[str, ...]], bounds: _Bounds
) -> _Named:
    """It describes one tensor. Others vary where they have the same size in the same place."""
    if not tensors:
        raise BurnishError("`dynamic` is given, but there is no tensor among the example's arguments.")
    first = tensors[like]
    names, from_end = _parsed(pattern, bounds)
    _placed(names, from_end, first, paths[like][0])
    return {
        (at, dim % tensor.ndim): name
        for at, tensor in enumerate(tensors)
        for dim, name in [*enumerate(names), *enumerate(from_end, -len(from_end))]
        if name != "_" and -tensor.ndim <= dim < tensor.ndim and tensor.shape[dim] == first.shape[dim]
    }


def named_tensors(key: str | int, example: Example, option: str) -> list[int]:
    """The positions, among the arguments' tensors, of those that a parameter's name, a position or a path leads to."""
    paths, inside = argument_paths(example), (f"{key}.", f"{key}[")
    meant = [at for at, each in enumerate(paths) if any(path == str(key) or path.startswith(inside) for path in each)]
    if not meant:
        known = ", ".join(each[0] for each in paths)
        raise BurnishError(f"`{option}` names {key!r}, which holds no tensor. The example's tensors are: {known}.")
    return meant


def _by_argument(patterns: Mapping[Any, Any], example: Example, bounds: _Bounds) -> _Named:
    tensors, paths = Flat((example.args, example.kwargs)).tensors, argument_paths(example)
    named: _Named = {}
    for key, pattern in patterns.items():
        meant = named_tensors(key, example, "dynamic")
        if not isinstance(pattern, str):
            raise BurnishError(f"`dynamic` gives a {type(pattern).__name__} for {key!r}, and needs a text. {_FORM}")
        for at in meant:
            placed = _placed(*_parsed(pattern, bounds), tensors[at], paths[at][0])
            named |= {(at, dim): name for dim, name in placed.items()}
    return named


def _parsed(pattern: str, bounds: _Bounds) -> tuple[list[str], list[str]]:
    """The names before `...`, and those after it. Their ranges go into `bounds`."""
    sides: list[list[str]] = [[]]
    for part in map(str.strip, pattern.split(",")):
        if part == "..." and len(sides) == 1:
            sides.append([])
            continue
        if not (match := _DIMENSION.fullmatch(part)) or (match["name"] == "_" and match["low"]):
            raise BurnishError(f"`dynamic` has {part!r} for a dimension. {_FORM}")
        sides[-1].append(name := match["name"])
        if match["low"]:
            low, high, step = found = int(match["low"]), int(match["high"]), int(match["step"] or 1)
            if not 1 <= low <= high:
                raise BurnishError(f"`dynamic` has {part!r}. A range starts at 1 or more, and ends no lower.")
            if not step or low % step or high % step:
                raise BurnishError(f"`dynamic` has {part!r}. Both ends must be multiples of the step.")
            if bounds.setdefault(name, found) != found:
                raise BurnishError(f"`dynamic` gives {name} two ranges. Give one, and only the name elsewhere.")
    return sides[0], sides[1] if len(sides) > 1 else []


def _placed(names: list[str], from_end: list[str], tensor: Tensor, path: str) -> dict[int, str]:
    if (count := len(names) + len(from_end)) > tensor.ndim:
        raise BurnishError(f"`dynamic` lists {count} dimensions for {path}, whose shape is {tuple(tensor.shape)}.")
    places = [*enumerate(names), *enumerate(from_end, tensor.ndim - len(from_end))]
    return {dim: name for dim, name in places if name != "_"}


def _checked(named: _Named, bounds: _Bounds, example: Example) -> Ranges:
    flat, paths = Flat((example.args, example.kwargs)), [each[0] for each in argument_paths(example)]
    if not named:
        raise BurnishError(f"`dynamic` names no dimension that varies. {_FORM}")
    if flat.tree.opaque:
        raise BurnishError(f"With `dynamic`, Burnish must rebuild the arguments, and cannot a {flat.tree.opaque}.")
    ranges: dict[str, Range] = {}
    sizes: dict[str, int] = {}
    for (at, dim), name in named.items():
        if name not in bounds:
            raise BurnishError(f'`dynamic` gives {name} no range. Write "{name}=1..64", say, in one place.')
        each = ranges.setdefault(name, Range(name, f"size{len(ranges)}", *bounds[name]))
        size, where = flat.tensors[at].shape[dim], f"dimension {dim} of {paths[at]}"
        if size not in range(each.low, each.high + 1, each.step):
            raise BurnishError(f"In the example, {where} is {size}, which lies outside {each}.")
        if (earlier := each.step * sizes.setdefault(each.symbol, size // each.step)) != size:
            raise BurnishError(f"In the example, {name} is {earlier}, but {where} is {size}. Give that another name.")
    specs = []
    for at, tensor in enumerate(flat.tensors):
        shape: list[Size] = [
            ranges[named[at, dim]].size if (at, dim) in named else n for dim, n in enumerate(tensor.shape)
        ]
        spec = Spec.of(tensor)
        if tuple(shape) != spec.shape:
            if (order := dense_order(tensor.shape, tensor.stride())) is None:
                raise BurnishError(f"{paths[at]} varies in size, so it may have no gaps. Pass it `.contiguous()`.")
            spec = replace(spec, shape=tuple(shape), strides=dense_strides(shape, order))
        specs.append(spec)
    own = Batch(example.args, example.kwargs, sizes, label(ranges.values(), sizes))
    return Ranges(tuple(ranges.values()), tuple(specs), own)


def _from_sample(sample: Sequence[Any], example: Example) -> Ranges:
    """Dimensions that are equal in every batch are one size, which ranges from the least seen to the greatest."""
    calls = [Flat((example.args, example.kwargs))]
    calls += [_as_call(batch, number, example, calls[0]) for number, batch in enumerate(sample)]
    named: _Named = {}
    columns: dict[tuple[int, ...], str] = {}
    for at, (path, *_) in enumerate(argument_paths(example)):
        for dim, column in enumerate(zip(*(call.tensors[at].shape for call in calls), strict=True)):
            if len(set(column)) > 1:
                named[at, dim] = columns.setdefault(column, f"{path}.shape[{dim}]")
    if not columns:
        raise BurnishError("No batch in `dynamic` has other shapes than the example. Give some, or leave it out.")
    if any(0 in column for column in columns):
        raise BurnishError("A batch in `dynamic` is empty. Leave it out.")
    found = _checked(named, {name: (min(column), max(column), 1) for column, name in columns.items()}, example)
    batches = []
    for number, call in enumerate(calls[1:], 1):
        sizes = {each.symbol: column[number] for each, column in zip(found.ranges, columns, strict=True)}
        args, kwargs = builder(call.tree, call.classes)(call.tensors)
        batches.append(Batch(args, kwargs, sizes, label(found.ranges, sizes)))
    return replace(found, sample=tuple(batches))


def _as_call(batch: Any, number: int, example: Example, like: Flat) -> Flat:
    """A batch is arguments, keywords, a pair of those, or one argument: whichever is like the example."""
    readings: list[tuple[Any, Any]] = [((batch,), {}), (batch, {}), ((), batch)]
    readings += [tuple(batch)] if isinstance(batch, tuple | list) and len(batch) == 2 else []
    for args, kwargs in readings:
        if isinstance(args, tuple | list) and isinstance(kwargs, Mapping) and set(kwargs) == set(example.kwargs):
            call = Flat((tuple(args), {name: kwargs[name] for name in example.kwargs}))
            if list(map(_outline, call.tree.walk())) == list(map(_outline, like.tree.walk())):
                return call
    raise BurnishError(
        f"Batch {number} in `dynamic` differs from the example in more than its sizes. Give each as a tuple of "
        "arguments, a dict of keywords, or a pair of those, with the example's types, devices and other values."
    )


def _outline(node: Tree) -> str:
    spec = node.spec and (len(node.spec.shape), node.spec.dtype, node.spec.device)
    return repr((node.kind, node.cls, node.value, spec, node.keys, len(node.items), list(node.attributes)))


def argument_paths(example: Example) -> list[tuple[str, ...]]:
    """For each tensor among the arguments, what it may be called: by its parameter first, and by its position."""
    model = example.model
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    except (TypeError, ValueError):
        names = []
    args, kwargs = Flat((example.args, example.kwargs)).tree.items
    roots = [(*names[at : at + 1], str(at)) for at in range(len(args.items))] + [(key,) for key in kwargs.keys]
    trees = zip(roots, (*args.items, *kwargs.items), strict=True)
    return [tuple(name + inner for name in root) for root, tree in trees for inner in _inner_paths(tree)]


def _inner_paths(tree: Tree) -> Iterator[str]:
    if tree.spec:
        yield ""
    steps = [f".{key}" for key in tree.keys] or [f"[{at}]" for at in range(len(tree.items))]
    steps += [f".{name}" for name in tree.attributes]
    for step, child in zip(steps, (*tree.items, *tree.attributes.values()), strict=True):
        yield from (step + inner for inner in _inner_paths(child))


def _with_specs(tree: Tree, specs: Iterator[Spec]) -> Tree:
    spec, items = tree.spec and next(specs), tuple(_with_specs(item, specs) for item in tree.items)
    attributes = {name: _with_specs(item, specs) for name, item in tree.attributes.items()}
    return replace(tree, spec=spec, items=items, attributes=attributes)


def _resized(tensor: Tensor, spec: Any) -> Tensor:
    """Values stay among the example's. Each repeat is rolled, or a kernel that mixed up rows would pass."""
    values = tensor.detach()
    for dim, size in enumerate(spec.shape):
        across = max((other for other in range(values.ndim) if other != dim), key=values.size, default=dim)
        if size > values.size(dim):
            values = torch.cat([values.roll(turn, across) for turn in range(-(-size // values.size(dim)))], dim)
        values = values.narrow(dim, 0, size)
    return fill(torch.empty_strided(spec.shape, spec.strides, dtype=tensor.dtype, device=tensor.device), values)
