"""Makes a decoder: the model's step goes through the ordinary line twice, for one token and for a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish import pipeline
from burnish.core.report import Listener
from burnish.decode import cache
from burnish.decode.decoder import Decoder
from burnish.decode.limits import Limits, check_model, vocabulary
from burnish.decode.step import Reader, Stepper, check_stepper
from burnish.judge import hold
from burnish.pipeline.quantising import check_twin
from burnish.quant.quantiser import quantise
from burnish.runtime.optimized import Optimized, original

STEP_SHARE = 0.7  # of the budget
_EXAMPLE_PROMPT = 7  # tokens
_TYPICAL_CONTEXT = 2048


def tune(
    lm: Any,
    max_length: int | None,
    max_batch: int,
    kv_cache: str | None,
    options: pipeline.Options,
    listener: Listener | None,
) -> Decoder:
    check_model(lm := original(lm))
    limits, like, account = Limits.of(lm, max_length, max_batch, kv_cache), cache.one_token(lm), None
    check_stepper(Stepper(lm), cache.allocate(like, 1, limits.max_length))
    if options.weights:
        reading = partial(Reader, like=like, kv_cache=kv_cache) if kv_cache else None
        with hold(lm.device):
            twin, account = quantise(lm, options.weights, None, listener, reading)
        check_twin(twin, lm, account)
        lm, options = twin, replace(options, weights=None, full_size=None if twin is lm else Stepper(lm, kv_cache))
    stepper = Stepper(lm, kv_cache)
    context = min(limits.max_length * 3 // 4, _TYPICAL_CONTEXT)
    rows, length = min(max_batch, 2), min(_EXAMPLE_PROMPT, limits.chunk // 2)

    def optimized(share: float, length: int, slot: int, start: int, **others: Any) -> Optimized:
        own = replace(options, budget=share * options.seconds, frozen=True, own_floats=True, **others)
        return pipeline.run(stepper, _example(lm, like, limits, (rows, length), slot, start), None, own, listener)

    batches = {"tokens": f"batch=1..{max_batch}", "starts": "batch", "cache": "batch"} if max_batch > 1 else {}
    # One bundle holds the quantised weights for both.
    step = optimized(STEP_SHARE, 1, context, context // 3, dynamic=batches or None, quantisation=account)
    prompts = batches | {"tokens": f"{batches.get('tokens', '_')}, length=2..{limits.chunk}"}
    slot = min(context, limits.max_length - limits.chunk)
    prefill = optimized(1 - STEP_SHARE, length, slot, slot + 1, dynamic=prompts, most_volume=limits.chunk)
    return Decoder(lm, limits, step, prefill)


def _example(
    lm: Any, like: Sequence[Tensor], limits: Limits, shape: tuple[int, int], slot: int, start: int
) -> tuple[Any, ...]:
    """The cache is full of numbers of the size that the model makes, and a second row is padded up to `start`."""
    dice, device, rows = torch.Generator(lm.device).manual_seed(0), lm.device, shape[0]
    tokens = torch.randint(vocabulary(lm), shape, generator=dice, device=device)
    filled = []
    for sample in like:
        spread = sample.float().square().mean().sqrt().nan_to_num(1, 1).item() or 1
        (tensor,) = cache.allocate([sample], rows, limits.max_length)
        filled += cache.coded([tensor.normal_(std=spread, generator=dice)], limits.kv_cache)
    starts = torch.arange(rows, device=device)[:, None] * start
    return tokens, torch.tensor(slot, device=device), starts, filled
