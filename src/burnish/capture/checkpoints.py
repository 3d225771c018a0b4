"""Dynamo's form of `torch.utils.checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from burnish.capture import internals


def checkpointed(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def with_plain_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's operator counts on a compiler to draw the same dropout again. Run in eager, it would draw anew."""
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        if nodes := [node for node in part.graph.nodes if internals.is_checkpoint(node)]:
            for node in nodes:
                node.target, node.kwargs = checkpointed, {}
            part.recompile()
    return module
