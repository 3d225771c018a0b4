"""What a call of `generate` asks for, once transformers has filled in its defaults, and whether Burnish can do it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.decode.cache import CACHE_NAMES
from burnish.decode.limits import Limits

_OUT_OF_REACH = (
    *CACHE_NAMES,
    *("assistant_model", "custom_generate", "inputs_embeds", "logits_processor", "position_ids", "stop_strings"),
    *("synced_gpus", "token_healing"),
)
_PREPARED = {*CACHE_NAMES, "attention_mask", "position_ids", "logits_to_keep", "use_cache"}  # by transformers
_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")
# These do the same work on the device at every step, whatever the length of the text.
_STEADY = (
    *(transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper),
    *(transformers.MinPLogitsWarper, transformers.RepetitionPenaltyLogitsProcessor, transformers.LogitNormalization),
)
_LEAST_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
# And these need only the tokens, so the host can test them while the device goes on.
_STOPS = (
    *(transformers.MaxLengthCriteria, transformers.MaxTimeCriteria),
    *(transformers.EosTokenCriteria, transformers.StopStringCriteria),
)


class Unhonoured(Exception):
    """The call is for transformers' own loop. The message is a clause."""


@dataclass(frozen=True)
class Request:
    prompt: Tensor  # on the host
    starts: list[int]  # of each row's real tokens
    length: int  # the most tokens in a row, prompt and all
    processors: Sequence[Any]
    stops: Any
    config: Any

    @staticmethod
    def of(prompt: Tensor, processors: Any, stops: Any, config: Any, given: Mapping[str, Any], room: Limits) -> Request:
        """From what transformers hands to a loop."""
        if reason := _obstacle(config, [*processors], [*stops], given):
            raise Unhonoured(reason)
        if len(prompt) > room.max_batch:
            raise Unhonoured(f"it has more than max_batch={room.max_batch} rows")
        if config.max_length - 1 > room.max_length:  # the last token is never read
            raise Unhonoured(f"it may grow past max_length={room.max_length}")
        starts = _starts(prompt, given.get("attention_mask"))
        return Request(prompt.cpu(), starts, config.max_length, processors, stops, config)

    @property
    def least_length(self) -> int:
        """Up to which a row may not end."""
        lengths = (
            each.min_length if hasattr(each, "min_length") else each.prompt_length_to_skip + each.min_new_tokens
            for each in self.processors
            if isinstance(each, _LEAST_LENGTHS)
        )
        return max(lengths, default=0)

    @property
    def steady_processors(self) -> list[Any]:
        return [each for each in self.processors if isinstance(each, _STEADY)]

    def token(self, name: str) -> list[int]:
        """The numbers of "eos" or "pad"."""
        numbers = getattr(self.config, f"{name}_token_id")
        return [] if numbers is None else torch.as_tensor(numbers).flatten().tolist()

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))


def check_prompt(prompt: Any, mask: Any, room: Limits, vocabulary: int) -> None:
    if not isinstance(prompt, Tensor) or prompt.ndim != 2:
        what = f"has the shape {tuple(prompt.shape)}" if isinstance(prompt, Tensor) else f"is a {type(prompt).__name__}"
        raise BurnishError(f'The prompt {what}. Give rows of tokens, as `tokenizer(text, return_tensors="pt")` does.')
    if isinstance(mask, Tensor) and mask.shape not in (prompt.shape, (1, prompt.shape[1])):
        raise BurnishError(f"attention_mask has the shape {tuple(mask.shape)}, and the prompt {tuple(prompt.shape)}.")
    if not prompt.numel() or (isinstance(mask, Tensor) and not mask.any(1).all()):
        raise BurnishError("The prompt is empty. Each row needs at least one token that is not padding.")
    if prompt.shape[1] > room.max_length:
        raise BurnishError(
            f"The prompt has {prompt.shape[1]} tokens, and max_length is {room.max_length}. "
            "Shorten it, or optimise the model again with a greater max_length."
        )
    if prompt.is_floating_point() or not 0 <= prompt.min() <= prompt.max() < vocabulary:
        raise BurnishError(f"The prompt must hold whole numbers from 0 to {vocabulary - 1}. Is the tokenizer right?")


def check_arguments(given: Mapping[str, Any]) -> None:
    """For those that transformers' preparation would hide, or act on."""
    for name in _OUT_OF_REACH:
        value = given.get(name)
        if value is not None and value is not False and not (isinstance(value, list) and not value):
            raise Unhonoured(f"it is given `{name}`")
    if given.get("cache_implementation") not in _EXACT_CACHES:
        raise Unhonoured("it is given a `cache_implementation`")


def _obstacle(config: Any, processors: list[Any], stops: list[Any], given: Mapping[str, Any]) -> str | None:
    mode = config.get_generation_mode().value
    reasons = [
        *([f"it asks for {mode.replace('_', ' ')}"] if mode not in ("greedy_search", "sample") else []),
        *(f"it needs a {type(each).__name__}" for each in processors if type(each) not in _STEADY + _LEAST_LENGTHS),
        *(f"it needs a {type(each).__name__}" for each in stops if type(each) not in _STOPS),
        *(f"it asks for `{name}`" for name in ("output_attentions", "output_hidden_states") if getattr(config, name)),
        *(f"it is given `{name}`" for name, value in given.items() if name not in _PREPARED and value is not None),
        *(["it asks for a `cache_implementation`"] if config.cache_implementation not in _EXACT_CACHES else []),
    ]
    return next(iter(reasons), None)


def _starts(prompt: Tensor, mask: Tensor | None) -> list[int]:
    if mask is None:
        return [0] * len(prompt)
    is_real = mask.cpu().bool().expand(prompt.shape)
    starts = (~is_real).sum(1)
    if not torch.equal(is_real, torch.arange(prompt.shape[1], device="cpu") >= starts[:, None]):
        raise Unhonoured("its padding is not all on the left")
    return starts.tolist()
