"""`torch.compile`, as a baseline and as what the user gets when it wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture import internals
from burnish.capture.dynamo import Interceptor, Scope


def compiled(
    model: Callable[..., Any],
    mode: str,
    freezing: bool,
    bare: bool = False,
    compiling: Scope = nullcontext,
) -> Interceptor:
    """Unless bare, it sees hooks that are added later, draws as eager does, and returns results that are its own."""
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

    return Interceptor(model, backend, tracing, skip_nnmodule_hook_guards=bare)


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
    strides: tuple[int, ...]


def _layouts(module: fx.GraphModule, is_replayed: bool) -> list[_Layout]:
    inputs = [internals.example_of(node) for node in module.graph.find_nodes(op="placeholder")]
    nodes: Any = module.graph.output_node().args[0]
    results: list[Any] = [internals.example_of(node) if isinstance(node, fx.Node) else None for node in nodes]
    users = Counter(internals.memory_of(value) for value in (*inputs, *results) if _is_dense(value))
    layouts = [
        _Layout(position, result.stride())
        for position, result in enumerate(results)
        if _is_dense(result) and users[internals.memory_of(result)] == 1 and 0 not in result.stride()
    ]
    given = {internals.memory_of(value) for value in inputs if _is_dense(value)}
    if is_replayed and len(users.keys() - given) > len(layouts):
        raise NotImplementedError("results that share memory cannot be copied out of a CUDA graph")
    return layouts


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
                results[layout.position] = result.new_empty_strided(result.shape, layout.strides).copy_(result)
        return results

    def _wanting(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[_Layout]:
        users = Counter(internals.memory_of(value) for value in (*inputs, *results) if _is_dense(value))
        return [
            layout
            for layout in self._layouts
            if users[internals.memory_of(results[layout.position])] > 1
            or results[layout.position].stride() != layout.strides
        ]
