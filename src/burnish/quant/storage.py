"""Packed matrices as a safetensors file. Its metadata holds their formats, so it does not depend on our table."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError, first_line
from burnish.quant.layers import Outline, Packed, mark_of
from burnish.quant.twin import layers_of, twin_of

_OUTLINES = "outlines"


def write(file: Path, packed: Mapping[str, Packed]) -> None:
    named = (
        (f"{layer}/{name}", tensor) for layer, each in packed.items() for name, tensor in each.state_dict().items()
    )
    outlines = json.dumps({layer: encode(each.outline) for layer, each in packed.items()})
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in named}, file, {_OUTLINES: outlines})
    except SafetensorError as error:
        raise OSError(None, first_line(error)) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # it writes through a private temporary file


def twin_from(file: Path, model: nn.Module, device: torch.device) -> nn.Module:
    """The model may be anywhere, and its quantised layers on the meta device. Those are never copied."""
    layers, packed = layers_of(model), {}
    with safe_open(file, "pt") as stored:
        outlines = decode(json.loads(stored.metadata()[_OUTLINES]), dict[str, Outline])
        keys = [key.rpartition("/") for key in stored.keys()]  # noqa: SIM118  # it is no mapping
        for name, outline in outlines.items():
            if name not in layers or (matrix := layers[name].matrix).shape != (outline.rows, outline.width):
                raise BurnishError(
                    f"The bundle was made for another model, with a linear layer {name!r} of {outline.rows} x "
                    f"{outline.width}. Give that model, or optimise this one."
                )
            if not matrix.is_meta and mark_of(matrix) != outline.mark:
                raise BurnishError(
                    f"The bundle's quantised weights were made from other weights than those of {name or 'the model'}. "
                    "Give the model as it was then, or optimise this one."
                )
            tensors = {part: stored.get_tensor(f"{layer}/{part}") for layer, _, part in keys if layer == name}
            packed[name] = Packed(outline, tensors, matrix.dtype, device)
    return twin_of(model, packed, device)
