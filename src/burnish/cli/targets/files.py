"""Targets that are Python files: a problem file, or `file.py:callable`."""

from __future__ import annotations

import codecs
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from burnish.cli.failures import explain
from burnish.cli.targets.request import SEED, Example
from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.plan import digest

_FORMS = "A target is a problem file, file.py:callable or hf:NAME."
_PROBLEM = ("Model", "get_init_inputs", "get_inputs")


def locate(target: str) -> tuple[Path, str | None]:
    """The file, and the callable's name if there is one. A path may itself hold a colon."""
    path, _, name = target.rpartition(":")
    if name.isidentifier() and (path.endswith(".py") or os.path.lexists(path)) and not os.path.lexists(target):
        return Path(path), name
    return Path(target), None


def load(path: Path, function: str | None, device: torch.device) -> Example:
    """Tensors are made on the device itself: drawing gigabytes on a CPU takes many seconds."""
    if device.type == "cuda":
        # Code that only works on a CPU, such as a call of `.numpy()`, gets a second try there.
        with suppress(_UserCodeError):
            return _build(path, function, device)
        device = torch.device("cpu")
    return _build(path, function, device)


class _UserCodeError(BurnishError):
    pass


def _build(path: Path, function: str | None, device: torch.device) -> Example:
    source = _read(path)
    with _blaming(path), device:
        torch.manual_seed(SEED)
        module = _execute(path, source)
        return _call(module, path, function) if function else _problem(module, path)


def _read(path: Path) -> bytes | str:
    """Bytes, so that Python applies its own rules for byte-order marks, line ends and declared encodings."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. {_FORMS}") from None
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes it
        return source.decode("utf-16", errors="replace")
    if b"\0" in source:
        raise BurnishError(f"{path} is not Python source in UTF-8. {_FORMS}")
    return source


def _execute(path: Path, source: bytes | str) -> ModuleType:
    """The module is registered because dataclasses and torch.compile look a class's module up by its name."""
    module = ModuleType(f"burnish_target_{digest(path.absolute())}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # last, so that a neighbour called `profile.py` hides nothing from PyTorch
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _problem(module: ModuleType, path: Path) -> Example:
    if missing := [name for name in _PROBLEM if not callable(getattr(module, name, None))]:
        raise BurnishError(
            f"{path} does not define {', '.join(missing)}. A problem file defines Model, get_init_inputs() and "
            "get_inputs(); for any other file, name a function: file.py:callable."
        )
    model = module.Model(*_arguments(module.get_init_inputs(), f"get_init_inputs() in {path}"))
    return Example(model, _arguments(module.get_inputs(), f"get_inputs() in {path}"), {})


def _call(module: ModuleType, path: Path, name: str) -> Example:
    function = getattr(module, name, None)
    if not callable(function):
        raise BurnishError(f"{path} has no function {name}. Name one that returns (model, args).")
    match function():
        case (model, args) if callable(model):
            return Example(model, _arguments(args, f"{name}() in {path}"), {})
        case (model, args, Mapping() as kwargs) if callable(model):
            return Example(model, _arguments(args, f"{name}() in {path}"), dict(kwargs))
        case other:
            raise BurnishError(
                f"{name}() in {path} returned a {type(other).__name__}. "
                "It must return (model, args) or (model, args, kwargs)."
            )


def _arguments(value: Any, source: str) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return (value,)
    if not isinstance(value, tuple | list):
        raise BurnishError(f"{source} gave a {type(value).__name__} as the arguments. Give a list of them.")
    return tuple(value)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever the user's code raises becomes one message with the line of the file."""
    try:
        yield
    except BurnishError:
        raise
    except SyntaxError as error:
        remedy = "Save it as UTF-8." if "decode" in error.msg or "encoding" in error.msg else "Correct the file."
        where = path if error.filename in (None, str(path.absolute())) else error.filename
        raise BurnishError(f"{where}, line {error.lineno}: {error.msg}. {remedy}") from None
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise BurnishError(explain(error)) from None
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path.absolute())]
        remedy = "Install what it imports." if isinstance(error, ImportError) else "Correct the file."
        raise _UserCodeError(f"{path}{''.join(lines[-1:])}: {first_line(error)}. {remedy}") from None
