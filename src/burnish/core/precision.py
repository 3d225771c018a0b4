"""How much precision may be spent."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """What PyTorch's flags permit for float32 operands on a GPU."""

    tf32_matmul: bool = False
    tf32_convolution: bool = False
    bf16: bool = False  # the operands of both may be rounded to bfloat16

    @staticmethod
    def current() -> Precision:
        # The older `allow_tf32` flags raise when they are read after these were set; these reflect both kinds.
        matmul = torch.backends.cuda.matmul.fp32_precision
        convolution = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        return Precision(matmul == "tf32", convolution == "tf32")
