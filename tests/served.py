"""A worker that runs whatever a test sends it, and ways to watch processes."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import burnish
from burnish.core.assessment import Limits
from burnish.core.device import Device
from burnish.judge.sandbox import Sandbox
from burnish.judge.shared import Shared
from burnish.judge.worker import Worker


class Served:
    def __init__(self, device):
        self.names = {"device": device}

    def run(self, code: str, *args: Any) -> Any:
        """The code sees `args`, and may set `answer`."""
        self.names |= {"args": args, "answer": None}
        exec(code, self.names)
        del self.names["args"]
        return self.names["answer"]

    def number(self, code: str) -> float:
        return self.run(code)

    def double(self, shared: Shared) -> None:
        for tensor in shared.remapped():
            tensor.mul_(2)


@contextmanager
def serving(device="cpu", limits=None):
    """A ready worker in a sandbox of its own, from which it can import this module."""
    path = os.pathsep.join(str(Path(file).parents[depth]) for file, depth in ((burnish.__file__, 1), (__file__, 0)))
    sandbox = Sandbox(limits or Limits(), {"PYTHONPATH": path})
    worker = Worker(Served, Device.of(device), sandbox)
    try:
        worker.wait_until_ready()
        yield worker, sandbox
    finally:
        worker.stop()
        sandbox.close(keep_builds=True)


def marked(mark):
    """The live processes that have this word on their command line."""
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())
