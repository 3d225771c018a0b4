"""Dynamo's form of `torch.utils.checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from burnish.capture import internals


def checkpointed(body: Callable[..., Any], *args: Any) -> Any:
    """`checkpoint` forbids writes to its arguments, and Dynamo lists buffers among them. It needs only devices."""
    blanks = [
        torch.empty(0, device=device) for device in {each.device: None for each in args if isinstance(each, Tensor)}
    ]
    return checkpoint(lambda *_: body(*args), *blanks, use_reentrant=False)


def with_plain_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's operator counts on a compiler to draw the same dropout again. Run in eager, it would draw anew."""
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        if nodes := [node for node in part.graph.nodes if internals.is_checkpoint(node)]:
            for node in nodes:
                node.target, node.kwargs = checkpointed, {}
            part.recompile()
    return module
