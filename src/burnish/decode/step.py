"""A causal language model as a function of tensors alone, which `optimize` can take like any other."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.decode.cache import allocate, cache_name, cache_over, coded
from burnish.decode.limits import SHORTEST, vocabulary

# cuDNN's is given a finite number for a hidden key, so nothing could be skipped; and it builds a kernel at each size.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_TF32_STEP = 2.0**-10


class Stepper(nn.Module):
    """Takes new tokens, writes their keys and values into the cache, and returns the logits after the last."""

    def __init__(self, lm: Any, kv_cache: str | None = None) -> None:
        super().__init__()
        self.lm, self.training, self._kv_cache = lm, False, kv_cache
        parameters = inspect.signature(lm.forward).parameters
        self._cache_name, self._takes_positions = cache_name(lm), "position_ids" in parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def forward(self, tokens: Tensor, slot: Tensor, starts: Tensor, cache: Sequence[Tensor]) -> Tensor:
        """`slot` is the first new token's place in the cache, and `starts` that of each row's first real token."""
        slots = slot + torch.arange(tokens.shape[1], device=slot.device)
        arguments = {
            "attention_mask": torch.arange(cache[0].shape[2], device=slot.device) >= starts,
            self._cache_name: cache_over(cache, slot, slots, self._kv_cache),
            **({"position_ids": (slots - starts).clamp(min=0)} if self._takes_positions else {}),
        }
        with self._traceable(is_one_token=tokens.shape[1] == 1):
            results = self.lm(input_ids=tokens, use_cache=True, return_dict=True, **arguments, **self._options)
        return results.logits[:, -1].contiguous()

    @contextmanager
    def _traceable(self, is_one_token: bool) -> Iterator[None]:
        """Of transformers' ways to compute one layer, those that are plain PyTorch and read no value on the host."""
        lm = self.lm
        with ExitStack() as undo, sdpa_kernel(_ATTENTIONS):
            if (attention := lm.config._attn_implementation) not in ("sdpa", "eager"):
                undo.callback(lm.set_attn_implementation, attention)
                lm.set_attn_implementation("eager")
            if is_one_token:
                undo.callback(lm.set_experts_implementation, lm.get_experts_implementation())
                lm.set_experts_implementation("batched_mm")
            yield


class Reader(nn.Module):
    """The logits after each token of a text, whose keys and values all pass through a cache of this kind."""

    def __init__(self, lm: Any, like: Sequence[Tensor], kv_cache: str) -> None:
        super().__init__()
        self.lm, self._like, self._kv_cache = lm, coded(like, kv_cache), kv_cache

    def forward(self, tokens: Tensor) -> Tensor:
        slots, tensors = torch.arange(tokens.shape[1], device=tokens.device), allocate(self._like, *tokens.shape)
        arguments = {cache_name(self.lm): cache_over(tensors, slots[0], slots, self._kv_cache)}
        mask = tokens.new_ones((len(tokens), tensors[0].shape[2]), dtype=torch.bool)
        return self.lm(input_ids=tokens, attention_mask=mask, use_cache=True, return_dict=True, **arguments).logits


def check_stepper(stepper: Stepper, cache: Sequence[Tensor]) -> None:
    """Every later check takes the stepper for the truth, so this one holds it to the model's own reading of a text.

    It finds a model that takes the cache's length for the text's. That errs by far more than any rounding.
    """
    lm, dice = stepper.lm, torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary(lm), (1, SHORTEST), generator=dice, device="cpu").to(lm.device)
    start = tokens.new_ones((1, 1))  # its first token is padding
    try:
        with torch.no_grad():
            expected = lm(input_ids=tokens[:, 1:], return_dict=True).logits[0, -3:].float()
            parts = ((1, SHORTEST - 2), (SHORTEST - 2, SHORTEST - 1), (SHORTEST - 1, SHORTEST))
            steps = [stepper(tokens[:, first:stop], tokens.new_tensor(first), start, cache) for first, stop in parts]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BurnishError(f"{type(lm).__name__} fails on a cache of fixed size with {first_line(error)}.") from error
    allowed = 2 * max(torch.finfo(lm.dtype).eps, _TF32_STEP) ** 0.5
    if (torch.cat(steps) - expected).std(1).median() > allowed * expected.std():  # one may be routed otherwise
        raise BurnishError(
            f"{type(lm).__name__} computes something else with a cache of fixed size, so Burnish cannot decode with it."
        )
