"""`hf:NAME` targets: a Hugging Face model with its real weights, and inputs made for it."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

import torch

from burnish.cli.targets.request import SEED, Example, Request
from burnish.core.errors import BurnishError, first_line, is_out_of_memory

_TOKENS = 128
_IMAGE_SIDE = 224
_AUDIO_SAMPLES = 16_000
_TEXT = (
    "The harbour opens at six, when the first boats return with mackerel, crab and a few crates of sole. "
    "Buyers from twelve restaurants walk along the quay, compare prices, and argue about the weather. "
    "By noon the stones are washed, the nets hang out to dry, and only the gulls are still at work."
)


def load(request: Request) -> Example:
    name = request.target.removeprefix("hf:")
    try:
        import transformers
    except ImportError as error:
        raise BurnishError(f"hf: targets need transformers ({error}). Run `pip install transformers`.") from None
    transformers.logging.disable_progress_bar()
    torch.manual_seed(SEED)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # The class that the weights were saved from, so that its head is neither dropped nor left random.
        saved = [getattr(transformers, each, None) for each in config.architectures or ()]
        kind = next(filter(None, saved), transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=request.torch_dtype or torch.float32, trust_remote_code=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BurnishError(
            f"Cannot load {request.target}: {first_line(error)}. Check the name and the network, or give a folder."
        ) from None
    return Example(model, (), _inputs(model, name, request))


def _inputs(model: Any, name: str, request: Request) -> dict[str, Any]:
    config, batch, main = model.config, request.batch or 1, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {}
    if main == "input_ids":
        inputs |= _text(name, config, batch, _length(config, request))
    elif main == "input_values":
        inputs[main] = torch.randn(batch, request.sequence or _AUDIO_SAMPLES)
    elif main == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise BurnishError(f"Cannot make up {main} for {request.target}. Give its inputs through file.py:callable.")
    # A model that embeds both text and images needs both; for one that generates text, an image is optional.
    if main == "pixel_values" or ("pixel_values" in accepted and not model.can_generate()):
        inputs["pixel_values"] = _images(config, batch, request.image)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _random_tokens(config, batch, _length(config, request))
    if request.image and "pixel_values" not in inputs:
        raise BurnishError(f"{request.target} takes no image. Leave out --image.")
    if request.sequence and inputs.keys() == {"pixel_values"}:
        raise BurnishError(f"{request.target} takes no sequence. Leave out --sequence, or use --image.")
    # An encoder keeps no cache anyway, and its bundle must serve a plain `fast(**tokens)`.
    if (
        model.can_generate()
        or config.is_encoder_decoder
        or any(getattr(m, "is_causal", False) for m in model.modules())
    ):
        inputs["use_cache"] = False
    return {key: value for key, value in inputs.items() if key in accepted}


def _length(config: Any, request: Request) -> int:
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None) or 0
    if limit <= 0:  # its positions are relative
        return request.sequence or _TOKENS
    if request.sequence and request.sequence > limit:
        raise BurnishError(f"{request.target} takes at most {limit} tokens. Give --sequence no more than that.")
    return request.sequence or min(_TOKENS, limit)


def _text(name: str, config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Real text where there is a tokenizer, since some heads look for its special tokens."""
    import transformers

    words = _TEXT.split()
    rows = [" ".join(words[(row + i) % len(words)] for i in range(length)) for row in range(batch)]
    with suppress(Exception):  # a model may come without one, or with one that needs another package
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        encoded = dict(tokenizer(rows, truncation=True, max_length=length, return_tensors="pt"))
        if encoded["input_ids"].shape == (batch, length) and encoded["input_ids"].unique().numel() > min(4, length - 1):
            return encoded
    tokens = _random_tokens(config, batch, length)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _random_tokens(config: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(config.get_text_config(decoder=True).vocab_size, (batch, length))


def _images(config: Any, batch: int, side: int | None) -> torch.Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = side or getattr(vision, "image_size", None) or _IMAGE_SIDE
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(batch, getattr(vision, "num_channels", 3), height, width)
