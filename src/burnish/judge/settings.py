"""What a worker takes over from its parent."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from burnish.core.precision import Precision


@dataclass(frozen=True)
class Settings:
    """The state of PyTorch that decides how fast and how exact the reference is."""

    threads: int
    precision: Precision
    reduced_sums: tuple[bool, bool]  # whether cuBLAS may add up float16, and bfloat16, in their own type

    @staticmethod
    def current(precision: Precision) -> Settings:
        cublas = torch.backends.cuda.matmul
        reduced = cublas.allow_fp16_reduced_precision_reduction, cublas.allow_bf16_reduced_precision_reduction
        return Settings(torch.get_num_threads(), precision, reduced)

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        cublas.fp32_precision = "tf32" if self.precision.tf32_matmul else "ieee"
        cudnn.fp32_precision = "tf32" if self.precision.tf32_convolution else "ieee"
        cublas.allow_fp16_reduced_precision_reduction, cublas.allow_bf16_reduced_precision_reduction = self.reduced_sums
