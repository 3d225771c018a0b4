"""PyTorch's fused attention, as the two matmuls and the softmax that it is. Fusion makes one kernel of them again."""

from __future__ import annotations

import math
from typing import Any

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.reducers import OnlineSoftmax
from burnish.compiler.ir.values import BOOL, FLOAT, Mask, Value, const, op, where
from burnish.compiler.lower.matmul import stored_product
from burnish.compiler.lower.site import Point, Rules, Site, Tensor, replaced, require

RULES = Rules()
HEADS = 1  # the dimension


@RULES.lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def with_bias(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    compute_log_sumexp: bool = False,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Tensor:
    """A row whose keys are all hidden gives zeros."""
    width = query.shape[-1].constant
    require(not dropout_p and width and query.rank == 4 and (attn_bias is None or attn_bias.dtype != BOOL))
    lowering, factor = site.lowering, query.shape[-1].typical ** -0.5 if scale is None else scale
    key, value = (_for_each_head(x, query.shape[HEADS]) for x in (key, value))
    shape = (*query.shape[:-1], key.shape[-2])
    products = stored_product(lowering, query, key, shape, FLOAT)

    def score(at: Point) -> Value:
        biased = products[at] * factor if attn_bias is None else products[at] * factor + attn_bias[at]
        return where(Mask.of([at[-2] - at[-1]]), biased, -math.inf) if is_causal else biased

    peak, total = lowering.reduce("softmax", OnlineSoftmax(), shape, [3], lambda at: (score(at), const(1, FLOAT)))

    def share(at: Point) -> Value:
        return op("exp", score(at) - OnlineSoftmax.shift(peak[at])) * op("div", 1, op("max", total[at], 1))

    return stored_product(lowering, Tensor(shape, value.dtype, share), value.transposed(), site.shape, site.dtype)


@RULES.lowers("_scaled_dot_product_flash_attention")
def flash(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Tensor:
    require(not is_causal or query.shape[-2] is key.shape[-2])  # it alone aligns its triangle with the last key
    return with_bias(site, query, key, value, None, False, dropout_p, is_causal, scale=scale)


@RULES.lowers("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(
    site: Site, query: Tensor, key: Tensor, value: Tensor, *rest: Any, attn_mask: Any = None, **more: Any
) -> Tensor:
    return with_bias(site, query, key, value, attn_mask, False, *rest, **more)


def _for_each_head(x: Tensor, heads: Index) -> Tensor:
    """Keys or values that a group of heads shares."""
    group = heads.exactly_over(x.shape[HEADS])
    require(group)
    return x.reindexed(replaced(x.shape, HEADS, heads), lambda at: replaced(at, HEADS, at[HEADS] // (group or 1)))
