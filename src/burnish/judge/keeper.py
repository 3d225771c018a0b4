"""Stands between a worker and its parent: `python keeper.py PARENT BYTES DESCRIPTOR COMMAND...`.

It runs the command, and ends every process that comes of it when the command ends, when its own input is closed, when
the parent dies, or when together they hold more than BYTES of RAM (0: any). A worker could not do that for itself while
it is stuck or paused. It imports neither PyTorch nor Burnish, so that it starts quickly.
"""

from __future__ import annotations

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

OVER_LIMIT = 125  # its exit status; otherwise that is the command's, or 128 plus the signal that ended it
LENT = "burnish-shared"  # the name of memory that belongs to the parent

_WATCH_SECONDS = 0.05
_SET_DEATH_SIGNAL, _ADOPT_ORPHANS = 1, 36  # from linux/prctl.h
_RAM_FILES = ("/dev/zero", "/dev/shm", "/memfd:", "/SYSV")


class Family:
    """The descendants of a keeper. None can leave and none can join, so each process is looked at only once."""

    def __init__(self, keeper: int) -> None:
        self._keeper = keeper
        self._members: dict[int, psutil.Process] = {}
        self._strangers: set[int] = set()

    def members(self) -> list[psutil.Process]:
        alive = set(psutil.pids()) - {self._keeper}
        self._members = {pid: process for pid, process in self._members.items() if pid in alive}
        self._strangers &= alive
        unplaced = {}
        for pid in sorted(alive - self._strangers - self._members.keys()):
            try:
                unplaced[pid] = (process := psutil.Process(pid)), process.ppid()
            except psutil.Error:
                self._strangers.add(pid)
        while placed := [pid for pid, (_, parent) in unplaced.items() if parent not in unplaced or parent == pid]:
            for pid in placed:
                process, parent = unplaced.pop(pid)
                if parent == self._keeper or parent in self._members:
                    self._members[pid] = process
                elif parent in self._strangers or parent == 0:  # otherwise its parent has just died: look again later
                    self._strangers.add(pid)
        return list(self._members.values())

    def signal(self, number: int) -> list[psutil.Process]:
        """Also those that are born meanwhile."""
        reached = dict(self._members)
        send(number, list(reached.values()))
        while fresh := {process.pid: process for process in self.members() if process.pid not in reached}:
            send(number, list(fresh.values()))
            reached |= fresh
        return list(self._members.values())

    def exceeds(self, limit: int) -> bool:
        """The resident size is cheap to read, but counts libraries, the parent's memory, and shared pages twice."""
        members = self.members()
        return sum(map(_resident, members)) > limit and sum(map(_owned, members)) > limit


def send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _owned(process: psutil.Process) -> int:
    with suppress(psutil.Error, AttributeError):  # only Linux tells
        areas = [area for area in process.memory_maps() if not area.path.startswith(f"/memfd:{LENT}")]
        return sum(area.pss if area.path.startswith(_RAM_FILES) else min(area.pss, area.anonymous) for area in areas)
    return _resident(process)


def main(parent: int, limit: int, descriptor: int, command: list[str]) -> int:
    _control(_ADOPT_ORPHANS, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a candidate's crash is an answer, and needs no core dump
    alarm, bell = os.pipe()
    os.set_blocking(bell, False)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    prepare = partial(_prepare, is_limited=limit > 0)
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True, preexec_fn=prepare
    )
    os.close(descriptor)
    family = Family(os.getpid())
    try:
        while (status := _reap(child.pid)) is None:
            ready = select.select([sys.stdin, alarm], [], [], _WATCH_SECONDS if limit else 1)[0]
            is_dismissed = sys.stdin in ready or (alarm in ready and signal.SIGTERM in os.read(alarm, 1024))
            if is_dismissed or os.getppid() != parent:  # a fork of the parent may keep the pipe open
                return 128 + signal.SIGKILL
            if limit and family.exceeds(limit):
                return OVER_LIMIT
        return 128 - status if status < 0 else 1 if status == OVER_LIMIT else status
    finally:
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-1, 0 if family.signal(signal.SIGKILL) else os.WNOHANG)


def _reap(child: int) -> int | None:
    """Its status, if it has ended. Adopted processes that have ended are cleared away."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _prepare(is_limited: bool) -> None:
    _control(_SET_DEATH_SIGNAL, signal.SIGKILL)
    if is_limited:
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # when the machine runs out, it is the first to go


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
