"""Whatever a solution does to its process, the check ends with a verdict and leaves nothing behind."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from served import eventually, marked

import burnish
from burnish.checker import Checker, Options
from burnish.core.assessment import Limits

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + 1

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(8, 33)]
"""
STUCK = "ctypes.PyDLL(None).sleep(600)"  # in C, holding the GIL


@pytest.fixture
def files(tmp_path):
    """The problem, and a solution that does this at each call before it gives the right answer."""

    def write(body, head=""):
        imports = "import ctypes, os, socket, subprocess, sys, threading, time, torch"
        source = f"{imports}\n{head}\ndef run(x):\n{textwrap.indent(body, '    ')}\n    return x + 1\n"
        (tmp_path / "problem.py").write_text(PROBLEM)
        (tmp_path / "solution.py").write_text(source)
        return tmp_path / "problem.py", tmp_path / "solution.py"

    return write


@pytest.fixture
def check(files, isolation):
    def run(body="pass", head="", device="cpu", **limits):
        before = set(psutil.Process().children(recursive=True))
        with Checker(device, spares=0) as checker:
            found = checker.check(*files(body, head), Options(against="eager", seed=1, limits=Limits(**limits)))
        assert found.isolation.kind == isolation and set(psutil.Process().children(recursive=True)) <= before
        return found

    return run


@pytest.fixture
def mark():
    """A word by which to find the processes that `daemon` starts."""
    yield (word := uuid.uuid4().hex)
    for process in marked(word):
        process.kill()


def daemon(mark):
    """Starts a child that leaves its session and loses its parent."""
    sleeper = f"[sys.executable, '-c', 'import time; time.sleep(600)', {mark!r}]"
    starter = f"import subprocess, sys; subprocess.Popen({sleeper}, start_new_session=True)"
    return f"subprocess.run([sys.executable, '-c', {starter!r}], check=True)"


def blame(found):
    return found.status, found.finding and found.finding.check


@pytest.mark.parametrize(
    ("body", "limits", "expected", "words"),
    [
        pytest.param("ctypes.memset(8, 0, 1)", {}, "crash", "Segmentation fault", id="segfault"),
        pytest.param("os._exit(0)", {}, "crash", "exit status 0", id="exit"),
        pytest.param(
            "while True: pass",
            {"seconds": 0.5, "build_seconds": 3},
            "time limit",
            "did not finish",
            id="endless loop",
        ),
        pytest.param("while True: os.write(2, b'x' * 9999)", {}, "output limit", "1048576 bytes", id="flood"),
    ],
)
def test_a_fault_is_a_rejection(check, body, limits, expected, words):
    found = check(body, **limits)
    assert blame(found) == ("rejected", expected) and words in found.reason and len(found.printed) <= 1 << 16


def test_memory_is_limited(check):
    limit = 2 << 30 if torch.version.cuda else 1 << 29  # more than PyTorch needs by itself
    found = check("kept = [b'x' * (1 << 24) for _ in range(256)]\ntime.sleep(600)", memory=limit)
    assert blame(found) == ("rejected", "memory limit") and "MiB of RAM" in found.reason


@pytest.mark.gpu
def test_an_illegal_access_leaves_the_card_usable(check):
    head = """
import triton, triton.language as tl

@triton.jit
def stray(x):
    tl.store(x + (1 << 44), 1.0)
"""
    found = check("stray[(1,)](x)", head, device="cuda")
    assert blame(found) == ("rejected", "crash") and "illegal" in found.reason
    assert check(device="cuda").passed


@pytest.mark.gpu
def test_a_full_card_is_no_rejection(check):
    assert check("torch.empty(1 << 42, device=x.device)", device="cuda").status == "inconclusive"


def test_a_child_that_is_left_behind_is_ended(check, mark):
    found = check(head=daemon(mark))
    assert found.passed, found.reason
    assert not marked(mark)


def test_a_worker_that_is_killed_from_outside_is_not_blamed(check, mark):
    before = set(psutil.Process().children(recursive=True))

    def kill():
        assert eventually(lambda: marked(mark))
        new = set(psutil.Process().children(recursive=True)) - before
        (worker,) = (process for process in new if process.cmdline()[2:4] == ["-m", "burnish.judge.serve"])
        worker.kill()

    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill)
        found = check(f"{daemon(mark)}\n{STUCK}")
    killing.result()
    assert found.status == "inconclusive" and "was killed" in found.reason and not marked(mark)


@pytest.mark.parametrize("is_paused", [False, True], ids=["stuck", "paused"])
def test_a_parent_that_is_killed_leaves_no_orphans(files, isolation, mark, is_paused):
    script = "import sys; from burnish.checker import Checker; Checker('cpu', spares=1).check(*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": str(Path(burnish.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-c", script, *files(f"{daemon(mark)}\n{STUCK}")], env=environment
    ) as parent:
        try:
            assert eventually(lambda: marked(mark))
            family = psutil.Process(parent.pid).children(recursive=True)
            assert set(marked(mark)) < set(family)
            for process in family if is_paused else ():
                if process.ppid() != parent.pid:  # all but the keepers, as `Worker.pause` does
                    process.send_signal(signal.SIGSTOP)
        finally:
            parent.kill()
    assert eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_secrets_are_not_inherited(check, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "DATABASE", "NVIDIA_API_KEY", "TORCH_HUB_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("MAX_JOBS", "3")
    (tmp_path / ".env").write_text("KEY=hunter2")
    (tmp_path / "helper.py").write_text("print('a neighbour')")
    found = check(head="import helper; print(dict(os.environ), os.listdir(os.path.dirname(__file__)))")
    assert found.passed and "a neighbour" in found.printed and "'MAX_JOBS': '3'" in found.printed
    assert "hunter2" not in found.printed and ".env" not in found.printed
    assert f"'HOME': '{Path.home()}'" not in found.printed


def test_only_bubblewrap_keeps_it_from_the_network_and_the_users_files(check, isolation, tmp_path):
    (tmp_path / "private.txt").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        head = f"""
for name, action in dict(
    connected=lambda: socket.create_connection({server.getsockname()}, 5),
    read=lambda: open({str(tmp_path / "private.txt")!r}),
    wrote=lambda: open({str(tmp_path / "written.txt")!r}, "w"),
    scratched=lambda: (open("here", "w"), open(os.path.expanduser("~/there"), "w")),
).items():
    try:
        action()
        print(name)
    except OSError:
        pass
if os.access(sys.prefix, os.W_OK):
    print("installed")
"""
        found = check(head=head)
    done = set(found.printed.split())
    assert found.passed and (tmp_path / "written.txt").exists() == (isolation == "process")
    assert done == {"scratched"} if isolation == "bubblewrap" else done >= {"connected", "read", "wrote", "scratched"}
