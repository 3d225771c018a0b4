"""A worker process from the inside: `python -m burnish.judge.serve ROLE DEVICE DESCRIPTOR`."""

from __future__ import annotations

import os
import resource
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from burnish.core.device import Device
from burnish.core.errors import first_line, is_out_of_memory
from burnish.judge import memory
from burnish.judge.examiner import Examiner
from burnish.judge.runner import Runner
from burnish.judge.timing import synchronize
from burnish.judge.worker import Fault


def main(role: str, where: str, descriptor: str) -> NoReturn:
    threading.Thread(target=_follow_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a candidate's crash is an answer, and needs no core dump
    os.set_inheritable(int(descriptor), False)
    connection, device = Connection(int(descriptor)), Device.of(where)
    torch.set_grad_enabled(False)
    worker = _attempt(device, _start, role, device)
    try:
        connection.send(worker if isinstance(worker, Fault) else None)
        while True:
            method, args = connection.recv()
            connection.send(_attempt(device, getattr(worker, method), *args))
    except (EOFError, ConnectionError):
        _leave()


def _start(role: str, device: Device) -> Examiner | Runner:
    if device.kind == "cuda":
        torch.cuda.set_device(device.index)
        torch.cuda.current_blas_handle()
    return Examiner(device) if role == "examiner" else Runner(device)


def _attempt(device: Device, function: Callable[..., Any], *args: Any) -> Any:
    """Returns only when the device is idle, since another process may read what it wrote."""
    try:
        answer = function(*args)
        synchronize(device)
        return answer
    except Exception as error:
        fault = Fault("memory" if is_out_of_memory(error) else "raised", f"raised {first_line(error)}")
    try:
        synchronize(device)
        memory.release()
    except RuntimeError:  # the CUDA context is beyond repair
        return fault if fault.cause == "memory" else Fault("crashed", fault.account)
    return fault


def _follow_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    _leave()


def _leave() -> NoReturn:
    memory.unlink(os.getpid())
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
