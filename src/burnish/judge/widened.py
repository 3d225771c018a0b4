"""Float64 forms of the operators whose own kernels have none, or a slow one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from burnish.judge import attention, internals, operators
from burnish.judge.internals import OpOverload
from burnish.judge.operators import Arguments

_MOST_UNFOLDED = 1 << 29  # elements of one sample's patches


def has_form(op: OpOverload) -> bool:
    """A custom kernel that is handed doubles may read them as floats."""
    return op.namespace in ("aten", "prims") and not operators.is_recurrences_backward(op)


@contextmanager
def recurrences_step_by_step() -> Iterator[None]:
    """Without these libraries, PyTorch runs a recurrent layer and its backward pass as simple operators."""
    libraries: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        yield
    finally:
        for library, was_enabled in zip(libraries, before, strict=True):
            library.enabled = was_enabled


def kernel(op: OpOverload) -> Callable[..., Any]:
    if operators.is_fused_attention(op) and operators.is_backward(op):
        return lambda **arguments: attention.gradients(arguments)
    return op if "out" in internals.parameters(op) else _KERNELS.get(operators.name(op), op)


def plain_attention(op: OpOverload, wide: Arguments) -> tuple[OpOverload, Arguments]:
    """One form for all the fused kernels of attention's forward pass. Other operators are left as they are."""
    if not operators.is_fused_attention(op) or operators.is_backward(op):
        return op, wide
    query, key = wide["query"], wide["key"]
    return torch.ops.aten.scaled_dot_product_attention.default, {
        "query": query,
        "key": key,
        "value": wide["value"],
        "attn_mask": wide.get("attn_mask", wide.get("attn_bias")),
        "dropout_p": 0.0,
        "is_causal": wide.get("is_causal", False),
        "scale": wide.get("scale"),
        "enable_gqa": query.shape[:-2] != key.shape[:-2],
    }


def _convolution(**arguments: Any) -> Tensor:
    """As patches and a matmul: cuDNN's float64 kernels are slow for some shapes, transposed ones above all."""
    source, weight = arguments["input"], arguments["weight"]
    unfolded = source.shape[2:].numel() * weight.shape[1:].numel()
    pieces = -(-unfolded // _MOST_UNFOLDED)
    if source.is_cuda and arguments["groups"] == 1 and pieces <= 1:
        return internals.convolution_without_cudnn(**arguments)
    if source.is_cuda and arguments["groups"] == 1 and arguments["transposed"] and pieces <= weight.size(1):
        return transposed_in_pieces(arguments, pieces)
    return torch.convolution(**arguments)


def transposed_in_pieces(arguments: Arguments, pieces: int) -> Tensor:
    """Some of its output channels at a time, since its patches are of those."""
    weights, bias = arguments["weight"].tensor_split(pieces, 1), arguments["bias"]
    biases = [None] * pieces if bias is None else bias.tensor_split(pieces)
    parts = [arguments | {"weight": each.contiguous(), "bias": own} for each, own in zip(weights, biases, strict=True)]
    return torch.cat([internals.convolution_without_cudnn(**part) for part in parts], 1)


def _lstm_layer(**arguments: Any) -> tuple[Tensor, ...]:
    """oneDNN's: one layer in one direction, with time first."""
    weights = [arguments[f"weight{index}"] for index in range(4 if arguments["has_biases"] else 2)]
    steps, states = arguments["input"], [arguments["hx_"], arguments["cx_"]]
    output, *last = torch.lstm(
        steps.flip(0) if arguments["reverse"] else steps,
        [state.reshape(1, *state.shape[-2:]) for state in states],
        weights,
        has_biases=arguments["has_biases"],
        num_layers=1,
        dropout=0.0,
        train=False,
        bidirectional=False,
        batch_first=False,
    )
    return output.flip(0) if arguments["reverse"] else output, *map(Tensor.view_as, last, states)


def _batch_norm_gradients(**arguments: Any) -> tuple[Tensor, ...]:
    """cuDNN's, whose reserved bytes are of no use in another type. Its `save_var` is the inverse deviation."""
    keys = "grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var"
    operands = [arguments[key] for key in keys]
    return tuple(torch.ops.aten.native_batch_norm_backward(*operands, True, arguments["epsilon"], [True] * 3))


_KERNELS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "mkldnn_rnn_layer": _lstm_layer,
    "cudnn_batch_norm_backward": _batch_norm_gradients,
}
