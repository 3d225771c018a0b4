"""What a format costs. That is a question about the weights, and no kernel takes part in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from burnish.core.tree import Flat
from burnish.core.weights import Loss
from burnish.quant.text import Window

Use = Callable[[nn.Module], Any]  # one call of a model


def loss_on(text: Sequence[Window], model: nn.Module, twin: nn.Module) -> Loss:
    sums = torch.zeros(4, dtype=torch.float64)
    for window in text:
        theirs, ours = (window(each)[:-1].log_softmax(-1) for each in (model, twin))
        surprises = (-each.gather(1, window.tokens[1:, None]) for each in (theirs, ours))
        divergence = (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0).sum(-1)
        terms = *surprises, divergence, theirs.argmax(-1) == ours.argmax(-1)
        sums += torch.stack([each.double().sum() for each in terms]).cpu()
    count = sum(len(window.tokens) - 1 for window in text)
    means = sums / count
    return Loss(count, *means[:2].exp().tolist(), *means[2:].tolist())


def error_on(example: Use, model: nn.Module, twin: nn.Module) -> float | None:
    """Of the results that are finite floats in the model's."""
    pairs = zip(*(Flat(example(each)).tensors for each in (model, twin)), strict=False)
    floats = [(a.double(), b.double()) for a, b in pairs if a.is_floating_point() and a.shape == b.shape]
    size = sum(float(a[a.isfinite()].square().sum()) for a, _ in floats)
    return (sum(float((a - b)[a.isfinite()].square().sum()) for a, b in floats) / size) ** 0.5 if size else None
