"""PyTorch imports much, and loads its libraries and kernels, on first use. That is best over before a card is held."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.device import Device
from burnish.judge import memory
from burnish.judge.callables import check_callables

_WIDTH = 32


def warm_up_eager(device: Device) -> None:
    """For a process that will run references."""
    with suppress(Exception):  # a library that is broken says so when a model needs it
        for image in _images(device):
            _network(image)
    memory.release()


def warm_up_checks(device: Device) -> None:
    """For a process that will judge. A wrong candidate brings out the noisy runs, and a right one all the draws."""
    with suppress(Exception):
        for image in _images(device):
            check_callables(_network, {"right": _network, "wrong": partial(_network, scale=2.0)}, (image,))


def _images(device: Device) -> Iterator[Tensor]:
    """So small that whoever holds the card hardly notices."""
    generator = torch.Generator(str(device)).manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        yield torch.randn(2, _WIDTH, 8, 8, dtype=dtype, device=str(device), generator=generator)


def _network(image: Tensor, scale: float = 1.0) -> Tensor:
    """The commonest operators."""
    weight = torch.eye(_WIDTH, dtype=image.dtype, device=image.device)
    vector = weight.sum(0)
    image = F.conv2d(image, weight[..., None, None].repeat(1, 1, 3, 3), vector, padding=1)
    image = F.max_pool2d(F.batch_norm(image, vector, vector, vector, vector).relu(), 2)
    tokens = F.layer_norm(image.flatten(2).mT, (_WIDTH,), vector, vector)
    tokens = tokens + (tokens @ tokens.mT).softmax(-1) @ tokens
    return F.gelu(F.linear(tokens.mean(1), weight, vector)) * scale
