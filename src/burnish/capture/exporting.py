"""Captures a whole frozen model as one plan, by running its Python once on fake tensors.

This is the method of `torch.export`, and what it cannot see is dropped just as silently. So a model that changes
Python state is refused here and left to Dynamo. Unlike `torch.export` it takes functions and any class of result,
and never touches the model: weights are swapped for fakes as they reach an operator.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from burnish.capture import internals
from burnish.capture.convert import Inexpressible, because
from burnish.capture.snapshot import PythonSnapshot
from burnish.capture.state import State
from burnish.capture.tracer import trace
from burnish.capture.varying import trace_varying
from burnish.core.plan import Plan, Spec, Symbol, digest
from burnish.core.sizes import Variant, agree, dense_order, dense_strides
from burnish.core.tree import Flat, Tree, builder, is_plain_tensor


@dataclass(frozen=True)
class Exported:
    plan: Plan  # takes the tensors of the arguments, then those that the model holds
    held: tuple[tuple[str, ...], ...]  # for each of those, every path that leads to it
    classes: Mapping[str, type]  # of the results, under the names in eager's tree
    results: Tree  # eager's
    variant: Variant | None = None


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    eager: Tree,
    specs: Sequence[Spec] = (),
    symbols: Sequence[Symbol] = (),
) -> Exported:
    """Raises Inexpressible unless the plan does all that the model does. `eager` is what the model returned.

    Where sizes vary, `specs` describe the arguments' tensors in `symbols`, and `eager` is for the typical sizes.
    """
    arguments = Flat((args, kwargs))
    if arguments.tree.opaque:
        raise Inexpressible(f"it takes a {arguments.tree.opaque} that a plan cannot describe")
    state = State(model)
    paths: dict[int, list[str]] = {}
    for path, tensor in state.tensors.items():
        paths.setdefault(id(tensor), []).append(path)
    held = [value for value in state.values if id(value) in paths and is_plain_tensor(value)]
    count = len(arguments.tensors)
    classes: dict[str, type] = {}

    def flat_model(*tensors: Tensor) -> list[Tensor]:
        fake_args, fake_kwargs = builder(arguments.tree, arguments.classes)(tensors[:count])
        swap = _Swap(held, tensors[count:])
        results = _call_purely(model, fake_args, fake_kwargs, swap)
        twins = zip(eager.walk(), results.tree.walk(), strict=False)
        classes.update({known.cls: results.classes[traced.cls] for known, traced in twins if traced.cls})
        return _as_in_eager(swap.faked(results.tensors), results.tree, eager)

    weights, variant = range(count, count + len(held)), None
    with because("tracing it whole failed"), internals.compiling(), torch.compiler.set_stance("force_eager"):
        if symbols:
            plan, variant = trace_varying(flat_model, [*specs, *map(Spec.of, held)], symbols, weights)
        else:
            plan = trace(flat_model, *arguments.tensors, *held, weights=weights)
    used = {name for step in plan.steps for name in step.reads}.union(plan.outputs)
    kept = {
        name: tuple(paths[id(tensor)]) for name, tensor in zip(plan.inputs[count:], held, strict=True) if name in used
    }
    plan = replace(plan, inputs=(*plan.inputs[:count], *kept)).canonical()
    variant = variant and replace(variant, key=digest(plan.key, variant.condition))  # unused weights do not count
    return Exported(plan, tuple(kept.values()), classes, eager, variant)


def _call_purely(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], swap: _Swap) -> Flat:
    snapshot = PythonSnapshot(model, args, kwargs)
    printed = io.StringIO()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(printed), swap:
            returned = model(*args, **kwargs)
        if change := snapshot.change() or (printed.getvalue() and "it prints"):
            raise Inexpressible(change)
    finally:
        snapshot.restore()
    results = Flat(returned, is_tensor=lambda value: isinstance(value, Tensor))
    if results.tree.opaque:
        raise Inexpressible(f"it returns a {results.tree.opaque} that a plan cannot describe")
    if not snapshot.state.paths.keys().isdisjoint(results.containers):
        raise Inexpressible("it returns a container that it was given, or holds")
    return results


def _as_in_eager(tensors: list[Tensor], traced: Tree, eager: Tree) -> list[Tensor]:
    """A model may take another path when it is traced, as PyTorch's own transformer layers do."""
    if list(map(_without_layout, traced.walk())) != list(map(_without_layout, eager.walk())):
        raise Inexpressible("it returns something else when it is traced")
    specs: list[Any] = [node.spec for node in eager.walk() if node.spec]
    return [_laid_out(tensor, spec.shape, spec.strides) for tensor, spec in zip(tensors, specs, strict=True)]


def _laid_out(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if 0 in shape or agree(shape, list(map(internals.hint, tensor.stride())), strides):
        return tensor
    if any(isinstance(size, torch.SymInt) for size in tensor.shape):
        if (order := dense_order(shape, strides)) is None:
            raise Inexpressible("it returns a result with gaps, and one of another layout when it is traced")
        strides = dense_strides(tensor.shape, order)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _without_layout(node: Tree) -> str:
    """Nor the module of its class: the script that saved a bundle was `__main__`, and may now be imported."""
    spec = node.spec and replace(node.spec, shape=tuple(map(internals.hint, node.spec.shape)), strides=())
    return repr(
        (node.kind, node.cls.partition(":")[2], node.value, spec, node.keys, len(node.items), list(node.attributes))
    )


class _Swap(TorchFunctionMode):
    def __init__(self, real: Sequence[Tensor], fake: Sequence[Tensor]) -> None:
        super().__init__()
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self._reals = dict(zip(map(id, fake), real, strict=True))

    def faked(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.faked, value))
        if type(value) is dict:
            return {key: self.faked(item) for key, item in value.items()}
        return self._fakes.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Inexpressible("it assigns to the data of a tensor")
        func = torch.detach if func == Tensor.data.__get__ else func  # type: ignore[attr-defined]
        result = func(*self.faked(args), **self.faked(kwargs or {}))
        return self._reals.get(id(result), result)  # `self.total += x` stores what the operator returns
