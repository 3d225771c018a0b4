"""A problem as a training step."""

from __future__ import annotations

import io
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import MethodType

import torch
from torch import Tensor

from burnish.capture import State
from burnish.cli.targets import Example, files
from burnish.judge import Backward


def begin_training(example: Example) -> None:
    if isinstance(example.model, torch.nn.Module):
        with suppress(NotImplementedError):  # an export keeps the mode that it was made in
            example.model.train()


def whole(example: Example) -> Example:
    """Its call runs both passes, and returns the gradients too."""
    backward = Backward(State(example.model).leaves, from_loss=True)
    return example._replace(model=MethodType(backward.run, example.model))  # through which the judge finds the model


def saved_bytes(path: Path) -> int | None:
    """What autograd keeps for the backward pass, found without allocating it. None if its shapes depend on data."""
    meta, saved = torch.device("meta"), set[torch.UntypedStorage]()

    def note(tensor: Tensor) -> None:
        saved.add(tensor.untyped_storage())

    try:
        with redirect_stdout(io.StringIO()):
            example = files.load(path, None, meta).placed(meta, None)
            begin_training(example)
            with meta, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
                example.model(*example.args)
    except (Exception, SystemExit):  # a real fault shows again, with its own message, when the problem runs
        return None
    return sum(storage.nbytes() for storage in saved)
