"""How much precision may be spent."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

NAMES = ("match", "tf32", "bf16")


@dataclass(frozen=True, repr=False)
class Precision:
    """What float32 operands may be rounded to. Sums stay in float32. Only a GPU has TF32."""

    tf32_matmul: bool = False
    tf32_convolution: bool = False
    bf16: bool = field(default=False, metadata={"sparse": True})  # the operands of both may be rounded to bfloat16

    def __repr__(self) -> str:
        """Keys in the store are made of this, and those from before `bf16` must stay as they are."""
        tf32 = f"tf32_matmul={self.tf32_matmul}, tf32_convolution={self.tf32_convolution}"
        return f"Precision({tf32}{', bf16=True' * self.bf16})"

    @staticmethod
    def granted(name: str, device_type: str) -> Precision:
        """What one of `NAMES` permits whatever PyTorch's flags say."""
        tf32 = name != "match" and device_type == "cuda"
        return Precision(tf32, tf32, name == "bf16")

    @staticmethod
    def permitted(name: str, device_type: str) -> Precision:
        """By that name or by the flags."""
        return Precision.current() if (name, device_type) == ("match", "cuda") else Precision.granted(name, device_type)

    @staticmethod
    def current() -> Precision:
        # The older `allow_tf32` flags raise when they are read after these were set; these reflect both kinds.
        matmul = torch.backends.cuda.matmul.fp32_precision
        cudnn: Any = torch.backends.cudnn
        # Recurrent layers go by `tf32_convolution` too, so both flags must permit it.
        return Precision(matmul == "tf32", cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32")
