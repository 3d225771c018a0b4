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
_MOST_GUESSES = 1000  # a loop may be waiting for another value
_READS = {torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.__int__, torch.Tensor.__float__}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def footprint(path: Path, dtype: torch.dtype | None = None, guesses: bool = False) -> int | None:
    """The bytes of the weights, the inputs and the largest result on the way. None if its shapes depend on data.

    With `guesses`, each value that Python reads from a tensor is taken to be 1.
    """
    meta, sizes = torch.device("meta"), list[int]()
    try:
        with redirect_stdout(io.StringIO()), _Guessing(_MOST_GUESSES * guesses):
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
        is_stepped = func in _RECURRENT and not kwargs and args[0].ndim == 3  # a packed batch has two
        result = _from_one_step(func, *args) if is_stepped else func(*args, **(kwargs or {}))
        if isinstance(made := result[0] if is_stepped else result, torch.Tensor):
            self.bytes = max(self.bytes, _bytes(made))
        return result


class _Guessing(TorchFunctionMode):
    def __init__(self, guesses: int) -> None:
        super().__init__()
        self._left = guesses

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].is_meta and self._left:
            self._left -= 1
            return func(torch.ones((), dtype=args[0].dtype, device="cpu"))
        return func(*args, **(kwargs or {}))


def _from_one_step(layer: Callable[..., Any], steps: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """On the meta device PyTorch takes a recurrent layer's steps one by one, in Python, which can take a minute."""
    time = int(rest[-1])  # `batch_first`
    output, *states = layer(steps.narrow(time, 0, 1), *rest)
    return output.new_empty(*steps.shape[:2], output.size(2)), *states


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0


def _available_ram() -> int | None:
    """What the machine has free, or a container's limit if that is less."""
    free = [1024 * int(line.split()[1]) for line in _lines("/proc/meminfo") if line.startswith("MemAvailable:")]
    limit = [int(line) for line in _lines("/sys/fs/cgroup/memory.max") if line.isdigit()]
    return min(free + limit, default=None)


def _lines(name: str) -> list[str]:
    return Path(name).read_text().splitlines() if Path(name).exists() else []
