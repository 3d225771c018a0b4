"""Listing, pruning and merging, and a store under strain."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from handmade import CPU, Target, call
from typer.testing import CliRunner

from burnish.cli.app import app
from burnish.core.problem import Candidate, Problem
from burnish.core.solution import Judgement, Solution
from burnish.core.verdict import Verdict
from burnish.search import Lesson, Lineage, Node, Store, merging, upkeep
from burnish.search.store import Attempt

CPP = Target("cpp", "cpu")
PROBLEM = Problem(CPP.plan("xw", [call("add.Tensor", "x", "w", to="y")], "y"), CPU)
REFERENCE = Candidate(PROBLEM.reference, "pytorch")
FIRST, SECOND = (Candidate(CPP.plan("xw", [CPP.add("x", name, "y")], "y"), "me") for name in "xw")
PASSED, WRONG = Verdict("passed"), Verdict("rejected", "Wrong values.")


def node(text, parent=None, verdict=PASSED):
    return Node(Lineage("someone", parent and parent.number), Solution(text), Judgement(verdict))


def searched(store, key, *attempts):
    store.add_problem(key, PROBLEM)
    for attempt in attempts:
        store.add_attempt(key, attempt)
    store.conclude(f"{key}/terms", 10)


def dump(path):
    with closing(sqlite3.connect(path)) as file:
        return list(file.iterdump())


def merge(store, path):
    with Store.copy_of(path) as source:
        return merging.merge(store, source)


def burnish(*words):
    return CliRunner().invoke(app, ["store", *map(str, words)])


@pytest.fixture
def ours(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "ours"))
    with Store() as store:
        yield store


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "their störe?").mkdir()
    with Store(tmp_path / "their störe?" / "store.sqlite") as store:
        yield store


def test_merged_times_keep_their_ratio_to_pytorch_and_a_rejection_stands(ours, theirs):
    searched(ours, "both", Attempt(REFERENCE, 4.0), Attempt(FIRST, 2.0, PASSED))
    searched(theirs, "both", Attempt(REFERENCE, 1.0), Attempt(FIRST, 0.6, WRONG), Attempt(SECOND, 0.75))
    searched(theirs, "new", Attempt(REFERENCE, 1.0), Attempt(SECOND, 0.5, PASSED))
    assert merge(ours, theirs.path).attempts == 4
    assert ours.attempts("both") == [Attempt(REFERENCE, 4.0), Attempt(FIRST, 2.0, WRONG), Attempt(SECOND, 3.0)]
    assert ours.attempts("new") == theirs.attempts("new")
    assert ours.has_concluded("new/terms", 10)
    assert not ours.has_concluded("both/terms", 0), "its new best has not been checked"
    before = dump(ours.path)
    assert merge(ours, theirs.path) == merging.Merged(0, 0, 0)
    assert dump(ours.path) == before


def test_trees_are_joined_where_they_agree_and_lessons_are_not_counted_twice(ours, theirs):
    lesson = Lesson("Fuse.", "gain", ("add",), "card")
    ours.add_node(replace(PROBLEM, frozen=True), node("another problem's"))
    for store in (ours, theirs):
        root = store.add_node(PROBLEM, node("root"))
        child = store.add_node(PROBLEM, node("child", root, PASSED if store is ours else WRONG))
        store.add_lesson(lesson)
    for _ in range(2):
        theirs.add_node(PROBLEM, node("twice", child))
        theirs.credit_lesson(1, True)
    assert [merge(ours, theirs.path).solutions for _ in range(2)] == [3, 0]
    found = [(each.solution.source, each.lineage.parent, each.judgement.verdict) for each in ours.nodes(PROBLEM)]
    assert found == [("root", None, PASSED), ("child", 2, WRONG), ("twice", 3, PASSED), ("twice", 3, PASSED)]
    assert ours.lessons() == [replace(lesson, shown=2, helped=2, number=1)]


def test_a_candidate_that_only_they_could_run_comes_with_its_time(ours, theirs):
    searched(ours, "both", Attempt(REFERENCE, 4.0), Attempt(FIRST, None, Verdict("inconclusive", "No memory.")))
    searched(theirs, "both", Attempt(REFERENCE, 1.0), Attempt(FIRST, 0.5, PASSED))
    assert [merge(ours, theirs.path).attempts for _ in range(2)] == [1, 0]
    assert ours.attempts("both")[1] == Attempt(FIRST, 2.0, PASSED)


def test_solutions_that_stay_behind_are_counted(ours, theirs, caplog):
    for text in ("sound", "spoilt"):
        theirs.add_node(PROBLEM, node(text))
    theirs.query("UPDATE nodes SET node = '{}' WHERE number = 2")
    assert merge(ours, theirs.path).solutions == 1
    assert "cannot be read, and are left out: 1" in caplog.text


@pytest.mark.parametrize("format", [1, 2])
def test_a_source_of_any_format_is_left_as_it_is(ours, theirs, format):
    searched(theirs, "p", Attempt(REFERENCE, 3.0), Attempt(SECOND, 2.0), Attempt(FIRST))
    theirs.query("DROP TABLE uses")
    theirs.close()
    if format == 1:
        theirs.path.unlink()
        with closing(sqlite3.connect(theirs.path)) as file:
            file.executescript(Path(__file__).with_name("store_format_1.sql").read_text())
    folder = theirs.path.parent
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "3 attempts" in burnish("merge", folder).stdout
    assert "1 region, 3 attempts" in burnish("list", folder).stdout
    assert [attempt.seconds for attempt in ours.attempts("p")] == [3.0, 2.0, None]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_bad_source_is_named_and_nothing_of_it_is_taken(ours, theirs, tmp_path):
    searched(theirs, "sound", Attempt(FIRST, 1.0))
    searched(theirs, "spoilt", Attempt(FIRST, 1.0))
    theirs.query("UPDATE attempts SET candidate = '{}' WHERE problem = 'spoilt'")
    (tmp_path / "notes").write_text("my notes\n" * 50)
    (tmp_path / "empty").touch()
    before = dump(ours.path)
    causes = {"notes": "damaged", "empty": "not a Burnish store", "absent": "not a file"}
    for source, cause in {**causes, theirs.path: "damaged", ours.path: "merged into"}.items():
        refused = burnish("merge", tmp_path / source)
        assert refused.exit_code == 2 and cause in refused.stderr and str(source) in refused.stderr
        assert "BURNISH_HOME" not in refused.stderr
    assert dump(ours.path) == before and not (tmp_path / "absent").exists()


def test_pruning_takes_what_is_outdated_then_what_is_unused_and_solutions_only_by_name(ours):
    for key in ("outdated", "old", "fresh"):
        searched(ours, key, Attempt(REFERENCE, 3.0), Attempt(FIRST, 2.0, PASSED), Attempt(SECOND, 1.0, WRONG))
    ours.add_node(PROBLEM, node("# " * 100_000))
    ours.query("UPDATE uses SET versions = 'other' WHERE problem IN ('outdated', ?)", PROBLEM.key)
    ours.query("UPDATE uses SET time = time - 10 * 86400 WHERE problem != 'fresh'")

    def keys(*words):
        return {entry["key"] for entry in json.loads(burnish(*words, "--json").stdout)["entries"]}

    listed = burnish("list").stdout
    assert "1.50x" in listed and "add" in listed and "4 regions, 9 attempts, 1 solution" in listed
    assert keys("prune", "--unused", 5, "--dry-run") == {"outdated", "old"}
    assert "2 keys start" in burnish("prune", "fresh", "o").stderr
    assert keys("prune") == {"outdated"}
    assert keys("prune", "--unused", 11) == set()
    assert keys("prune", "--unused", 9) == {"old"}
    assert keys("list") == {"fresh", PROBLEM.key}
    assert [ours.has_concluded(f"{key}/terms", 0) for key in ("outdated", "old", "fresh")] == [False, False, True]
    assert ours.path.stat().st_size > 200_000
    assert keys("prune", PROBLEM.key[:8]) == {PROBLEM.key}
    assert ours.path.stat().st_size < 100_000


def test_pruning_beside_a_search(ours):
    for key in ("taken up", "running"):
        searched(ours, key, Attempt(FIRST, 1.0))
    chosen = upkeep.stale(ours, unused_seconds=0)
    ours.add_problem("taken up", PROBLEM)
    assert [entry.key for entry in upkeep.prune(ours, chosen)] == ["running"]
    ours.conclude("running/terms", 10)
    assert not ours.has_concluded("running/terms", 0), "the next run would take it that no kernel was proposed"


def test_pruning_spares_a_solution_that_arrives_meanwhile(ours):
    ours.add_problem(PROBLEM.key, PROBLEM)
    (chosen,) = upkeep.stale(ours, unused_seconds=0)
    ours.add_node_under(PROBLEM.key, node("new"))
    assert not upkeep.prune(ours, [chosen])
    assert len(ours.nodes(PROBLEM)) == 1


WRITERS = """
import multiprocessing, os, random, sys, time
from pathlib import Path
from burnish.search import Lesson, Store, merging, upkeep

def write(path, name, turns, done):
    for turn in range(turns):
        with Store(path) as store:
            store.add_lesson(Lesson(f"{name} {turn}", "gain", (), "card"))
            os.write(done, f"{name} {turn}\\n".encode())
            with Store.copy_of(sys.argv[2]) as source:
                merging.merge(store, source)
            upkeep.prune(store, upkeep.stale(store, 0))

def start(path, name, turns):
    done = os.open(f"{path}.done", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    process = multiprocessing.get_context("fork").Process(target=write, args=(path, name, turns, done))
    process.start()
    return process

folder = Path(sys.argv[1])
"""
TOGETHER = """
writers = [start(folder / "shared", name, 10) for name in range(4)]
for writer in writers:
    writer.join()
sys.exit(any(writer.exitcode for writer in writers))
"""
KILLED = """
random.seed(0)
for number in range(40):
    writer = start(folder / f"killed-{number // 2}", number, 10**9)
    time.sleep(0.2 * random.random() ** 3)  # many while the file is being made
    writer.kill()
    writer.join()
    assert writer.exitcode == -9
"""


def write(script, folder, source):
    for key in "abc":
        searched(source, key, Attempt(REFERENCE, 1.0), Attempt(FIRST, 1.0))
    source.add_node(PROBLEM, node("child", source.add_node(PROBLEM, node("root"))))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WRITERS + script, folder, source.path], env=environment, check=True)


def assert_whole(path):
    with Store(path) as store:
        assert {lesson.text for lesson in store.lessons()} >= {*Path(f"{path}.done").read_text().splitlines()}
        assert len(store.nodes(PROBLEM)) in (0, 2)
        assert all(len(store.attempts(key)) == 2 * store.has_concluded(f"{key}/terms", 0) for key in "abc")
        return len(store.lessons())


def test_processes_write_merge_and_prune_at_once(theirs, tmp_path):
    write(TOGETHER, tmp_path, theirs)
    assert assert_whole(tmp_path / "shared") == 40


def test_a_kill_at_any_moment_leaves_it_whole(theirs, tmp_path):
    write(KILLED, tmp_path, theirs)
    assert sum(assert_whole(tmp_path / f"killed-{number}") for number in range(20))


HALF_MADE = """
import os, sqlite3, sys
file = sqlite3.connect(sys.argv[1], isolation_level=None)
file.executescript("PRAGMA cache_size = 1; BEGIN; CREATE TABLE attempts AS SELECT zeroblob(1000000);")
os._exit(0)
"""


def test_a_store_whose_making_was_cut_short_is_made_again(tmp_path):
    subprocess.run([sys.executable, "-c", HALF_MADE, tmp_path / "store"], check=True)
    assert (tmp_path / "store").stat().st_size and (tmp_path / "store-journal").exists()
    with Store(tmp_path / "store") as store:
        assert store.searched() == []


FULL = """
import os, sys
from pathlib import Path
from burnish import BurnishError
from burnish.search import Lesson, Store, merging

def refused(work):
    try:
        work()
    except BurnishError as error:
        assert "free space" in str(error) and str(path) in str(error), error
    else:
        raise AssertionError("there was room")

def learn():
    while True:
        store.add_lesson(Lesson(f"{len(kept)}" * 5000, "gain", (), "card"))
        kept.append(True)

def fill():
    with open(ballast, "ab", buffering=0) as file:
        file.write(bytes(1 << 20))

path, ballast, kept = Path(sys.argv[1], "store"), Path(sys.argv[1], "ballast"), []
fill()
refused(lambda: Store(path))
os.truncate(ballast, 500_000)
with Store(path) as store, Store.copy_of(sys.argv[2]) as source:
    refused(lambda: merging.merge(store, source))
    refused(learn)
    fill()
ballast.unlink()
with Store(path) as store:
    assert len(store.lessons()) == len(kept) > 0 and not store.searched()
    store.conclude("s", 1)
"""


def test_a_full_disk_is_named_and_costs_nothing_that_was_written(theirs, tmp_path):
    searched(theirs, "p", Attempt(FIRST, 1.0))
    theirs.add_node(PROBLEM, node("#" * 2_000_000))
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*mounted, sys.executable, "-c", FULL, disk, theirs.path], env=environment, check=True)
