"""PyTorch's fused attention in simple operators, so that noise gets inside. Arguments are named as in the schemas."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.judge import internals
from burnish.judge.operators import Arguments


def logsumexp(arguments: Arguments) -> Tensor:
    """What a fused kernel saves for its backward pass. For a row that is all hidden, that is 0."""
    found = _scores(arguments).logsumexp(-1)
    return found.masked_fill(found == -math.inf, 0.0)


def rows_of(saved: Tensor, query: Tensor) -> Tensor:
    """A view of a saved logsumexp, less the padding or the last dimension of 1 that some kernels give it."""
    return (saved.squeeze(-1) if saved.ndim == query.ndim else saved)[..., : query.size(-2)]


def gradients(arguments: Arguments, stored: Callable[[Tensor], Tensor] = lambda exact: exact) -> tuple[Tensor, ...]:
    """Of query, key, value and bias, from what was saved. Kernels keep the weights and their gradients as `stored`."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    incoming, bias = arguments["grad_out" if "grad_out" in arguments else "grad_out_"], arguments.get("attn_bias")
    # What may be NaN comes first and what hides it second, so that the noisy runs that skip hidden terms do so here.
    scores = _scores(arguments)
    weights = (rows_of(arguments["logsumexp"], query).neg().unsqueeze(-1).expand_as(scores) + scores).exp()
    of_weights = incoming @ _repeated(value, query).mT
    of_scores = stored((of_weights - (incoming * arguments["out"]).sum(-1, keepdim=True)) * weights)
    found = (
        of_scores @ _repeated(key, query) * _scale(arguments),
        _gathered(of_scores.mT @ query * _scale(arguments), key),
        _gathered(stored(weights).mT @ incoming, value),
    )
    is_wanted = bias is not None and arguments.get("grad_input_mask", [False])[-1]
    return (*found, of_scores.sum_to_size(bias.shape)) if bias is not None and is_wanted else found


def _scaled_dot_product(given: SimpleNamespace) -> Tensor:
    return internals.softmax_or_zeros(_scores(vars(given))) @ _repeated(given.value, given.query)


def _scores(arguments: Arguments) -> Tensor:
    query, mask = arguments["query"], arguments.get("attn_mask", arguments.get("attn_bias"))
    scores = query @ _repeated(arguments["key"], query).mT * _scale(arguments)
    if arguments.get("is_causal"):
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores


def _scale(arguments: Arguments) -> float:
    return float(arguments["query"].size(-1) ** -0.5 if arguments.get("scale") is None else arguments["scale"])


def _repeated(shared: Tensor, query: Tensor) -> Tensor:
    """Keys or values, for each of the heads that share them."""
    is_shared = min(shared.ndim, query.ndim) > 2 and shared.size(-3) < query.size(-3)
    return shared.repeat_interleave(query.size(-3) // shared.size(-3), -3) if is_shared else shared


def _gathered(gradient: Tensor, shared: Tensor) -> Tensor:
    return gradient if gradient.shape == shared.shape else gradient.unflatten(-3, (shared.size(-3), -1)).sum(-3)


def _multi_head(given: SimpleNamespace) -> tuple[Tensor, Tensor | None]:
    result, weights = _attended(given, (given.query, given.key, given.value), given.num_head)
    if not getattr(given, "need_weights", True):
        return result, None
    return result, weights.mean(1) if getattr(given, "average_attn_weights", True) else weights


def _encoder_layer(given: SimpleNamespace) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return _attended(given, (x, x, x), given.num_heads)[0]

    def feed(x: Tensor) -> Tensor:
        # On a GPU the fused kernel has GELU's tanh form and PyTorch's other path the exact one, so either is right.
        hidden = F.linear(x, given.ffn_weight_1, given.ffn_bias_1)
        return F.linear(F.gelu(hidden) if given.use_gelu else hidden.relu(), given.ffn_weight_2, given.ffn_bias_2)

    x = given.src
    norms = (given.norm_weight_1, given.norm_bias_1), (given.norm_weight_2, given.norm_bias_2)
    for block, (weight, bias) in zip((attend, feed), norms, strict=True):
        norm = x.shape[-1:], weight, bias, given.eps
        x = x + block(F.layer_norm(x, *norm)) if given.norm_first else F.layer_norm(x + block(x), *norm)
    return x


def _attended(given: SimpleNamespace, sources: tuple[Tensor, ...], heads: int) -> tuple[Tensor, Tensor]:
    projections = zip(sources, given.qkv_weight.chunk(3), given.qkv_bias.chunk(3), strict=True)
    query, key, value = (F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2) for operands in projections)
    scores = query @ key.mT * query.size(-1) ** -0.5
    if (mask := getattr(given, "mask", None)) is not None:
        is_padding = getattr(given, "mask_type", None) == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    return F.linear((weights @ value).transpose(1, 2).flatten(2), given.proj_weight, given.proj_bias), weights


DEFINITIONS: dict[str, Callable[[SimpleNamespace], Any]] = {
    "scaled_dot_product_attention": _scaled_dot_product,
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
