"""Keeps recurrent layers whole. PyTorch would unroll them while tracing, and lose cuDNN's and oneDNN's kernels.

Each layer is traced as a stand-in with the same schema and no body, and gets its own name back in the plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LIBRARY = torch.library.Library("burnish_whole", "DEF")


def _results(
    steps: Tensor,
    hidden: Tensor | Sequence[Tensor],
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


def kept_whole(function: Any, args: Sequence[Any]) -> Any:
    """What to trace in place of a torch function. The form for packed sequences has no flag in fourth place."""
    return _STAND_INS[function] if function in _STAND_INS and isinstance(args[3], bool) else function
