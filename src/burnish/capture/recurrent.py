"""Keeps recurrent layers whole. PyTorch would unroll them while tracing, and lose cuDNN's and oneDNN's kernels.

Each layer is traced as a stand-in with the same schema and no body, and gets its own name back in the plan.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx

States = Tensor | Sequence[Tensor]

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PARAMETERS = [argument.name for argument in torch.ops.aten.gru.input._schema.arguments]
_LIBRARY = torch.library.Library("burnish_whole", "DEF")


def _results(
    steps: Tensor,
    hidden: States,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    time_first = steps.transpose(0, 1) if batch_first else steps
    output = steps.new_empty(*time_first.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


def _stand_in(layer: str) -> Any:
    schema = str(getattr(torch.ops.aten, layer).input._schema)
    _LIBRARY.define(layer + schema[schema.index("(") :])
    torch.library.register_fake(f"burnish_whole::{layer}", _results, lib=_LIBRARY)
    return getattr(torch.ops.burnish_whole, layer).default


_STAND_INS = {getattr(torch, layer): _stand_in(layer) for layer in _LAYERS}
REAL_NAMES = {f"burnish_whole.{layer}.default": f"aten.{layer}.input" for layer in _LAYERS}


def kept_whole(function: Any) -> Any:
    """What to trace in place of a torch function."""
    return partial(_whole, function) if function in _STAND_INS else function


def is_recurrent(node: fx.Node) -> bool:
    """Such a layer's stand-in has no backward, so in training it stays with PyTorch."""
    return node.op == "call_function" and any(node.target is layer for layer in _STAND_INS)


@contextmanager
def whole_under_dynamo() -> Iterator[None]:
    """To learn a layer's shapes Dynamo would run each step on fake tensors, which is slow and fixes the length."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with ExitStack() as patches:
        for layer in _LAYERS:
            operator, whole = getattr(torch.ops.aten, layer).input, partial(_whole, getattr(torch, layer))
            patches.callback(operator._dispatch_cache.clear)
            patches.enter_context(patch.dict(operator.py_kernels, dict.fromkeys(keys, whole)))
            operator._dispatch_cache.clear()
        yield


def _whole(function: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if not isinstance(given.get("has_biases"), bool) or "batch_sizes" in given:  # the form for packed sequences
        return function(*args, **kwargs)
    steps, hidden, weights, *flags = (given[name] for name in _PARAMETERS)
    if torch.amp.is_autocast_available(kind := steps.device.type) and torch.is_autocast_enabled(kind):
        return _under_autocast(function, steps, hidden, weights, flags)
    return _STAND_INS[function](steps, hidden, weights, *flags)


def _under_autocast(
    function: Any, steps: Tensor, hidden: States, weights: Sequence[Tensor], flags: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Autocast acts on the operators inside a layer, and a stand-in has none. So its casts are spelled out."""
    dtypes = _eagers_dtypes(function, steps, hidden, weights, flags)
    wide = max(dtypes, key=lambda dtype: dtype.itemsize)
    narrow = torch.get_autocast_dtype(steps.device.type) if wide == torch.float32 else wide
    steps, *weights = (factor.to(narrow).to(wide) for factor in (steps, *weights))
    results = _STAND_INS[function](steps, _mapped(lambda state: state.to(wide), hidden), weights, *flags)
    return tuple(map(Tensor.to, results, dtypes))


def _eagers_dtypes(
    function: Any, steps: Tensor, hidden: States, weights: Sequence[Tensor], flags: Sequence[Any]
) -> list[torch.dtype]:
    """They depend on the library that PyTorch picks, so it runs one step: in a thread, where nothing is traced."""
    device, narrow = steps.device, torch.get_autocast_dtype(steps.device.type)
    has_biases, layers, _, _, *layout = flags

    def blank(like: Tensor, *shape: int) -> partial[Tensor]:
        return partial(torch.zeros, tuple(map(int, shape)), dtype=like.dtype, device=device)

    blanks = [
        blank(steps, 1, 1, steps.size(2)),
        _mapped(lambda state: blank(state, state.size(0), 1, state.size(2)), hidden),
        [blank(weight, *weight.shape) for weight in weights],
    ]

    def one_step() -> list[torch.dtype]:
        with torch.autocast(device.type, narrow):
            results = function(*_mapped(lambda make: make(), blanks), has_biases, layers, 0.0, False, *layout)
        return [result.dtype for result in results]

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:  # cuDNN wants its weights flat
        return thread.submit(one_step).result()


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    return [_mapped(change, each) for each in tree] if isinstance(tree, list | tuple) else change(tree)
