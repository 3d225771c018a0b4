"""`.pt2` targets: a program that `torch.export.save` wrote, with the example that it was exported on."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path
from typing import IO

import torch
from torch.export.passes import move_to_device_pass

from burnish.capture.origins import keep_origins
from burnish.cli.targets.request import Example, Request
from burnish.core.errors import BurnishError, first_line, is_out_of_memory


def is_export(target: str) -> bool:
    return target.lower().endswith(".pt2")


def load(request: Request) -> Example:
    path, device = Path(request.target), torch.device(str(request.device))
    if request.dtype:
        raise BurnishError("An export spells out its types. Leave out --dtype, or cast the model and export it again.")
    program = _read(path)
    if program.example_inputs is None:
        raise BurnishError(f"{path} was saved without its example. Give the inputs through file.py:callable.")
    inputs = Example(torch.nn.Identity(), *program.example_inputs).placed(device, None)
    return inputs._replace(model=keep_origins(move_to_device_pass(program, device).module()))


def _read(path: Path) -> torch.export.ExportedProgram:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise BurnishError(f"{path} is not a whole export. Give a file that `torch.export.save` wrote.")
            file.seek(0)
            return _loaded(file)
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        if isinstance(error, BurnishError) or is_out_of_memory(error):
            raise
        raise BurnishError(
            f"Cannot load {path}: {first_line(error)}. Give a file that `torch.export.save` wrote, with a PyTorch no "
            "later than this. If it needs your own classes or operators, load it in a file.py:callable."
        ) from None


def _loaded(file: IO[bytes]) -> torch.export.ExportedProgram:
    """PyTorch logs the true cause of a failure with its traceback, and raises only that it could not go on."""
    causes: list[BaseException] = []

    def intercept(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    log = logging.getLogger("torch.export")
    log.addFilter(intercept)
    try:
        return torch.export.load(file)
    except Exception as error:
        raise next(iter(causes), error) from None
    finally:
        log.removeFilter(intercept)
