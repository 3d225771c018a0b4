"""The loop. A GPU is kept a few tokens ahead of the host, which only watches for the end."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from burnish.core.errors import BurnishError
from burnish.decode.choosing import FAILED, Text
from burnish.decode.prompts import Pass, passes
from burnish.decode.request import Request
from burnish.runtime.graphs import Recorder

AHEAD = 2  # tokens; those past the end of the text are wasted

Forward = Callable[[Tensor, Tensor, Tensor, list[Tensor]], Tensor]


@dataclass(frozen=True)
class Engine:
    step: Forward  # for one token in each row
    prefill: Forward  # for two or more in each
    chunk: int  # the most tokens in one call of that, in all its rows
    prefill_rows: int  # the most
    recorder: Recorder | None  # if a CUDA graph can replay the step


@dataclass(frozen=True)
class _Turn:
    tokens: Tensor  # on the device, where they may not have arrived yet
    logits: Tensor | None
    scores: Tensor | None


def generate(engine: Engine, request: Request, cache: Sequence[Tensor], streamer: Any, device: torch.device) -> Any:
    """What transformers' own loop returns, but for the cache. `device` is the prompt's."""
    rows, length = request.prompt.shape
    sequences = request.prompt.new_empty((rows, request.length), dtype=torch.int64)
    sequences[:, :length] = request.prompt
    ended, padding = torch.zeros(rows, dtype=torch.bool, device="cpu"), request.token("pad") + request.token("eos")
    pads = any(hasattr(stop, "eos_token_id") for stop in request.stops)
    turns: list[_Turn] = []
    if streamer is not None:
        streamer.put(request.prompt)
    with closing(_arrivals(_turns(engine, request, list(cache)), cache[0].device)) as arrivals:
        for turn, tokens in arrivals:
            if request.config.do_sample and (tokens == FAILED).any():
                raise BurnishError("No token can be drawn, since the scores hold NaN or infinity.")
            sequences[:, length] = tokens.masked_fill(ended, padding[0]) if pads else tokens
            length += 1
            turns.append(turn)
            if streamer is not None:
                streamer.put(sequences[:, length - 1].clone())
            ended |= request.stops(sequences[:, :length], None)
            if ended.all():
                break
    if streamer is not None:
        streamer.end()
    sequences = sequences[:, :length].contiguous().to(device)
    if not request.config.return_dict_in_generate:
        return sequences
    kept = {name: tuple(getattr(turn, name) for turn in turns) for name in ("logits", "scores") if request.wants(name)}
    return GenerateDecoderOnlyOutput(sequences=sequences, **kept)


def _turns(engine: Engine, request: Request, cache: list[Tensor]) -> Iterator[_Turn]:
    """Each is only asked of the device, which is never waited for."""
    device, first = cache[0].device, request.prompt.shape[1]
    text, starts = Text(request, device), torch.tensor(request.starts, device=device)[:, None]

    def step() -> tuple[Tensor, Tensor]:
        logits = engine.step(text.latest, text.slot, starts, cache)
        return logits, text.extend(logits)

    def turn(length: int, logits: Tensor, scores: Tensor) -> _Turn:
        named = {"logits": logits, "scores": scores}
        kept = (each.to(torch.float32, copy=True) if request.wants(name) else None for name, each in named.items())
        return _Turn(text.shown[:, length], *kept)

    parts = passes(request.starts, first, engine.chunk, engine.prefill_rows)
    read = [(part, _prefilled(engine, part, text, starts, cache)) for part in parts]
    logits = torch.cat([logits for part, logits in read if part.slots.stop == first])
    text.prepare(first, logits)
    yield turn(first, logits, text.extend(logits))
    advance = step
    for length in range(first + 1, request.length):
        if engine.recorder and length == first + 2:  # the step has run once, and the device is busy with it
            advance = engine.recorder(step)
        text.prepare(length, logits)
        yield turn(length, *advance())


def _prefilled(engine: Engine, part: Pass, text: Text, starts: Tensor, cache: list[Tensor]) -> Tensor:
    """The logits after its last slot."""
    own_starts = starts[part.rows].clone()
    own = cache if len(own_starts) == len(starts) else [each[part.rows] for each in cache]
    tokens = text.tokens[part.rows, part.slots].clone(memory_format=torch.contiguous_format)
    forward = engine.prefill if tokens.shape[1] > 1 else engine.step
    return forward(tokens, text.slot.new_full((), part.slots.start), own_starts, own)


def _arrivals(turns: Iterator[_Turn], device: torch.device) -> Generator[tuple[_Turn, Tensor], None, None]:
    """Each turn with its tokens on the host. They come by a stream of their own, which the steps do not wait for."""
    if device.type != "cuda":
        yield from ((turn, turn.tokens) for turn in turns)
        return
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    pending: deque[tuple[_Turn, torch.cuda.Event]] = deque()

    def oldest() -> tuple[_Turn, Tensor]:
        turn, done = pending.popleft()
        done.synchronize()
        with torch.cuda.stream(side):
            return turn, turn.tokens.cpu()

    try:
        for turn in turns:
            pending.append((turn, main.record_event()))
            while pending and (len(pending) > AHEAD or pending[0][1].query()):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        main.synchronize()  # the next call may use the cache from another stream
