"""The few instructions of NVIDIA's assembly that generated kernels use, for Triton's interpreter."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Registers = NDArray[np.uint32]


def _by_table(a: Registers, b: Registers, c: Registers, table: Registers) -> Registers:
    """Each bit of the result is that bit of the table whose number the operands' bits spell."""
    result = np.zeros_like(a)
    for row in (row for row in range(8) if table >> row & 1):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _bfloat16_pair(high: Registers, low: Registers) -> Registers:
    def half(bits: Registers) -> Registers:
        return torch.from_numpy(np.array(bits).view(np.float32)).bfloat16().float().numpy().view(np.uint32)

    return half(high) | half(low) >> np.uint32(16)


_INSTRUCTIONS: dict[str, Callable[..., Registers]] = {
    "shr.b32": np.right_shift,
    "lop3.b32": _by_table,
    "cvt.rn.bf16x2.f32": _bfloat16_pair,
}


def run(text: str, inputs: Sequence[Registers]) -> Registers:
    """`$0` is the result, and the inputs count on from there."""
    match = re.fullmatch(r"(\S+) \$0, ([^;]+);", text)
    if not match or match[1] not in _INSTRUCTIONS:
        raise NotImplementedError(f"The interpreter cannot run the assembly {text!r}.")
    words = re.sub(r"\b0f", "0x", match[2]).split(", ")  # a float is spelled by its bits
    return _INSTRUCTIONS[match[1]](*(inputs[int(x[1:]) - 1] if x[0] == "$" else np.uint32(int(x, 0)) for x in words))
