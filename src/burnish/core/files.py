"""Runs a user's Python file, and says where in it a fault lies."""

from __future__ import annotations

import ast
import codecs
import symtable
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from burnish.core.bounds import SOURCE_MIB, read_at_most
from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.plan import digest

MODULE_PREFIX = "burnish_target_"
_PROBLEM = ("Model", "get_init_inputs", "get_inputs")
_HOOK = "__after_statement__"


class UserCodeError(BurnishError):
    """The user's code raised."""


def read(path: Path, hint: str = "") -> bytes | str:
    """Bytes, so that Python applies its own rules for byte-order marks, line ends and declared encodings."""
    try:
        source = read_at_most(path, SOURCE_MIB)
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. {hint}".strip()) from None
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes it
        return source.decode("utf-16", errors="replace")
    if b"\0" in source:
        raise BurnishError(f"{path} is not Python source in UTF-8. {hint}".strip())
    return source


def execute(
    path: Path,
    source: bytes | str,
    after_statement: Callable[[dict[str, Any]], None] | None = None,
    given: Mapping[str, Any] | None = None,
) -> ModuleType:
    """Its globals start with those `given`, and `after_statement` may change them after each top-level statement."""
    module = ModuleType(f"{MODULE_PREFIX}{digest(path.absolute(), after_statement)}")
    vars(module).update(given or {})
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # dataclasses and torch.compile look a class's module up by its name
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # last, so that a neighbour called `profile.py` hides nothing from PyTorch
    tree = ast.parse(source, module.__file__)
    if after_statement:
        setattr(module, _HOOK, lambda: after_statement(vars(module)))
        tree.body = [each for statement in tree.body for each in _hooked(statement)]
    exec(compile(tree, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def bound_names(source: bytes | str) -> set[str]:
    """The globals that a file sets."""
    symbols = _scopes(source)[0].get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def free_names(source: bytes | str) -> set[str]:
    """The globals that a file reads and never sets."""
    symbols = (symbol for scope in _scopes(source) for symbol in scope.get_symbols())
    return {symbol.get_name() for symbol in symbols if symbol.is_global()} - bound_names(source)


def _scopes(source: bytes | str) -> list[symtable.SymbolTable]:
    try:
        scopes = [symtable.symtable(ast.unparse(ast.parse(source)), "", "exec")]
    except SyntaxError:  # running it will say where
        scopes = [symtable.symtable("", "", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    return scopes


def problem_of(module: ModuleType, path: Path, hint: str = "") -> list[Callable[..., Any]]:
    """KernelBench's three names."""
    if missing := [name for name in _PROBLEM if not callable(getattr(module, name, None))]:
        hint = ". This looks like a solution: the problem comes first" if hasattr(module, "ModelNew") else hint
        raise BurnishError(
            f"{path} does not define {', '.join(missing)}. A problem file defines Model, get_init_inputs() and "
            f"get_inputs(){hint}."
        )
    return [getattr(module, name) for name in _PROBLEM]


def arguments(value: Any, source: str) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return (value,)
    if not isinstance(value, tuple | list):
        raise BurnishError(f"{source} gave a {type(value).__name__} as the arguments. Give a list of them.")
    return tuple(value)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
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
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path.absolute())]
        remedy = "Install what it imports." if isinstance(error, ImportError) else "Correct the file."
        raise UserCodeError(f"{path}{''.join(lines[-1:])}: {first_line(error)}. {remedy}") from None


def _hooked(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Expr | ast.ImportFrom):  # nothing may come between a docstring and `__future__`
        return [statement]
    return [statement, *ast.parse(f"{_HOOK}()").body]
