"""A format for each layer: bits go where they spare the most loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from burnish.quant.layers import Packed


@dataclass(frozen=True)
class Offer:
    packed: Packed
    bits: float  # of the whole layer
    loss: float  # predicted, on any scale


def ladder(offers: Mapping[str, Sequence[Offer]]) -> list[dict[str, Offer]]:
    """Choices for all layers, from the smallest up. Each changes the one layer that gains most for a bit."""
    rungs = [{name: min(own, key=lambda offer: (offer.bits, offer.loss)) for name, own in offers.items()}]
    while True:
        steps = [
            ((held.loss - offer.loss) / (offer.bits - held.bits), name, offer)
            for name, held in rungs[-1].items()
            for offer in offers[name]
            if offer.bits > held.bits and offer.loss < held.loss
        ]
        if not steps:
            return rungs
        _, name, offer = max(steps, key=lambda step: step[0])
        rungs.append(rungs[-1] | {name: offer})
