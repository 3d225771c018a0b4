"""How tensors lie in memory, and copies of what does not lie as a kernel expects."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from burnish.core.errors import BurnishError
from burnish.core.plan import Spec
from burnish.core.sizes import agree

KERNEL_ALIGNMENT = 16


def conform(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The tensor, or a copy of it, with these strides and an aligned start.

    Its type may differ too: tracing foretells float32 for some statistics that a CPU returns in bfloat16.
    """
    if tensor.shape != tuple(shape) or torch.promote_types(tensor.dtype, dtype) != dtype:
        raise BurnishError(
            f"A kernel made for {dtype}{list(shape)} was given {tensor.dtype}{list(tensor.shape)}. "
            "Optimise the model again for these inputs."
        )
    is_laid_out = agree(shape, tensor.stride(), strides) and tensor.data_ptr() % KERNEL_ALIGNMENT == 0
    if not tensor.numel() or (is_laid_out and tensor.dtype == dtype):
        return tensor
    return fill(torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device), tensor)


def fill(target: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Like `copy_`, which refuses a target that is broadcast."""
    if 0 not in target.stride():
        return target.copy_(tensor.detach())
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct].copy_(tensor.detach()[distinct])
    return target


def span(spec: Spec) -> int:
    """The bytes from a tensor's first element to the end of its last; 0 when it is empty or its size varies."""
    extent = 1
    for size, stride in zip(spec.shape, spec.strides, strict=True):
        if isinstance(size, str) or isinstance(stride, str) or size == 0:
            return 0
        extent += (size - 1) * stride
    return extent * spec.dtype.itemsize
