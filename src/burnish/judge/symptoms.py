"""How one result is wrong."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.verdict import Mismatch
from burnish.judge import location
from burnish.judge.budget import thinned
from burnish.judge.location import Pattern
from burnish.judge.spans import Span, cut


@dataclass(frozen=True)
class Symptoms:
    mismatch: Mismatch
    pattern: Pattern
    wrong: Tensor  # a mask of the whole result
    part: Tensor  # the slice in which the fault was found, with its
    truth: Tensor
    got: Tensor  # some of the wrong elements there, in float64, with their
    true: Tensor
    is_poison: bool  # the worst has every bit set, as memory has that was handed out and never written

    @staticmethod
    def of(name: str, result: Tensor, wrong: Tensor, span: Span | None, truth: Tensor, ratios: Tensor) -> Symptoms:
        part, at = cut(result, span), int(ratios.argmax())
        index = list(location.unravelled(at, part.shape))
        bits = part[tuple(index)].clone().reshape(1).view(torch.uint8)
        picks = torch.cat([thinned(cut(wrong, span).flatten().nonzero()), ratios.new_tensor([at], dtype=torch.int64)])
        got, true = (_real(tensor.flatten()[picks]) for tensor in (part, truth))
        if span:
            index[span.dim] += span.start
        count = location.tally(wrong)
        pattern = location.pattern(wrong, count)
        mismatch = Mismatch(name, pattern.words, count, wrong.numel(), tuple(index), float(got[-1]), float(true[-1]))
        return Symptoms(mismatch, pattern, wrong, part, truth, got, true, bool((bits == 0xFF).all()))

    def account(self, overall: str) -> str:
        """Completes "On these inputs, ...". `overall` is the bound that is broken when no single element breaks one."""
        found = self.mismatch
        values = f"{found.got:.9g} where {found.true:.9g} is true"
        if found.total == 1:
            return f"{found.result} is {values}"
        counted = f"{found.wrong} of {found.total} elements are wrong, the worst being {values}"
        return f"in {found.result} {overall or counted}"


def _real(values: Tensor) -> Tensor:
    return (values.abs() if values.is_complex() else values).double().cpu()
