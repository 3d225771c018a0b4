"""The few instructions of NVIDIA's assembly that generated kernels use, for Triton's interpreter."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Registers = NDArray[np.uint32]


def _by_table(a: Registers, b: Registers, c: Registers, table: Registers) -> Registers:
    """Each bit of the result is that bit of the table whose number the operands' bits spell."""
    result = np.zeros_like(a)
    for row in (row for row in range(8) if table >> row & 1):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


_INSTRUCTIONS: dict[str, Callable[..., Registers]] = {"shr.b32": np.right_shift, "lop3.b32": _by_table}


def run(text: str, inputs: Sequence[Registers]) -> Registers:
    """`$0` is the result, and the inputs count on from there."""
    match = re.fullmatch(r"(\S+) \$0, ([^;]+);", text)
    if not match or match[1] not in _INSTRUCTIONS:
        raise NotImplementedError(f"The interpreter cannot run the assembly {text!r}.")
    words = match[2].split(", ")
    return _INSTRUCTIONS[match[1]](*(inputs[int(x[1:]) - 1] if x[0] == "$" else np.uint32(int(x, 0)) for x in words))
