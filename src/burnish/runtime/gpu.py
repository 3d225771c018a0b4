"""Builds and loads Triton kernels. Triton itself is imported only when one is met."""

from __future__ import annotations

import contextvars
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.plan import Launch, Plan, digest
from burnish.core.rounding import rounding_as_on
from burnish.runtime import early, limits, triton_worker
from burnish.runtime.cache import check_room, entry, read, replacing
from burnish.runtime.environment import without_secrets
from burnish.runtime.triton_pool import pool
from burnish.runtime.triton_worker import Job, caching_in, explain

_TYPES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Resources:
    """What one block of a kernel takes of a multiprocessor."""

    shared_bytes: int
    registers: int  # of a thread
    spilled_bytes: int  # of a thread


def job_for(launch: Launch, plan: Plan, device: Device) -> Job:
    """Also puts the source in a file, which is where Triton reads a kernel from."""
    kernel = launch.kernel
    source = kernel.source if device.capability >= early.FIRST_CAPABILITY else early.in_turn(kernel.source)
    source = rounding_as_on(limits.card(device), source)  # it may have been written for another
    path = entry(f"{digest(source)}.py")
    if read(path) != source.encode():
        with replacing(path) as scratch:
            scratch.write_bytes(source.encode())
    dtypes = [plan.specs[name].dtype for name in launch.tensors]
    if unknown := [dtype for dtype in dtypes if dtype not in _TYPES]:
        raise BuildError(f"Kernel {kernel.name} takes {unknown[0]}, which Triton has no type for.")
    types = tuple(f"*{_TYPES[dtype]}" for dtype in dtypes) + ("i64",) * len(launch.sizes)
    card, cache = limits.card(device), str(entry("triton"))
    limits.check_warps(kernel, card)
    knobs = kernel.warps, kernel.stages, kernel.registers
    return Job(str(path), kernel.name, types, card.arch, card.warp, *knobs, cache)


def build(job: Job, device: Device) -> dict[str, Any]:
    built = _build(job)
    limits.check_shared(job.name, built["shared"], device)
    limits.check_tensor_memory(job.name, built["tensor_columns"])
    return built


@lru_cache(maxsize=4096)
def _build(job: Job) -> dict[str, Any]:
    built = pool().compile(job)
    if "error" in built:
        check_room(built["error"])
        raise BuildError(f"Kernel {job.name} did not compile: {built['error']}")
    return built


@lru_cache(maxsize=4096)
def resources(job: Job, device: Device) -> Resources:
    from triton import knobs

    built = build(job, device)
    if device.is_amd:
        report = Path(built["binary"]).with_suffix(".amdgcn").read_text()
        labels = r"\.vgpr_count", r"\.private_segment_fixed_size"
    else:
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", built["binary"]]
        report, labels = subprocess.check_output(command, text=True, env=without_secrets(os.environ)), ("REG", "STACK")
    return Resources(built["shared"], *(int(re.findall(rf"{label}: *(\d+)", report)[-1]) for label in labels))


def warm_up() -> None:
    from triton.runtime import cache, driver

    cache.triton_key()  # hashes all of Triton
    with caching_in(str(entry("triton"))):
        _ = driver.active.utils


@lru_cache(maxsize=4096)
def load(job: Job, device: Device) -> tuple[Callable[..., None], Any]:
    """The launcher of a kernel on the card, and Triton's `CompiledKernel`, which must be kept as long as it is."""
    try:
        compiled = triton_worker.built(job)
    except Exception as error:
        raise BuildError(f"Kernel {job.name} did not compile: {explain(error)}") from None
    limits.check_shared(job.name, compiled.metadata.shared, device)
    try:
        with torch.cuda.device(device.index), caching_in(job.cache):
            torch.cuda.current_stream().query()  # makes the device's context current in this thread
            launcher = compiled.run
    except Exception as error:
        raise BuildError(f"Kernel {job.name} did not load: {explain(error)}") from None
    if getattr(compiled.metadata, "global_scratch_size", 0):  # NVIDIA's alone
        launcher = _with_scratch(launcher, device)
    return launcher, compiled


def _with_scratch(launcher: Callable[..., None], device: Device) -> Callable[..., None]:
    """Tensor descriptors need memory at each launch. The allocator is set in a context of ours, not the user's."""
    import triton

    def allocate(size: int, alignment: int, stream: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=str(device))

    context = contextvars.Context()
    context.run(triton.set_allocator, allocate)
    return lambda *arguments: context.copy().run(launcher, *arguments)
