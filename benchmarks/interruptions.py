"""Kills `burnish optimize` at random moments, and runs it on a disk that is full.

Each trial starts with an empty store, and with an earlier bundle where the run will save its own. It is five killed
runs in a row, or one on a full disk. After each the store must open whole with all that it held, and the bundle must
load and be right. Then the same command runs to its end. It must keep every measurement, reject no candidate on account
of the mishap, end with kernels that are right, and leave no stray file beside the bundle.

The disk is a small tmpfs in a mount namespace of this script's own, so that part needs `unshare`.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import torch
from _results import Results

import burnish
from burnish.cli import targets
from burnish.core.device import Device
from burnish.runtime import bundle
from burnish.search import Store

PROBLEM = """
import torch

class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 96), torch.nn.Softmax(-1))

def get_init_inputs():
    return []

def get_inputs():
    return [torch.randn(128, 64)]
"""
FREE_KIB = (0, 160, 256, 400, 640)
KILLS_IN_A_ROW = 5
CPU = Device.of("cpu")


class Trial:
    def __init__(self, folder: Path, problem: Path, budget: float, earlier: Path | None) -> None:
        self.home, self.out, self.problem = folder / "home", folder / "out" / "bundle", problem
        self.command = [sys.executable, "-m", "burnish", "optimize", problem, "--device", "cpu", "--force", "--json"]
        self.command += ["--budget", str(budget), "--out", self.out]
        self.environment = os.environ | {"BURNISH_HOME": str(self.home)}
        self.known: set[tuple[str, str]] = set()
        if earlier:
            shutil.copytree(earlier, self.out)

    def run(self) -> subprocess.CompletedProcess:
        return subprocess.run(self.command, env=self.environment, capture_output=True, text=True)

    def kill_after(self, seconds: float, with_its_group: bool, once_measured: bool) -> bool:
        """Whether it was still running. The seconds count from its start, or from the store's first measurement."""
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(self.command, env=self.environment, start_new_session=True, **quiet) as process:
            while once_measured and process.poll() is None and not self.has_measurement():
                time.sleep(0.1)
            with suppress(subprocess.TimeoutExpired):
                assert process.wait(seconds) == 0
                return False
            (os.killpg if with_its_group else os.kill)(process.pid, signal.SIGKILL)
        return True

    def has_measurement(self) -> bool:
        address = f"{(self.home / 'store.sqlite').as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as file:
            return bool(file.execute("SELECT 1 FROM attempts").fetchone())
        return False

    def measured(self) -> list[tuple[str, str]]:
        """Raises unless the whole store can be read."""
        if not self.home.exists():
            return []
        with Store(self.home / "store.sqlite") as store:
            found = [(key, each.candidate.plan.key) for key in store.searched() for each in store.attempts(key)]
        with closing(sqlite3.connect(store.path)) as file:
            assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return found

    def check_bundle(self) -> None:
        model, args, _ = targets.load(targets.Request(str(self.problem), CPU))
        fast = burnish.load(self.out, model)
        with torch.no_grad():
            torch.testing.assert_close(fast(*args), model(*args))
        assert fast.report.kernels and not fast.fallbacks

    def inspect(self) -> int:
        """The number of measurements in the store."""
        before, self.known = self.known, set(self.measured())
        assert before <= self.known
        self.check_bundle()
        return len(self.known)

    def recover(self) -> dict:
        kept = self.inspect()
        done = self.run()
        assert done.returncode == 0, done.stderr
        added, regions = self.inspect() - kept, bundle.read(self.out)[1].regions
        assert all(region.kernels and not region.rejections for region in regions), regions
        assert list(self.out.parent.iterdir()) == [self.out]
        return {"measurements kept": kept, "measurements added": added}


def kills(scratch: Path, start, count: int, seconds: float):
    moments = random.Random(0)
    for first in range(1, count + 1, KILLS_IN_A_ROW):
        trial = start(Path(tempfile.mkdtemp(dir=scratch)))
        for number in range(first, min(first + KILLS_IN_A_ROW, count + 1)):
            with_its_group, once_measured = bool(number % 2), number == first + 1  # however busy the machine is
            while True:
                moment = moments.uniform(0, seconds / 8 if once_measured else seconds)
                if trial.kill_after(moment, with_its_group, once_measured):
                    break
                yield f"a run that ended before kill {number}", {"measurements": trial.inspect()}
                seconds = seconds if once_measured else moment
                trial = start(Path(tempfile.mkdtemp(dir=scratch)))  # the next would have nothing to search
            facts = {"seconds": round(moment, 1), "from a first measurement": once_measured}
            facts["with its process group"] = with_its_group
            yield f"kill {number}", facts | {"measurements": trial.inspect()}
        yield f"the run after kill {number}", trial.recover()


def full_disks(scratch: Path, start):
    for free in FREE_KIB:
        disk = Path(tempfile.mkdtemp(dir=scratch))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        try:
            trial = start(disk)
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - (free << 10)))
            done = trial.run()
            assert done.returncode in (0, 2) and "Traceback" not in done.stderr, done.stderr
            trial.check_bundle()
            (disk / "ballast").unlink()
            message = done.stderr.splitlines()[-1].replace(str(disk), "DISK")
            yield f"{free} KiB free", {"status": done.returncode, "message": message} | trial.recover()
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["kills", "disks"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--budget", type=float, default=20)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.only != "kills" and not asked.unshared:
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--unshared"])
    results = Results(asked.out, "interruptions", CPU, {"budget": asked.budget}, [])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["BURNISH_HOME"] = str(scratch / "own")
        (problem := scratch / "problem.py").write_text(PROBLEM)
        began, first = time.monotonic(), Trial(scratch / "first", problem, asked.budget, None)
        first.run().check_returncode()
        seconds = time.monotonic() - began

        def start(folder: Path) -> Trial:
            return Trial(folder, problem, asked.budget, first.out)

        parts = {"kills": kills(scratch, start, asked.kills, seconds), "disks": full_disks(scratch, start)}
        for part in [asked.only] if asked.only else parts:
            for label, facts in parts[part]:
                print(label, json.dumps(facts), flush=True)
                results.add(label, facts)


if __name__ == "__main__":
    main()
