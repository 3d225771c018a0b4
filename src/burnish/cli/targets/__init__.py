"""From a TARGET on the command line to a model and its example inputs."""

from __future__ import annotations

import torch

from burnish.checker import flashinfer
from burnish.cli.targets import files, hub, memory, programs, timm_models
from burnish.cli.targets.request import Example, Request, choose_device
from burnish.core.errors import BurnishError
from burnish.exchange.beside import text_of

__all__ = ["Example", "Request", "choose_device", "load", "problem_text"]


def load(request: Request) -> Example:
    """On the device, in eval mode, and the same at every run."""
    dtype, device = request.torch_dtype, torch.device(str(request.device))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if request.target.startswith("hf:"):
        return hub.load(request).placed(device, dtype)
    if request.target.startswith("timm:"):
        return timm_models.load(request).placed(device, dtype)
    if request.batch or request.sequence or request.image:
        raise BurnishError("--batch, --sequence and --image are for hf: and timm: targets. A file sets its own sizes.")
    if programs.is_export(request.target):
        return programs.load(request)
    path, function = files.locate(request.target)
    if function is None and device.type == "cpu":
        memory.check_fits_in_ram(path, dtype)
    return files.load(path, function, device).placed(device, dtype)


def problem_text(request: Request) -> str:
    """Empty unless the target is a problem file."""
    path, function = files.locate(request.target)
    is_problem = (
        path.is_file() and function is None and not (programs.is_export(str(path)) or flashinfer.locate(str(path)))
    )
    return text_of(path) if is_problem else ""
