"""Warm processes that compile Triton kernels. A compiler that crashes or hangs costs one kernel and one process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from functools import cache
from typing import Any

from burnish.runtime import triton_worker
from burnish.runtime.environment import without_secrets
from burnish.runtime.triton_worker import Job

_SECONDS_TO_BUILD = 120


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Starts a worker only when all are busy, and at most one a core."""

    def __init__(self) -> None:
        self.niceness = 0  # of new workers, for when they must not take the cores from one who holds a card
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = threading.Semaphore(cores())
        atexit.register(self.close)

    def compile(self, job: Job) -> dict[str, Any]:
        with self._slots:
            worker = self._take()
            answer = b""
            try:
                answer = _ask(worker, job)
            finally:
                if answer:
                    self._idle.append(worker)
                else:
                    _stop(worker)
        return json.loads(answer) if answer else {"error": "Triton's compiler crashed or hung."}

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        paths = os.pathsep.join(filter(None, sys.path))
        worker = subprocess.Popen(
            [sys.executable, "-P", triton_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=without_secrets(os.environ) | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"},
        )
        if self.niceness:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, worker.pid, self.niceness)
        return worker


@cache
def pool() -> Pool:
    return Pool()


def _ask(worker: subprocess.Popen[bytes], job: Job) -> bytes:
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(json.dumps(job).encode() + b"\n")
        worker.stdin.flush()
    except BrokenPipeError:
        return b""
    answers = select.poll()
    answers.register(worker.stdout, select.POLLIN)
    return worker.stdout.readline() if answers.poll(_SECONDS_TO_BUILD * 1000) else b""


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
