"""`timm:NAME` targets: an image model with its real weights, and random images of its size."""

from __future__ import annotations

from typing import Any

import torch

from burnish.cli.targets.request import SEED, Example, Request
from burnish.core.errors import BurnishError, first_line, is_out_of_memory


def load(request: Request) -> Example:
    if request.sequence:
        raise BurnishError(f"{request.target} takes no sequence. Leave out --sequence, or use --image.")
    torch.manual_seed(SEED)
    model = _created(request)
    channels, height, width = model.pretrained_cfg["input_size"]
    if request.image and (request.image, request.image) != (height, width):
        height = width = request.image
        if model.pretrained_cfg.get("fixed_input_size"):  # timm resamples the positions that it has learnt
            model = _created(request, img_size=request.image)
    return Example(model, (torch.randn(request.batch or 1, channels, height, width),), {})


def _created(request: Request, **settings: Any) -> Any:
    try:
        import timm
    except Exception as error:  # a torchvision that was built for another PyTorch raises RuntimeError
        raise BurnishError(
            f"timm: targets need timm, and importing it fails with {first_line(error)}. "
            f"Install timm, and the torchvision that was built for PyTorch {torch.__version__}."
        ) from None
    try:
        return timm.create_model(request.target.removeprefix("timm:"), pretrained=True, **settings)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BurnishError(
            f"Cannot load {request.target}: {first_line(error)}. "
            "Check the name and the network, or give timm:local-dir:FOLDER."
        ) from None
