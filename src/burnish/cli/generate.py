"""`burnish generate`."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from burnish import decode, pipeline
from burnish.capture import State
from burnish.cli import output
from burnish.cli.targets import Request
from burnish.core.codec import encode
from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.core.versions import versions
from burnish.decode import floor, saving
from burnish.decode.decoder import Decoder
from burnish.decode.limits import Limits, check_model, vocabulary
from burnish.decode.request import check_prompt
from burnish.quant.layers import mark_of
from burnish.report import progress_display
from burnish.report.closing import quantisation_remarks
from burnish.runtime.bundle import is_decoder


@dataclass(frozen=True)
class Order:
    prompt: str
    is_raw: bool  # it is not put into the model's chat template
    tokens: int
    sampling: dict[str, Any]  # arguments of `generate`
    seed: int | None
    max_length: int | None
    kv_cache: str | None
    bundle: Path | None  # to load
    out: Path | None  # to save


def run(request: Request, order: Order, options: pipeline.Options, as_json: bool) -> None:
    if not order.prompt:
        raise BurnishError("The prompt is empty. Give some text to go on from.")
    if order.out:
        output.check_writable(order.out)
        saving.check_destination(order.out)
    with output.prints_aside():
        lm, tokenizer = _load(request, stays_on_host=bool(order.bundle and saving.has_weights(order.bundle)))
        prompt = _encoded(order, tokenizer).to(str(request.device))
        limits = (
            saving.read_limits(order.bundle) if order.bundle else Limits.of(lm, order.max_length, 1, order.kv_cache)
        )
        check_prompt(prompt, None, limits, vocabulary(lm))
        fast = _decoder(lm, limits, request, order, options)
        fast.warmup()
    if account := fast.report.quantisation:
        output.say(" ".join(quantisation_remarks(account)))
    torch.manual_seed(torch.seed() if order.seed is None else order.seed)
    length, printer = prompt.shape[1], _Printer(tokenizer, is_silent=as_json)
    if (room := limits.max_length + 1 - length) < order.tokens:
        output.say(f"max_length is {limits.max_length}, which leaves room for {room} of the {order.tokens} tokens.")
    start = time.perf_counter()
    arguments = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": min(order.tokens, room)}
    tokens = fast.generate(prompt, streamer=printer, **arguments, **order.sampling)[0, length:]
    figures = _figures(fast, request, length, [moment - start for moment in printer.moments])
    if as_json:
        output.show({"text": tokenizer.decode(tokens, skip_special_tokens=True), **figures}, "", as_json)
    else:
        output.say(_summary(figures))


def _load(request: Request, stays_on_host: bool) -> tuple[Any, Any]:
    if not request.target.startswith("hf:"):
        raise BurnishError(f"{request.target!r} is no hf:NAME. Give a causal model of the hub, or hf:FOLDER.")
    name = request.target.removeprefix("hf:")
    dtype = request.torch_dtype or ("auto" if request.device.kind == "cuda" else torch.float32)
    transformers.logging.disable_progress_bar()
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise BurnishError(f"There is no folder {name}.")
    part = "as a causal model"
    try:
        lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        part = "with a tokenizer"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BurnishError(
            f"Cannot load {request.target} {part}: {first_line(error)}. Check the name, or give a folder."
        ) from None
    check_model(lm)
    if lm.generation_config.pad_token_id is None:  # one row needs none, but transformers would warn
        lm.generation_config.pad_token_id = tokenizer.eos_token_id
    return lm if stays_on_host else lm.to(str(request.device)), tokenizer


def _encoded(order: Order, tokenizer: Any) -> torch.Tensor:
    if order.is_raw or not tokenizer.chat_template:
        return tokenizer(order.prompt, return_tensors="pt")["input_ids"]
    turn = [{"role": "user", "content": order.prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def _decoder(lm: Any, limits: Limits, request: Request, order: Order, options: pipeline.Options) -> Decoder:
    fast = (
        decode.load(order.bundle, lm, request.device.kind)
        if order.bundle
        else _remembered(lm, limits, request, options)
    )
    if order.out:
        fast.save(order.out)
        output.say(f"Saved in {order.out}. Load it with --bundle, or with burnish.load.")
    return fast


def _remembered(lm: Any, limits: Limits, request: Request, options: pipeline.Options) -> Decoder:
    """Checks and baselines take minutes, so the result is kept for the next prompt."""
    terms = [State(lm).outline(), lm.config.to_json_string(), limits, options, request.device, versions()]
    if options.weights:  # what they cost was measured on this checkpoint
        terms += (mark_of(weight.flatten(1)) for weight in lm.parameters() if weight.ndim > 1)
    folder = home() / "decoders" / digest(*terms, transformers.__version__)
    if is_decoder(folder):
        with suppress(BurnishError):  # a new one takes its place
            return decode.load(folder, lm)
    output.say(f"Optimising {request.target} on {request.device}, once, for up to {limits.max_length} tokens.")
    with progress_display() as listener:
        fast = decode.tune(lm, limits.max_length, 1, limits.kv_cache, options, listener)
    with suppress(BurnishError):  # the text matters more
        fast.save(folder)
    return fast


class _Printer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, is_silent: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.moments: list[float] = []  # at which each token came
        self._is_silent = is_silent

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.moments.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self._is_silent:
            print(text, end="\n" * stream_end, file=sys.stdout, flush=True)


def _figures(fast: Decoder, request: Request, prompt_tokens: int, moments: list[float]) -> dict[str, Any]:
    count = len(moments)
    figures: dict[str, Any] = {"prompt_tokens": prompt_tokens, "tokens": count, "first_token_seconds": moments[0]}
    if count > 1:
        rate, bandwidth = (count - 1) / (moments[-1] - moments[0]), floor.read_bandwidth(request.device)
        read = floor.token_bytes(fast._original, prompt_tokens + count / 2, kv_cache=fast.kv_cache)
        figures |= {"tokens_a_second": rate, "bytes_a_token": read, "read_bandwidth": bandwidth}
        figures["share_of_floor"] = rate * read / bandwidth
    figures |= {"quantisation": encode(fast.report.quantisation)} if fast.report.quantisation else {}
    return figures | {"winner": fast.report.winner, "fallbacks": dict(fast.fallbacks)}


def _summary(figures: dict[str, Any]) -> str:
    first = f"The first of {figures['tokens']} took {1e3 * figures['first_token_seconds']:.0f} ms."
    if "share_of_floor" not in figures:
        return first
    return (
        f"{figures['tokens_a_second']:.1f} tokens a second, {figures['share_of_floor']:.0%} of the floor's speed: "
        f"{figures['bytes_a_token'] / 1e6:,.1f} MB a token at {figures['read_bandwidth'] / 1e9:,.0f} GB/s. {first}"
    )
