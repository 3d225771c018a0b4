"""Runs a function of tensors on fake ones, and records the ATen operators that eager PyTorch would have run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode

from burnish.capture import internals
from burnish.capture.convert import Inexpressible, to_plan
from burnish.capture.fused import spelled_out
from burnish.capture.internals import FunctionalTensor
from burnish.capture.origins import current_line
from burnish.capture.recurrent import kept_whole
from burnish.core.plan import Plan, Symbol


def trace(
    function: Callable[..., Any],
    *examples: Tensor,
    weights: Collection[int] = (),
    symbols: Sequence[tuple[int, int, Symbol]] = (),
    origin: Callable[[], str] = current_line,
    decomposed: Sequence[internals.OpOverload] = (),
) -> Plan:
    """The plan of a function that returns a tensor or a sequence of tensors. Nothing is computed or changed.

    `weights` are positions among the arguments. Each of `symbols` is an argument, a dimension of it, and its size.
    """
    if any(symbol.low < 2 for _, _, symbol in symbols):
        raise Inexpressible("a size that varies must be at least 2, since PyTorch treats 0 and 1 apart")
    shapes = internals.ShapeEnv() if symbols else None
    sizes = {symbol: internals.symbolic_size(shapes, symbol) for _, _, symbol in symbols if shapes}

    def fakes() -> list[Tensor]:
        return [
            _fake(example, {dimension: sizes[symbol] for at, dimension, symbol in symbols if at == position})
            for position, example in enumerate(examples)
        ]

    plan = to_plan(graph_of(function, fakes, shapes, origin, decomposed), weights, sizes)
    if shapes and shapes.guards:
        raise Inexpressible(f"it does something else for some sizes in the range, unless {shapes.guards[0].expr}")
    return plan


def graph_of(
    function: Callable[..., Any],
    fakes: Callable[[], Sequence[Tensor]],
    shapes: internals.ShapeEnv | None,
    origin: Callable[[], str],
    decomposed: Sequence[internals.OpOverload] = (),
) -> fx.GraphModule:
    """`fakes` makes the arguments, in a mode in which tensors have no memory."""
    fake_mode = internals.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    with fake_mode, torch.inference_mode(False), torch.no_grad():
        arguments = fakes()
        with internals.following_sizes() if shapes else nullcontext():
            return make_fx(_functional(function, origin), internals.decompositions(decomposed))(*arguments)


def mark_origins(origin: Callable[[], str]) -> None:
    """Of the operators that have been traced since the last time."""
    mode = get_proxy_mode()  # there is none while PyTorch works out an operator's shapes
    for node in takewhile(lambda node: "origin" not in node.meta, reversed(mode.tracer.graph.nodes) if mode else ()):
        node.meta["origin"] = origin()


def _fake(example: Tensor, varying: Mapping[int, torch.SymInt]) -> Tensor:
    """Each has memory of its own, so that one example passed twice stands for two arguments."""
    shape: list[Any] = list(example.shape)
    strides: list[Any] = list(example.stride())
    if varying:
        for dimension, size in varying.items():
            shape[dimension] = size
        step = 1
        for dimension in reversed(example.dim_order()):
            strides[dimension], step = step, step * shape[dimension]
    return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)


def _functional(function: Callable[..., Any], origin: Callable[[], str]) -> Callable[..., list[Tensor]]:
    """The same function, which writes to its arguments only with closing copies."""

    def functional(*inputs: Tensor) -> list[Tensor]:
        with internals.FunctionalTensorMode():
            wrapped = [FunctionalTensor.to_functional(tensor) for tensor in inputs]
            with _Watcher(origin):
                returned = function(*wrapped)
            results = [returned] if isinstance(returned, Tensor) else list(returned)
            if torch.is_grad_enabled():
                raise Inexpressible("it leaves gradients switched on")
            if any(map(internals.was_reshaped, wrapped)):
                raise Inexpressible("it changes the shape or the storage of an input in place")
            written = [
                (target, _unwrapped(tensor))
                for target, tensor in zip(inputs, wrapped, strict=True)
                if internals.was_written(tensor)
            ]
            outputs = [_unwrapped(result) for result in results]
        outputs = [_rebased(output, written) for output in outputs]
        for target, value in written:
            target.copy_(value)
        return outputs

    return functional


class _Watcher(TorchFunctionMode):
    """Sees torch functions before they become operators, and marks those operators with the user's line."""

    def __init__(self, origin: Callable[[], str]) -> None:
        super().__init__()
        self.origin = origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _traceable(getattr(func, "__name__", "")):
            result = kept_whole(spelled_out(func))(*args, **(kwargs or {}))
        mark_origins(self.origin)
        return result


@contextmanager
def _traceable(function: str) -> Iterator[None]:
    """Steers a torch function around two things that functionalisation does not understand."""
    with ExitStack() as settings:
        if torch.is_inference_mode_enabled():
            settings.enter_context(torch.inference_mode(False))
            settings.enter_context(torch.no_grad())
        if function.startswith(("batch_norm", "instance_norm")):
            settings.enter_context(internals.without_cudnn())  # whose batch norm hides that it writes its statistics
        yield


def _unwrapped(tensor: Tensor) -> Tensor:
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def _rebased(output: Tensor, written: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """A result that views the new value of an input must view that input, as it does in eager."""
    for target, value in written:
        if output is value:
            return target
        if internals.memory_of(output) == internals.memory_of(value):
            if value.stride() != target.stride() or output.dtype != target.dtype:
                raise Inexpressible("it returns a view of an input that it wrote to, in another layout")
            # Offsets count from the input's first element, which need not be the first of its storage.
            start = output.storage_offset() - value.storage_offset()
            return target.as_strided((start + 1,), (1,))[start:].as_strided(output.shape, output.stride())
    return output
