"""Which other devices help with a model's search."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.search import cluster
from burnish.search.places import Place, local


def helpers(device: Device, all_gpus: bool, ray: str | None) -> AbstractContextManager[Sequence[Place]]:
    """None, where the model's device is the only one."""
    if device.index and (all_gpus or ray is not None):  # plans name their device, and each place's is its first
        raise BurnishError(
            f"A search that is spread starts from cuda:0, and the model is on {device}. "
            "Put that card first in CUDA_VISIBLE_DEVICES."
        )
    if ray is not None:
        return cluster.places(ray, device)
    cards = local(device) if all_gpus else []
    return nullcontext(cards if len(cards) > 1 else [])
