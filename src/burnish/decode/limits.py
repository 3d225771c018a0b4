"""How much a decoder has room for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from burnish.core.errors import BurnishError
from burnish.decode.coding import BITS

USUAL_LENGTH = 4096
SHORTEST = 8


@dataclass(frozen=True)
class Limits:
    max_length: int  # the tokens of a row that the cache holds
    max_batch: int
    chunk: int  # the most tokens of prompts that are read at once
    kv_cache: str | None = None  # how keys and values are coded

    @staticmethod
    def of(lm: Any, max_length: int | None, max_batch: int, kv_cache: str | None = None) -> Limits:
        if kv_cache not in (None, *BITS):
            raise BurnishError(f"kv_cache is {kv_cache!r}. Use one of {', '.join(BITS)}.")
        positions = getattr(lm.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        if max_length is None:
            max_length = min(positions, USUAL_LENGTH) if positions > 0 else USUAL_LENGTH
        for name, number, least in (("max_length", max_length, SHORTEST), ("max_batch", max_batch, 1)):
            if type(number) is not int or number < least:
                raise BurnishError(f"{name} is {number!r}. Give a whole number of {least} or more.")
        if 0 < positions < max_length:
            raise BurnishError(f"max_length is {max_length}, but the model knows only {positions} positions.")
        return Limits(max_length, max_batch, _chunk(max_length, lm.device.type == "cuda"), kv_cache)


def _chunk(max_length: int, is_on_card: bool) -> int:
    """Enough that reading the weights once more costs little beside the arithmetic.

    In a long text attention's programs are long too, and a card needs more of them or it idles during the last.
    """
    on_card = 4096 if max_length > 2 * USUAL_LENGTH else 2048
    return min(max_length, on_card if is_on_card else 256)


def steady_length(lm: Any) -> int | None:
    """In a longer text the model turns all its keys otherwise, even those that are in the cache already."""
    rope = getattr(lm.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    kinds = (each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope")
    return min((each["original_max_position_embeddings"] for each in kinds), default=None)


def vocabulary(lm: Any) -> int:
    table = lm.get_input_embeddings()
    return int(getattr(table, "num_embeddings", None) or len(table.weight))


def check_model(lm: Any) -> None:
    if not (isinstance(lm, nn.Module) and callable(getattr(lm, "can_generate", None)) and lm.can_generate()):  # type: ignore[operator]
        raise BurnishError(
            f"A {type(lm).__name__} does not generate text. Give a model of transformers' AutoModelForCausalLM."
        )
    if lm.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise BurnishError(f"{type(lm).__name__} has an encoder. Burnish decodes only with causal models.")
    if lm.training:
        raise BurnishError("The model is in training mode, where it drops values at random. Call `eval()` first.")
