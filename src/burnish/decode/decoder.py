"""What `optimize_decode` returns."""

from __future__ import annotations

import inspect
import os
import threading
from collections import Counter
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError, first_line
from burnish.core.report import Report
from burnish.core.sizes import pinned
from burnish.decode import cache, loop, saving
from burnish.decode.limits import Limits, steady_length, vocabulary
from burnish.decode.request import Request, Unhonoured, check_arguments, check_prompt
from burnish.runtime.graphs import Recorder, stays_on_the_card
from burnish.runtime.hoist import hoist
from burnish.runtime.misses import Misses
from burnish.runtime.optimized import Optimized

_REMEDY = "docs/decoding.md lists what Burnish's loop takes."


class Decoder(Optimized):
    """Stands in for the model, with a faster `generate`. Calling it runs the model itself.

    `report` is of the step that makes each token, and `prefill_report` of reading the prompt.
    """

    prefill_report: Report
    max_length: int
    max_batch: int
    kv_cache: str | None

    def __init__(self, lm: Any, limits: Limits, step: Optimized, prefill: Optimized) -> None:
        super().__init__(lm, step._recipe, step.report, None)
        vars(self).update(
            prefill_report=prefill.report,
            max_length=limits.max_length,
            max_batch=limits.max_batch,
            kv_cache=limits.kv_cache,
            _loop=_Loop(lm, limits, step, prefill),
        )

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes what transformers' does. A call that Burnish cannot honour goes to that, with a warning."""
        return self._loop.generate(args, kwargs)

    @property
    def fallbacks(self) -> Counter[str]:
        """The calls of `generate` that went to transformers' loop, and the steps that ran the original model."""
        return sum((part.fallbacks for part in self._loop.parts.values()), Counter(self._loop.misses.counts))

    def refresh(self) -> None:
        for part in self._loop.parts.values():
            part.refresh()

    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Does now what first calls would. It takes the arguments of `generate`, or makes some up."""
        if not args and not kwargs:
            tokens = torch.zeros((1, 2), dtype=torch.int64, device=self._original.device)
            kwargs = {"inputs": tokens, "attention_mask": tokens + 1, "min_new_tokens": 4, "max_new_tokens": 4}
        device = self._original.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.generate(*args, **kwargs)

    def save(self, path: str | os.PathLike[str], *, binaries: bool = False, add: bool = False) -> None:
        saving.save(path, self._loop.limits, self._loop.parts, binaries, add)


def most(part: Optimized, size: str) -> int:
    """The greatest "batch" or "length" that it takes."""
    return next((each.high for each in part._recipe.contract.ranges if each.name == size), 1)


class _Loop:
    def __init__(self, lm: Any, limits: Limits, step: Optimized, prefill: Optimized) -> None:
        self.limits, self.parts = limits, {"step": step, "prefill": prefill}
        self.misses = Misses(step._recipe.on_miss, "transformers' own loop", _REMEDY)
        self._lm, self._like = lm, cache.coded(cache.one_token(lm), limits.kv_cache)
        self._kind, self._steady_length = (lm.dtype, lm.device), steady_length(lm)
        self._cache: list[Tensor] = []
        self._used = 0, 0  # its rows and slots, by the last call
        self._lock, self._is_busy = threading.RLock(), False  # for the cache
        plans = (pinned(hoist(graph.plan)[1]) for graph in step._recipe.graphs.values())
        is_recordable = step._recipe.export and step.report.kernels and all(map(stays_on_the_card, plans))
        recorder = Recorder(lm.device) if is_recordable else None
        self._engine = loop.Engine(step, prefill, limits.chunk, most(prefill, "batch"), recorder)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lm = self._lm
        named = inspect.signature(lm.generate).bind(*args, **kwargs).arguments
        given = {**named.pop("kwargs", {}), **named}
        prompt = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
        # Beside a cache or embeddings of the caller's, the tokens are only a part of the prompt.
        if prompt is not None and all(given.get(name) is None for name in (*cache.CACHE_NAMES, "inputs_embeds")):
            check_prompt(prompt, given.get("attention_mask"), self.limits, vocabulary(lm))
        streamer = given.pop("streamer", None)
        try:
            request, device = self._request(given)
        except Unhonoured as obstacle:
            if obstacle.__cause__:  # the arguments may be at fault, which is no miss
                results = lm.generate(*args, **kwargs)
                self.misses.record(str(obstacle))
                return results
            self.misses.record(str(obstacle))
            return lm.generate(*args, **kwargs)
        on_card = torch.cuda.device(lm.device) if lm.device.type == "cuda" else nullcontext()
        with self._lock, on_card, torch.inference_mode(False), torch.no_grad():
            if self._is_busy:
                raise BurnishError("A streamer cannot call `generate`: the decoder's one cache is in use.")
            self._is_busy = True
            try:
                return loop.generate(self._engine, request, self._empty_cache(request), streamer, device)
            finally:
                self._is_busy = False

    def _request(self, given: dict[str, Any]) -> tuple[Request, torch.device]:
        """transformers merges its settings and makes its processors, and then calls a loop that only takes note."""
        lm = self._lm

        def note(_: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **rest: Any) -> Any:
            config = rest.pop("generation_config")
            request = Request.of(input_ids, logits_processor, stopping_criteria, config, rest, self.limits)
            if self._steady_length and request.length - 1 > self._steady_length:
                raise Unhonoured(f"the model's rotary embedding changes beyond {self._steady_length} tokens")
            return request, input_ids.device

        check_arguments(given)
        if lm.training or (lm.dtype, lm.device) != self._kind or torch.is_autocast_enabled(lm.device.type):
            raise Unhonoured("the model has been cast, moved or set to training, or runs under autocast")
        if self.parts["step"].report.winner == "eager":
            raise Unhonoured("Burnish's step lost its race or failed its check; see `report`")
        try:
            return lm.generate(**given | {"custom_generate": note})
        except (Unhonoured, BurnishError):
            raise
        except ValueError as error:  # if the arguments are at fault, transformers will say so again
            raise Unhonoured(f"transformers would not prepare it for another loop ({first_line(error)})") from error

    def _empty_cache(self, request: Request) -> list[Tensor]:
        """An earlier text is hidden by the mask, but if it overflowed, its NaNs would not be."""
        rows = len(request.prompt)
        if not self._cache or len(self._cache[0]) < rows:
            self._cache.clear()
            self._cache += cache.allocate(self._like, rows, self.limits.max_length)
            self._used = 0, 0
        (used_rows, length), self._used = self._used, (rows, request.length)
        torch._foreach_zero_([each[:used_rows, :, :length] for each in self._cache])
        return [each[:rows] for each in self._cache]
