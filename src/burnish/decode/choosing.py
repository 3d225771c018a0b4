"""From logits to the next token, on the device. Each step does the same work at the same addresses."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from burnish.decode.request import Request

FAILED = -1  # in the place of a token that was to be drawn from NaN


class Text:
    """The tokens so far. `slot` is the place of the `latest`."""

    def __init__(self, request: Request, device: torch.device) -> None:
        prompt = request.prompt.long()
        # Repeats of a row's first token fill it up, so that a penalty on repeats can look at it all.
        self.tokens = torch.cat([prompt, prompt[:, :1].expand(-1, request.length - prompt.shape[1])], 1).to(device)
        self.shown = self.tokens.clone() if request.config.do_sample else self.tokens  # to the host, with any FAILED
        self.latest = prompt[:, -1:].to(device, copy=True, memory_format=torch.contiguous_format)
        self.slot = torch.tensor(prompt.shape[1] - 1, device=device)
        self._request, self._processors = request, request.steady_processors
        self._ends = torch.tensor(request.token("eos"), dtype=torch.int64, device=device)
        self._barred: Tensor | None = None

    def prepare(self, length: int, logits: Tensor) -> None:
        """Before the token that follows so many. It is all that differs from one step to the next."""
        if self._barred is None and length < self._request.least_length:
            self._barred = torch.isin(torch.arange(logits.shape[1], device=logits.device), self._ends)
        elif self._barred is not None and length == self._request.least_length:
            self._barred.zero_()

    def extend(self, logits: Tensor) -> Tensor:
        """Returns the scores. It draws as `torch.multinomial` does, so a seed gives transformers' own text."""
        samples = self._request.config.do_sample
        scores = logits.float() if samples or self._processors else logits
        scores = scores if self._barred is None else scores.masked_fill(self._barred, -math.inf)
        for processor in self._processors:
            scores = processor(self.tokens, scores)
        odds = scores.softmax(1) / scores.new_empty(scores.shape).exponential_() if samples else scores
        torch.argmax(odds, 1, keepdim=True, out=self.latest)
        self.slot += 1
        self.tokens.index_copy_(1, self.slot[None], self.latest)
        if samples:
            has_failed = odds.gather(1, self.latest).isnan()
            self.shown.index_copy_(1, self.slot[None], self.latest.masked_fill(has_failed, FAILED))
        return scores
