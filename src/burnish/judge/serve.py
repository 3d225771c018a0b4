"""A worker process from the inside: `python -m burnish.judge.serve MODULE:CLASS DEVICE DESCRIPTOR`."""

from __future__ import annotations

import ctypes
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from burnish.core.codec import encode
from burnish.core.device import Device
from burnish.judge.channel import WorkerEnd
from burnish.judge.fault import Fault, attempt


def main(kind: str, where: str, descriptor: str) -> NoReturn:
    channel, device = WorkerEnd(int(descriptor)), Device.of(where)
    flush, process = ctypes.CDLL(None).fflush, os.getpid()
    served = None

    def start() -> None:
        nonlocal served
        if device.kind == "cuda":
            torch.cuda.set_device(device.index)
            torch.cuda.current_blas_handle()
        served = pkgutil.resolve_name(kind)(device)

    def carry_out(request: Callable[[], Any]) -> Any:
        name, args = request()
        return encode(getattr(served, name)(*args))

    def reply(*call: Any) -> None:
        try:
            data = {"answer": attempt(device, *call)}
        except Fault as fault:
            data = {"fault": [fault.cause, fault.account]}
        del call  # with the shared memory in its arguments, which the parent may now count on being let go
        flush(None)  # what C has printed
        if os.getpid() != process:  # a fork that came back here
            os._exit(0)
        channel.send(data)

    torch.set_grad_enabled(False)
    with suppress(EOFError, ConnectionError):
        reply(start)
        while True:
            reply(carry_out, channel.receive())
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
