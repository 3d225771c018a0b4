"""Makes an operator of a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.export.carried.checks import Spec, Unfit, describe, has_strides, is_like

Kernel = Callable[[Sequence[int], Sequence[Tensor], Sequence[int]], None]  # of a grid, tensors and sizes


class Launch(NamedTuple):
    reads: Sequence[Spec]
    writes: Sequence[Spec]
    grid: tuple[int, int, int]
    sizes: tuple[int, ...] = ()
    zeroed: tuple[int, ...] = ()  # the writes that the kernel adds to
    resumed: tuple[tuple[int, int], ...] = ()  # writes that start as a copy of a read, which the kernel is not given


def blank(spec: Spec) -> Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)


def copied(tensor: Tensor, spec: Spec) -> Tensor:
    """`copy_` would refuse a target that is broadcast."""
    copy, distinct = blank(spec), tuple(slice(None) if stride else slice(1) for stride in spec.strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def operand(tensor: Tensor, spec: Spec) -> Tensor:
    """As a kernel takes it: with its spec's strides, at a multiple of 16 bytes."""
    if (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == spec and not tensor.data_ptr() % 16:
        return tensor
    if spec.dtype is torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()  # tracing foretells float32 for some statistics that a CPU returns in 16 bits
    if not is_like(tensor, spec):
        raise Unfit(f"A kernel for {describe(spec)} was given {describe(tensor)}.")
    return tensor if has_strides(tensor, spec) and not tensor.data_ptr() % 16 else copied(tensor, spec)


def register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The namespace is a digest of this file, so an operator that is there already is this very one."""
    namespace, operator = name.split("::")
    if not hasattr(getattr(torch.ops, namespace), operator):
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, "CompositeExplicitAutograd", real)
        torch.library.register_fake(name, fake)
    return getattr(getattr(torch.ops, namespace), operator).default


def kernel_operator(name: str, kernel: Kernel, *ranges: range) -> Callable[[Callable[..., Launch]], Any]:
    """For a function from the symbols' values to a launch. The operator takes the reads, and then those values."""

    def decorate(launch_at: Callable[..., Launch]) -> Any:
        least = launch_at(*(each.start for each in ranges))
        count = len(least.reads)

        @functools.lru_cache(4096)
        def checked_launch(*symbols: int) -> Launch:
            if not all(value in each for value, each in zip(symbols, ranges, strict=True)):
                raise Unfit(f"A kernel for sizes in {ranges} was given {symbols}.")
            return launch_at(*symbols)

        def real(*arguments: Any) -> Any:
            launch = checked_launch(*arguments[count:])
            reads, writes = list(map(operand, arguments, launch.reads)), list(map(blank, launch.writes))
            for write in launch.zeroed:
                writes[write].zero_()
            for write, read in launch.resumed:
                writes[write] = copied(reads[read], launch.writes[write])
            if launch.resumed:
                reads = [tensor for at, tensor in enumerate(reads) if all(at != read for _, read in launch.resumed)]
            if all(launch.grid):
                kernel(launch.grid, reads + writes, launch.sizes)
            return writes[0] if len(writes) == 1 else tuple(writes)

        def fake(*arguments: Any) -> Any:
            writes = tuple(map(blank, launch_at(*arguments[count:]).writes))
            return writes[0] if len(writes) == 1 else writes

        takes = [*(f"Tensor x{n}" for n in range(count)), *(f"SymInt s{n}" for n in range(len(ranges)))]
        return register(name, f"({', '.join(takes)}) -> ({', '.join(['Tensor'] * len(least.writes))})", real, fake)

    return decorate


def overlap_operator(name: str) -> Any:
    """Raises if a tensor that is written shares memory with another. It says that it writes, so that it is kept."""

    def span(tensor: Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))

    def real(written: list[Tensor], others: list[Tensor]) -> None:
        spans = list(map(span, written + others))
        for at, a in enumerate(spans[: len(written)]):
            if any(max(a.start, b.start) < min(a.stop, b.stop) for b in spans[at + 1 :]):
                raise Unfit("A tensor that the model writes to shares memory with another.")

    return register(name, "(Tensor(a!)[] written, Tensor[] others) -> ()", real, lambda written, others: None)
