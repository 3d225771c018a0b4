"""Makes a wrong solution of a right one, so that the fault is all that tells them apart."""

import linecache
from pathlib import Path
from types import ModuleType


def seeded(name, *edits):
    """The neighbouring module `name`, with each (right, wrong) edit made in its source."""
    source = Path(__file__).with_name(f"{name}.py").read_text()
    for right, wrong in edits:
        if source.count(right) != 1:
            raise ValueError(f"{name}.py has {right!r} {source.count(right)} times, and must have it once.")
        source = source.replace(right, wrong)
    module, filename = ModuleType(f"seeded_{name}"), f"seeded_{name}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # where Triton reads it
    exec(compile(source, filename, "exec"), vars(module))
    return module
