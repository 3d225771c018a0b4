"""Spells out the operators into which some of PyTorch's layers fuse themselves, so that there are parts to tune."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def _embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    """Bags of one size are a lookup and a sum. The operator would hide that size in a tensor of offsets."""
    (bound := _BAG.bind(*args, **kwargs)).apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    ids, table, scales = given.input, given.weight, given.per_sample_weights
    is_regular = ids.ndim == table.ndim == 2 and not ids.is_nested and ids.size(1) > 0 and table.is_floating_point()
    is_plain = given.mode in ("sum", "mean") and given.offsets is given.max_norm is given.padding_idx is None
    if not (is_regular and is_plain):
        return F.embedding_bag(*args, **kwargs)
    rows = F.embedding(ids.contiguous(), table)
    if scales is not None:
        wide = torch.promote_types(table.dtype, torch.float32)
        return (rows.to(wide) * scales[..., None]).sum(1).to(table.dtype)
    return rows.squeeze(1) if isinstance(ids.size(1), int) and ids.size(1) == 1 else getattr(rows, given.mode)(1)


def _dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """On a GPU, a mask whose keys are not side by side would make it fall apart into float32 matmuls."""
    if attn_mask is None or not query.is_cuda or statically_known_true(attn_mask.stride(-1) == 1):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask.dtype == torch.bool and statically_known_true(attn_mask.stride(-1) == 0):  # it hides only whole rows
        unmasked = F.scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
        return unmasked.where(attn_mask[..., :1], 0).contiguous()
    # cuDNN's is given a finite number for False, so a row that is all hidden would not be zeros, as it is in eager.
    with (
        sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        if attn_mask.dtype == torch.bool
        else nullcontext()
    ):
        return F.scaled_dot_product_attention(query, key, value, attn_mask.contiguous(), *args, **kwargs).contiguous()


_BAG = inspect.signature(F.embedding_bag)
_PARTS = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
    F.embedding_bag: _embedding_bag,
    F.scaled_dot_product_attention: _dot_product_attention,
}


def spelled_out(function: Any) -> Any:
    """What to trace in place of a torch function."""
    return _PARTS.get(function, function)
