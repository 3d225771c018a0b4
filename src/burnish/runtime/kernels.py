"""Builds a plan's kernels, whatever their language."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module, util
from typing import TypeVar

from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.plan import Kernel, Launch, Plan
from burnish.runtime import cpp, cuda, gpu, limits
from burnish.runtime.gpu import Resources as Resources
from burnish.runtime.threads import allowed
from burnish.runtime.triton_worker import Job

T = TypeVar("T")


def toolchain(device: Device) -> str:
    """A name for the tools that build this device's kernels. It changes when their output may."""
    return cpp.compiler().identity if device.kind == "cpu" else _triton()


@cache
def _triton() -> str:
    if util.find_spec("triton") is None:
        raise BuildError("Triton is not installed, and GPU kernels need it. Run `pip install triton`.")
    return f"triton {import_module('triton').__version__}"


def missing_toolchain(device: Device) -> str | None:
    """Why no kernel can be built for this device, and the remedy."""
    try:
        toolchain(device)
    except BuildError as error:
        return str(error)
    return None


def warm_up(device: Device) -> None:
    """Do now, perhaps while waiting for something else, what the first `Executable` of a process would have to."""
    if missing_toolchain(device):
        return
    if device.kind == "cpu":
        cpp.build(cpp.driver())
    else:
        gpu.warm_up()


def build(plan: Plan, device: Device) -> None:
    """Compile every kernel into the cache on disk, side by side. It needs no GPU, and threads may call it at once."""
    for launch in _launches(plan):
        limits.check_launch(launch)
    jobs = dict.fromkeys(job for _, job in triton_jobs(plan, device))
    builds = _native_builds(plan, device)
    builds += [partial(gpu.build, job, device) for job in jobs]
    side_by_side(builds)


def build_native(plan: Plan, device: Device) -> None:
    """The C++ and CUDA kernels alone. Triton's are compiled as they are loaded."""
    side_by_side(_native_builds(plan, device))


def resources(plan: Plan, device: Device) -> dict[Kernel, Resources]:
    """What each Triton or CUDA kernel takes of the card. It needs no GPU."""
    build(plan, device)
    found = {kernel: gpu.resources(job, device) for kernel, job in dict(triton_jobs(plan, device)).items()}
    return found | {kernel: cuda.resources(kernel, device) for kernel in plan.kernels if kernel.language == "cuda"}


def _native_builds(plan: Plan, device: Device) -> list[Callable[[], object]]:
    on_host = [kernel for kernel in plan.kernels if kernel.language == "cpp"]
    on_host += [cpp.driver()] if on_host else []
    return [
        *(partial(cpp.build, kernel) for kernel in on_host if not cpp.is_carried(kernel)),
        *(partial(cuda.build, kernel, device) for kernel in plan.kernels if kernel.language == "cuda"),
    ]


def _launches(plan: Plan) -> list[Launch]:
    return [step for step in plan.steps if isinstance(step, Launch)]


def triton_jobs(plan: Plan, device: Device) -> Iterable[tuple[Kernel, Job]]:
    launches = (launch for launch in _launches(plan) if launch.kernel.language == "triton")
    return ((launch.kernel, gpu.job_for(launch, plan, device)) for launch in launches)


def side_by_side(builds: Iterable[Callable[[], T]]) -> list[T]:
    with ThreadPoolExecutor(allowed()) as threads:
        return list(threads.map(lambda build: build(), builds))
