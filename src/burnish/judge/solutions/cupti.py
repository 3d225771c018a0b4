"""What PyTorch's profiler leaves undone with CUPTI, NVIDIA's tracing library: reading spills, and letting go."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from burnish.core.device import Device

_DRIVER_DOMAIN, _ON_EXIT = 1, 1
# cuLaunchKernel, cuLaunchCooperativeKernel and cuLaunchKernelEx, with their twins for per-thread streams: the number of
# the callback, and the place of the function among the parameters. Every launch outside a graph ends in one of them.
_LAUNCHES = {307: 0, 442: 0, 477: 0, 478: 0, 652: 1, 653: 1}
_LOCAL_BYTES, _REGISTERS = 3, 4
_POLLS = 2000  # of a millisecond each. Not a deadline, which would pass while the process is paused.


class _Call(ctypes.Structure):
    """The start of CUpti_CallbackData."""

    _fields_ = (
        ("site", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("status", ctypes.c_void_p),
        ("kernel", ctypes.c_char_p),
    )


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_Call))


class Spills:
    """Bytes a thread. One name can stand for several builds of a kernel, which their registers may tell apart."""

    def __init__(self) -> None:
        self._builds: dict[str, set[tuple[int | None, int | None]]] = {}

    def add(self, name: str, registers: int | None, size: int | None) -> None:
        self._builds.setdefault(name, set()).add((registers, size))

    def of(self, name: str, registers: int | None) -> int | None:
        """The profiler's count of registers is not always the driver's."""
        builds = self._builds.get(name, set())
        sizes = {size for count, size in builds if count == registers} or {size for _, size in builds}
        return sizes.pop() if len(sizes) == 1 else None


@contextmanager
def spills(device: Device) -> Iterator[Spills]:
    """Learns the local memory of each kernel that is launched.

    CUPTI takes one subscriber, so this cannot run beside the profiler, and learns nothing once the user's own has run.
    """
    found = Spills()

    def launched(_user: int, _domain: int, number: int, data: ctypes._Pointer[_Call]) -> None:
        call = data.contents
        if call.site == _ON_EXIT and call.kernel and (function := call.parameters[_LAUNCHES[number]]):
            name = torch._C._demangle(call.kernel.decode(errors="replace"))
            found.add(name, _attribute(function, _REGISTERS, device), _attribute(function, _LOCAL_BYTES, device))

    callback, subscriber = _Callback(launched), ctypes.c_void_p()
    library = _cupti()
    if library is None or library.cuptiSubscribe(ctypes.byref(subscriber), callback, None):
        yield found
        return
    try:
        for number in _LAUNCHES:
            library.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, number)
        yield found
    finally:
        library.cuptiUnsubscribe(subscriber)


def let_go(stop_profiler: Callable[[], object], device: Device) -> None:
    """Stops the profiler, and waits until CUPTI has left the process, where it would slow every launch.

    When asked to, the profiler leaves a thread behind which detaches CUPTI during some later call to CUDA. A session
    that starts before that thread has ended loses its kernels.
    """
    before = _threads()
    with variable("TEARDOWN_CUPTI", "1"):
        stop_profiler()
        started = _threads() - before
        for _ in range(_POLLS):
            if not started & _threads():
                break
            torch.cuda.synchronize(device.index)
            time.sleep(0.001)


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """The profiler takes some of its settings only from the environment."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _attribute(function: int, attribute: int, device: Device) -> int | None:
    """A launch may name a function or a kernel, and each has its own way to ask."""
    driver, value, handle = _driver(), ctypes.c_int(), ctypes.c_void_p(function)
    failed = driver.cuFuncGetAttribute(ctypes.byref(value), attribute, handle) and driver.cuKernelGetAttribute(
        ctypes.byref(value), attribute, handle, device.index
    )
    return None if failed else value.value


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _cupti() -> ctypes.CDLL | None:
    """PyTorch's own copy, which it has loaded."""
    with suppress(OSError):
        return ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)
    return None


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))
