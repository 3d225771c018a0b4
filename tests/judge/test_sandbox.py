import os
from pathlib import Path

import pytest
import torch
from served import Served, serving
from torch.utils.cpp_extension import is_ninja_available

from burnish.core.assessment import Limits
from burnish.judge import bubblewrap, folders
from burnish.judge.fault import Fault
from burnish.judge.memory import Layout
from burnish.judge.sandbox import Sandbox
from burnish.judge.shared import Shared


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def solution(tmp_path):
    return write(tmp_path / "mine", {"solution.py": "import helper"}) / "solution.py"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


class Visit:
    """A sandbox with no worker. `builds` is where its solution would build, as seen from outside."""

    def __init__(self, solution, key):
        self.sandbox = Sandbox(Limits())
        self.path = Path(self.sandbox.admit(solution, key).environment["TORCH_EXTENSIONS_DIR"])
        is_wrapped = self.sandbox.isolation.kind == "bubblewrap"
        self.builds = self.sandbox.scratch / self.path.relative_to(bubblewrap.SCRATCH) if is_wrapped else self.path

    def leave(self, made=(), keep=True):
        write(self.builds, dict.fromkeys(made, "built"))
        found = files(self.builds)
        self.sandbox.close(keep)
        return found


def test_only_the_sources_that_a_solution_may_need_come_with_it(solution, tmp_path):
    wanted = {"helper.py": "from parts import deep; import leak", "parts/deep/a.py": "", "k.cu": "", "k.cuh": ""}
    others = {".env": "", "other.py": "", "parts/.env": "", "parts/key.pem": "", "unnamed/a.py": "", "helper.txt": ""}
    write(solution.parent, wanted | others)
    (solution.parent / "leak.py").symlink_to(solution.parent / ".env")
    folders.copy_sources(solution, tmp_path / "copy")
    assert files(tmp_path / "copy") == {"solution.py", *wanted}
    assert (tmp_path / "copy/k.cu").stat().st_mtime_ns == (solution.parent / "k.cu").stat().st_mtime_ns


def test_builds_come_back_at_the_same_path_without_their_locks(isolation, solution, home):
    first = Visit(solution, "a")
    meanwhile = Visit(solution, "a")
    assert meanwhile.builds != first.builds and meanwhile.leave(["lost.o"], keep=False) == {"lost.o"}
    first.leave(["k/main.o", "k/lock"])
    assert Visit(solution, "b").leave() == set()
    again = Visit(solution, "a")
    assert again.path == first.path and again.leave(keep=False) == {"k/main.o"}
    assert Visit(solution, "a").leave() == set()
    assert not list((home / "scratch").iterdir())


@pytest.mark.parametrize("planted", ["extensions", "source", ""])
def test_a_planted_link_leads_nowhere(isolation, solution, tmp_path, planted):
    precious = write(tmp_path / "precious", {"lock": "", "source/a.py": "", "extensions/lock": ""})
    visit = Visit(solution, "a")
    folders.remove(link := visit.builds.parent / planted)
    link.symlink_to(precious)
    visit.sandbox.close(keep_builds=True)
    assert Visit(solution, "a").leave(["k.o"]) == {"k.o"}
    assert files(precious) == {"lock", "source/a.py", "extensions/lock"}


def test_kept_builds_are_bounded(solution, monkeypatch):
    monkeypatch.setattr(folders, "_MOST_FOR_ONE", 12)
    monkeypatch.setattr(folders, "_MOST_IN_ALL", 2 * folders._LEAST_CHARGE)
    for age, key in enumerate("abc"):
        Visit(solution, key).leave([key])
        for note in folders.builds("").glob("*.size"):
            os.utime(note, (0, min(note.stat().st_mtime, age)))
    Visit(solution, "large").leave("xyz")
    assert [Visit(solution, key).leave(keep=False) for key in ("a", "b", "c", "large")] == [set(), {"b"}, {"c"}, set()]


def test_the_scratch_of_a_killed_check_is_cleared_away(home):
    live, dead = Sandbox(Limits()), write(home / "scratch/dead", {"work/a": ""})
    for folder in (home / "scratch").iterdir():
        os.utime(folder, (0, 0))
    Sandbox(Limits()).close(keep_builds=False)
    assert live.scratch.exists() and not dead.exists()


def test_a_broken_bubblewrap_is_named_as_the_reason(tmp_path, monkeypatch):
    write(tmp_path, {"bwrap": "#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1"})
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("BURNISH_BWRAP", raising=False)
    isolation = Sandbox(Limits()).isolation
    assert isolation.kind == "process" and "No permissions" in isolation.remark


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of PyTorch alone may exceed the limit")
@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="only Linux tells whose memory it is")
def test_the_ram_limit_counts_children_and_shared_mappings_but_not_the_inputs():
    inputs = Shared([Layout((200 << 20,), (1,), torch.uint8, "cpu")])
    hog = """
import mmap, os, time
if not os.fork():
    kept = mmap.mmap(-1, 400 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE)
time.sleep(600)
"""
    with serving(limits=Limits(memory=400 << 20)) as (worker, _):
        worker.ask(Served.run, "import time; kept = args[0], args[0].remapped(); time.sleep(0.3)", inputs, seconds=60)
        with pytest.raises(Fault, match="limit of 400 MiB"):
            worker.ask(Served.run, hog, seconds=60)


@pytest.mark.skipif(not is_ninja_available(), reason="needs ninja")
def test_ninja_does_not_build_twice(isolation, solution):
    write(solution.parent, {"k.cpp": 'extern "C" int answer() { return 42; }'})
    build = """
import ctypes, os
from torch.utils.cpp_extension import load
os.environ.update(args[1])
library = load("k", [os.path.dirname(args[0]) + "/k.cpp"], is_python_module=False)
answer = [ctypes.CDLL(library).answer(), os.stat(library).st_mtime_ns]
"""
    answers = []
    for _ in range(2):
        with serving() as (worker, sandbox):
            admitted = sandbox.admit(solution, "a")
            answers.append(worker.ask(Served.run, build, admitted.path, admitted.environment, seconds=300))
    assert answers[0] == answers[1] and answers[0][0] == 42
