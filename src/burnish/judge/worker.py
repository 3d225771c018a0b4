"""A worker process, as its parent sees it."""

from __future__ import annotations

import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch

from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.precision import Precision
from burnish.judge import memory
from burnish.judge.lock import released

Role = Literal["examiner", "runner"]
Cause = Literal["raised", "memory", "crashed", "hung"]

_START_SECONDS = 300
_LAST_WORDS = 2000  # bytes of a dead worker's output that are searched for an explanation


class Fault(Exception):
    """A request that a worker did not carry out. The account completes "It ..."."""

    def __init__(self, cause: Cause, account: str) -> None:
        super().__init__(cause, account)
        self.cause, self.account = cause, account


@dataclass(frozen=True)
class Settings:
    """The state of PyTorch that decides how fast and how exact the reference is."""

    threads: int
    precision: Precision
    reduced_sums: tuple[bool, bool]  # whether cuBLAS may add up float16, and bfloat16, in their own type

    @staticmethod
    def current(precision: Precision) -> Settings:
        cublas = torch.backends.cuda.matmul
        reduced = cublas.allow_fp16_reduced_precision_reduction, cublas.allow_bf16_reduced_precision_reduction
        return Settings(torch.get_num_threads(), precision, reduced)

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        cublas.fp32_precision = "tf32" if self.precision.tf32_matmul else "ieee"
        cudnn.fp32_precision = "tf32" if self.precision.tf32_convolution else "ieee"
        cublas.allow_fp16_reduced_precision_reduction, cublas.allow_bf16_reduced_precision_reduction = self.reduced_sums


class Worker:
    """Starts at once, without waiting. When it dies, or is stopped, the next request starts another."""

    def __init__(self, role: Role, device: Device) -> None:
        self._role, self._device = role, device
        self._process: subprocess.Popen[bytes] | None = None
        self.is_ready = False
        self.start()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.stop()
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self._connection = Connection(ours.detach())
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "burnish.judge.serve",
                    self._role,
                    str(self._device),
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,  # never written to: the worker leaves when it closes
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=_environment(self._role),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def wait_until_ready(self) -> None:
        self.start()
        if self.is_ready:
            return
        try:
            if not self._connection.poll():
                with released(self._device):
                    self._connection.poll(_START_SECONDS)
            self._receive(0)
        except Fault as fault:
            self.stop()
            remedy = "Free some memory." if fault.cause == "memory" else "See `burnish doctor`."
            raise BurnishError(f"The judge's {self._role} did not start: it {fault.account}. {remedy}") from None
        self.is_ready = True

    def ask(self, method: str, *args: Any, seconds: float) -> Any:
        """Calls a method of the worker's object. Raises Fault."""
        if not self.is_ready:
            raise Fault("crashed", "was stopped")
        try:
            self._connection.send((method, args))
            return self._receive(seconds)
        except BrokenPipeError:
            raise self._death() from None
        except Fault:
            raise
        except BaseException:  # Ctrl-C: the answer would come as the answer to the next request
            self.stop()
            raise

    def stop(self) -> None:
        process, self._process, self.is_ready = self._process, None, False
        if process is None:
            return
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
        process.communicate()
        self._connection.close()
        self._output.close()
        memory.unlink(process.pid)

    def _receive(self, seconds: float) -> Any:
        try:
            if not self._connection.poll(seconds):
                self.stop()
                raise Fault("hung", f"did not finish in {seconds:.0f} seconds")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(answer, Fault):
            if answer.cause == "crashed":
                self.stop()
            raise answer
        return answer

    def _death(self) -> Fault:
        assert self._process is not None
        try:
            status = self._process.wait(10)
        except subprocess.TimeoutExpired:
            status = 0
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LAST_WORDS))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        self.stop()
        if status == -signal.SIGKILL:
            return Fault("memory", "was killed, most likely for want of memory")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Fault("crashed", f"crashed ({how}{f': {lines[-1].strip()[:300]}' if lines else ''})")


def _environment(role: Role) -> dict[str, str]:
    """The user's, less allocators whose memory cannot be shared, and with the way to this very package."""
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_ALLOC_CONF")}
    root = str(Path(__file__).parents[2])
    if root not in site.getsitepackages():  # which must not come before the standard library
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
    if role == "examiner":  # its idle threads must not spin on the cores that the runner is being timed on
        environment |= {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
    return environment
