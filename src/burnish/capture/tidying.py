"""Respells traced operators whose plain meaning the compiler could not see. The results keep their strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def tidy(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        _drop_empty_parts(node)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        _spell_as_views(node)


def _drop_empty_parts(cat: fx.Node) -> None:
    """Such as an empty cache. No kernel takes an empty tensor, but one has a say in the result's type and layout."""
    parts: Any = cat.args[0]
    result = cat.meta["val"]
    kept = [part for part in parts if not statically_known_true(part.meta["val"].numel() == 0)]
    values = [part.meta["val"] for part in kept]
    is_type_kept = any(value.dtype == result.dtype for value in values)
    # A result has its channels last only if all parts do.
    is_layout_kept = result.ndim < 4 or any(_equal([value.stride(-1)], [1]) for value in values)
    if len(kept) < len(parts) and is_type_kept and is_layout_kept and _equal([result.stride(-1)], [1]):
        cat.update_arg(0, kept)


def _spell_as_views(node: fx.Node) -> None:
    """A global pool marks its result as having channels last. `as_strided` would pin all before it to PyTorch."""
    source: Any = node.args[0]
    before, after = source.meta["val"], node.meta["val"]
    if after.ndim < 3 or len(node.args) != 3 or node.kwargs:
        return
    (batch, channels), ones = after.shape[:2], [1] * (after.ndim - 2)
    is_pooled = _equal([*before.shape, *after.shape], [batch, channels, *ones] * 2)
    if is_pooled and _equal(
        [*before.stride()[:2], *after.stride()], [channels, 1, channels, 1] + [channels] * len(ones)
    ):
        sizes: Any = node.args[1]
        with node.graph.inserting_before(node):
            view = node.graph.call_function(aten.view.default, (source, [sizes[0], *ones, sizes[1]]))
        view.meta = node.meta | {"val": after.movedim(1, -1)}
        node.target, node.args = aten.permute.default, (view, [0, after.ndim - 1, *range(1, after.ndim - 1)])


def _equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """For all values of the sizes that vary, and with no guard on them."""
    return len(sizes) == len(others) and all(statically_known_true(a == b) for a, b in zip(sizes, others, strict=True))
