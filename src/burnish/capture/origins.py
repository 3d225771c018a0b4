"""Which of the user's lines an operator comes from."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from burnish.core.origin import Origin

_TORCH = str(Path(torch.__file__).parent)
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_CAPTURE = str(Path(__file__).parent)

_GENERATED: dict[str, dict[int, str]] = {}  # for the code of a graph, the user's line behind each of its own


def keep_origins(module: fx.GraphModule) -> fx.GraphModule:
    """From now on the code that was generated for this graph speaks for the lines that its nodes were traced from."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        source, nodes = part.code.split("\n"), {node.name: node for node in part.graph.nodes}
        assigned = [nodes.get(line.strip().partition(" ")[0]) for line in source]
        file = part.forward.__code__.co_filename
        _GENERATED[file] = {at: line_of(node.stack_trace or "") for at, node in enumerate(assigned, 1) if node}
        weakref.finalize(part, _GENERATED.pop, file, None)
    return module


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


def _most_telling(innermost_first: Iterable[tuple[str, int | str]]) -> str:
    """The user's own code if there is any, as there is none in a Sequential of PyTorch's layers."""
    places = list(innermost_first)
    own = [place for place in places if not place[0].startswith((_TORCH, _CAPTURE))]
    layers = [place for place in places if place[0].startswith(_LAYERS)]
    file, line = next(iter(own or layers), ("", 0))
    return _GENERATED[file].get(int(line), "") if file in _GENERATED else file and Origin.at(file, int(line))
