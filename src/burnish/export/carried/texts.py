"""Runs the source of a module that is held as text."""

import hashlib
import linecache
import sys
from types import ModuleType


def module_of(source: str) -> ModuleType:
    """Its globals are its own. Triton and tracebacks can read its lines, though it has no file."""
    name = f"burnish_text_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = f"{name}.py"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module
