"""PyTorch's matmuls in eight bits, which have no public names."""

import torch
from torch import Tensor


def int8_product(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def float8_product(a: Tensor, b: Tensor) -> Tensor:
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
