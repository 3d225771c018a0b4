"""Which of the user's lines an operator comes from."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import torch

_TORCH = str(Path(torch.__file__).parent)
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_CAPTURE = str(Path(__file__).parent)


def current_line() -> str:
    """The line that the function under trace has reached."""
    places = []
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "functional" and frame.f_code.co_filename.startswith(_CAPTURE)):
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return _most_telling(places)


def line_of(stack_trace: str) -> str:
    return _most_telling(reversed(re.findall(r'File "(.+?)", line (\d+)', stack_trace)))


def _most_telling(innermost_first: Iterable[tuple[str, object]]) -> str:
    """The user's own code if there is any, as there is none in a Sequential of PyTorch's layers."""
    places = list(innermost_first)
    own = [place for place in places if not place[0].startswith((_TORCH, _CAPTURE))]
    layers = [place for place in places if place[0].startswith(_LAYERS)]
    return next((f"{Path(file).name}:{line}" for file, line in own or layers), "")
