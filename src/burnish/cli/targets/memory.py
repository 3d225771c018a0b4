"""How much memory a problem takes, found without allocating any."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from burnish.cli.targets import files
from burnish.cli.targets.request import map_tensors
from burnish.core.errors import BurnishError
from burnish.report import text

# The user's tensors, the judge's draws and what is computed from them: no run gets by with fewer copies.
_FEWEST_COPIES = 3


def footprint(path: Path, dtype: torch.dtype | None = None) -> int | None:
    """The bytes of the weights, the inputs and the largest result on the way. None if its shapes depend on data."""
    meta, sizes = torch.device("meta"), list[int]()
    try:
        with redirect_stdout(io.StringIO()):
            model, args, _ = files.load(path, None, meta).placed(meta, dtype)
            with meta, torch.no_grad(), _Largest() as largest:
                model(*args)
    except (Exception, SystemExit):  # a real fault shows again, with its own message, when the problem runs
        return None
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    map_tensors((weights, args), lambda tensor: sizes.append(_bytes(tensor)))
    return sum(sizes) + largest.bytes


def check_fits_in_ram(path: Path, dtype: torch.dtype | None) -> None:
    """Linux grants memory that it lacks and then kills the process, so there would be no error to report later."""
    size, available = footprint(path, dtype), _available_ram()
    if size and available and _FEWEST_COPIES * size > available:
        raise BurnishError(
            f"Too little memory: the tensors of {path} take {text.size(size)}, checking them takes at least "
            f"{_FEWEST_COPIES} times that, and {text.size(available)} is free. Use smaller sizes, or a larger device."
        )


class _Largest(TorchFunctionMode):
    bytes = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, _bytes(result))
        return result


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0


def _available_ram() -> int | None:
    """What the machine has free, or a container's limit if that is less."""
    free = [1024 * int(line.split()[1]) for line in _lines("/proc/meminfo") if line.startswith("MemAvailable:")]
    limit = [int(line) for line in _lines("/sys/fs/cgroup/memory.max") if line.isdigit()]
    return min(free + limit, default=None)


def _lines(name: str) -> list[str]:
    return Path(name).read_text().splitlines() if Path(name).exists() else []
