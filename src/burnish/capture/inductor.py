"""`torch.compile`, as a baseline and as what the user gets when it wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture import internals
from burnish.capture.dynamo import MARKED_SIZES_VARY, USUAL_GUARDS, Interceptor, Scope
from burnish.core.plan import Size, Spec
from burnish.core.sizes import evaluate


def compiled(
    model: Callable[..., Any],
    mode: str,
    freezing: bool,
    bare: bool = False,
    compiling: Scope = nullcontext,
    specs: Sequence[Spec] = (),
) -> Interceptor:
    """Unless bare, it sees hooks that are added later, draws as eager does, and returns results that are its own.

    The dimensions that vary in `specs`, those of the arguments' tensors, are marked as dynamic.
    """
    settings = {"freezing": freezing, "freezing_discard_parameters": False} | (
        {} if bare else {"fallback_random": True}
    )

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if bare:
            return internals.inductor(module, inputs, mode, settings)
        is_replayed = mode != "default" and any(isinstance(value, Tensor) and value.is_cuda for value in inputs)
        layouts = _layouts(module, is_replayed)  # before Inductor changes the graph
        return _Owning(internals.inductor(module, inputs, mode, settings), layouts, is_replayed)

    @contextmanager
    def tracing() -> Iterator[None]:
        with compiling(), internals.inductor_settings(mode, settings):  # Dynamo too must know of freezing
            yield

    marks = [(at, dim) for at, spec in enumerate(specs) for dim, size in enumerate(spec.shape) if isinstance(size, str)]
    varying = MARKED_SIZES_VARY if marks else {}
    return Interceptor(model, backend, tracing, marks, **(USUAL_GUARDS if bare else {}), **varying)


def autocast(model: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """The model under autocast to bfloat16, with its results back in float32. Dynamo can trace it."""

    def widened(result: Tensor) -> Tensor:
        return result.float() if result.dtype == torch.bfloat16 else result

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            results = model(*args, **kwargs)
        return internals.tree_map_only(Tensor, widened, results)

    return call


@dataclass(frozen=True)
class _Layout:
    """Of a result that is the only user of its memory in eager."""

    position: int
    strides: tuple[Size, ...]
    symbols: Mapping[str, int]  # of those strides, each with its position among the graph's inputs

    def strides_for(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        sizes = {name: inputs[position] for name, position in self.symbols.items()}
        return tuple(evaluate(stride, sizes) for stride in self.strides)


def _layouts(module: fx.GraphModule, is_replayed: bool) -> list[_Layout]:
    inputs = [internals.example_of(node) for node in module.graph.find_nodes(op="placeholder")]
    nodes: Any = module.graph.output_node().args[0]
    results: list[Any] = [internals.example_of(node) if isinstance(node, fx.Node) else None for node in nodes]
    users = Counter(internals.memory_of(value) for value in (*inputs, *results) if _is_dense(value))
    numbers = {f"n{at}": at for at, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
    names = {inputs[at].node.expr: name for name, at in numbers.items() if inputs[at].node.expr.is_Symbol}
    layouts = [
        _Layout(position, tuple(_spelled(stride, names) for stride in result.stride()), numbers)
        for position, result in enumerate(results)
        if _is_dense(result) and users[internals.memory_of(result)] == 1 and all(map(internals.hint, result.stride()))
    ]
    given = {internals.memory_of(value) for value in inputs if _is_dense(value)}
    if is_replayed and len(users.keys() - given) > len(layouts):
        raise NotImplementedError("results that share memory cannot be copied out of a CUDA graph")
    return layouts


def _spelled(size: int | torch.SymInt, names: Mapping[Any, str]) -> Size:
    """Beside a size that might be zero, PyTorch's strides have `max(1, size)`."""
    return size if isinstance(size, int) else internals.as_python(size.node.expr, names).replace("max(1, ", "(")


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


class _Owning:
    """Copies a result that Inductor has merged with another tensor, laid out otherwise, or will overwrite."""

    def __init__(self, function: Callable[..., Any], layouts: list[_Layout], is_replayed: bool) -> None:
        self._function, self._layouts = function, layouts
        self._is_settled = is_replayed

    def __call__(self, *inputs: Any) -> Any:
        results = self._function(*inputs)
        if not self._is_settled:
            self._layouts, self._is_settled = self._wanting(inputs, results), True
        if self._layouts:
            results = list(results)
            for layout in self._layouts:
                result = results[layout.position]
                results[layout.position] = result.new_empty_strided(result.shape, layout.strides_for(inputs)).copy_(
                    result
                )
        return results

    def _wanting(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[_Layout]:
        users = Counter(internals.memory_of(value) for value in (*inputs, *results) if _is_dense(value))
        return [
            layout
            for layout in self._layouts
            if users[internals.memory_of(results[layout.position])] > 1
            or results[layout.position].stride() != layout.strides_for(inputs)
        ]
