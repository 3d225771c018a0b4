"""The user's text as calls of a causal language model."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError, first_line

WINDOW = 512  # tokens


@dataclass(frozen=True)
class Window:
    """Some tokens, which are read with none before them."""

    tokens: Tensor

    def __call__(self, lm: Any) -> Tensor:
        """The logits after each."""
        options = {"use_cache": False} if "use_cache" in inspect.signature(lm.forward).parameters else {}
        results = lm(self.tokens[None], **options)
        logits: Any = getattr(results, "logits", results[0] if isinstance(results, tuple) else results)
        return logits[0].float()


def windows(text: object, lm: Any, tokenizer: Any, device: torch.device, role: str) -> list[Window]:
    other = " `optimize` also takes a list of tuples of arguments." * role.startswith("calibration")
    if isinstance(text, Tensor):
        if text.is_floating_point() or text.ndim not in (1, 2):
            raise BurnishError(f"The {role} is a tensor, but not of tokens in one or two dimensions.{other}")
        rows = list(torch.atleast_2d(text))
    else:
        texts = list(text) if isinstance(text, list | tuple) else [text]
        if not all(isinstance(each, str) for each in texts):
            raise BurnishError(f"The {role} must be a string, a list of strings, or a tensor of tokens.{other}")
        encode = tokenizer or _own_tokenizer(lm)
        rows = [torch.tensor(encode(each, verbose=False)["input_ids"], dtype=torch.int64) for each in texts]
    table = lm.get_input_embeddings() if hasattr(lm, "get_input_embeddings") else None
    known = getattr(table, "num_embeddings", None)
    if known and any(((row < 0) | (row >= known)).any() for row in rows):
        raise BurnishError(f"The {role} has a token outside the model's {known}. Is the tokenizer the right one?")
    longest = min(WINDOW, getattr(getattr(lm, "config", None), "max_position_embeddings", None) or WINDOW)
    found = [Window(part.to(device, torch.int64)) for row in rows for part in row.split(longest) if len(part) > 1]
    if not found:
        raise BurnishError(f"The {role} is too short: it needs two tokens or more.")
    _check_causal(lm, Window(found[0].tokens[:2]), role)
    return found


def _check_causal(lm: Any, window: Window, role: str) -> None:
    refusal = f"A {role} is only for a causal language model, which takes tokens and returns logits for each."
    try:
        with torch.no_grad():
            shape = window(lm).shape
    except Exception as error:
        raise BurnishError(f"{refusal} This one fails with {first_line(error)}.") from error
    if shape[:-1] != window.tokens.shape or not getattr(lm, "can_generate", lambda: True)():
        raise BurnishError(refusal)


def _own_tokenizer(lm: Any) -> Any:
    if not (name := getattr(lm, "name_or_path", None)):
        raise BurnishError(
            "A text is for a causal language model, and this model does not say where its tokenizer is. "
            "Give `tokenizer`, or tokens for a text."
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise BurnishError(
            f"The tokenizer of {name} cannot be loaded ({first_line(error)}). Give `tokenizer`."
        ) from None
