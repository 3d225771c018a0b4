"""Spells out the operators into which PyTorch's transformer layers fuse themselves, so that there are parts to tune."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_PADDING_MASK = 1  # of the keys of each sequence; the other types broadcast as they are


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key and key is value:
        projected = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    weights = None
    if mask is None and not need_weights:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        scores = query @ key.mT * (width // heads) ** -0.5
        if mask is not None:  # any value but zero hides a key, and a row that sees none is NaN
            scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -torch.inf)
        shares = scores.softmax(-1)
        mixed = shares @ value
        if need_weights:
            weights = shares.mean(1) if average_weights else shares
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (is_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        form = "tanh" if x.is_cuda else "none"  # on a GPU the fused layer uses the GELU of cuBLAS's epilogue
        return F.linear(F.gelu(hidden, approximate=form) if is_gelu else hidden.relu(), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, eps)
    return x.contiguous()


_PARTS = {torch._native_multi_head_attention: _attention, torch._transformer_encoder_layer_fwd: _encoder_layer}


def spelled_out(function: Any) -> Any:
    """What to trace in place of a torch function."""
    return _PARTS.get(function, function)
